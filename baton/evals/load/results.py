"""The format of `baton bench`'s `results.json`."""

from pathlib import Path
from typing import Any

import msgspec

from baton.errors import SetupError, first_line
from baton.evals.load.goodput import Goodput
from baton.evals.load.metrics import Trial
from baton.evals.output import RESULTS_FILE
from baton.files import read_json_object

VERSION = 1


class Measured(msgspec.Struct):
    """One target's trials."""

    name: str
    model: str
    trials: list[Trial] = []
    goodput: Goodput | None = None


class Results(msgspec.Struct):
    version: int
    baton: str
    settings: dict[str, Any]
    targets: list[Measured]


def read_results(path: Path) -> Results:
    """Reads earlier results from their file, or from its folder."""
    path = path / RESULTS_FILE if path.is_dir() else path
    if (fields := read_json_object(path)).get("version") != VERSION:
        raise SetupError(f"{path} has version {fields.get('version')!r}, not {VERSION}")
    try:
        return msgspec.convert(fields, Results)
    except msgspec.ValidationError as error:
        raise SetupError(f"{path} is not a result of baton bench: {first_line(error)}") from None
