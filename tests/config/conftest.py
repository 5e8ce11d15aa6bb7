import shlex
from pathlib import Path

import pytest

from baton.cli import common
from baton.cli.main import baton


@pytest.fixture
def command(monkeypatch, tmp_path):
    """Runs a command line up to its launch, and returns what would be launched and the keys without effect."""
    monkeypatch.chdir(tmp_path)

    def command(line, file=""):
        launched = []
        monkeypatch.setattr(common, "launch", lambda config, no_effect, *_, **__: launched.append((config, no_effect)))
        Path("f.yaml").write_text(file)
        baton(shlex.split(line), standalone_mode=False)
        return launched[0] if launched else None

    return command
