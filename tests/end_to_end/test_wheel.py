import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.servers import Server

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
def test_an_installed_wheel_serves_outside_the_checkout(tiny, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__"))
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile", "--target", site, source],
        check=True,
    )
    installed = {path.relative_to(site) for path in site.glob("baton/**/*.py")}
    assert installed == {path.relative_to(ROOT) for path in ROOT.glob("baton/**/*.py")}

    env = {"PYTHONPATH": str(site), "BATON_CACHE_DIR": str(tmp_path / "cache")}
    env |= {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": ""}  # the bytecode shows which copy the worker ran
    with Server(
        tmp_path / "elsewhere", "serve", tiny, "--port", 0, env=env, command=[site / "bin" / "baton"]
    ) as server:
        assert server.ready().complete(prompt="x", max_tokens=3, ignore_eos=True)["usage"]["completion_tokens"] == 3
    assert list(site.glob("baton/worker/__pycache__/server.*")) and list(tmp_path.glob("cache/kernels/**/*.nbc"))
