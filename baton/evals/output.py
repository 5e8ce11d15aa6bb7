"""The output of `baton eval` and `baton bench`: progress, tables, a folder of results, and figures."""

import contextlib
import json
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

from baton.errors import SetupError, printable
from baton.files import expand_home, write_atomically

if TYPE_CHECKING:
    from matplotlib.figure import Figure

RESULTS_FILE, CLUSTER_LOG = "results.json", "clusters.log"
_REDRAW_SECONDS, _LOGGED_REDRAW_SECONDS = 0.5, 30


def say(message: str) -> None:
    print(printable(message), file=sys.stderr, flush=True)


def progress(label: str, total: int, unit: str, done: int = 0) -> "tqdm[Any]":
    interval = _REDRAW_SECONDS if sys.stderr.isatty() else _LOGGED_REDRAW_SECONDS
    return tqdm(desc=printable(label), total=total, initial=done, unit=unit, mininterval=interval, smoothing=0)


def table(rows: Sequence[Sequence[str]], numeric: Sequence[int] = ()) -> str:
    """Formats rows as a text table. The first is the header, and columns in `numeric` are aligned to the right."""
    rows = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join(
        "  ".join((cell.rjust if n in numeric else cell.ljust)(widths[n]) for n, cell in enumerate(row)).rstrip()
        for row in rows
    )


def make_folder(given: Path | None, parent: str) -> Path:
    """Makes the `given` folder, or else a new one in `parent` that is named after the time."""
    folder = expand_home(given) if given else (stamped := Path(parent, time.strftime("%Y%m%d-%H%M%S")))
    number = 1
    while True:
        try:
            folder.mkdir(parents=True, exist_ok=bool(given))
            return folder
        except OSError as error:
            if given or not folder.is_dir():
                raise SetupError(f"cannot make the folder {folder}: {error.strerror}; choose another --out") from None
        number += 1
        folder = Path(f"{stamped}-{number}")


def write_json(path: Path, value: Any) -> None:
    write_atomically(path, (json.dumps(value, indent=1, allow_nan=False) + "\n").encode())


@contextlib.contextmanager
def figure(path: Path, title: str, width_inches: float, height_inches: float) -> Iterator["Figure"]:
    """A figure that is saved to `path` when the block ends. Dollar signs in its labels are plain text."""
    import matplotlib  # a second of imports, which a run needs only at its end
    from matplotlib.figure import Figure

    style: Any = {"text.parse_math": False, "font.size": 9, "axes.spines.top": False, "axes.spines.right": False}
    with matplotlib.rc_context(style | {"axes.grid": True, "grid.alpha": 0.25, "axes.axisbelow": True}):
        drawing = Figure(figsize=(width_inches, height_inches), layout="constrained")
        drawing.suptitle(printable(title), fontweight="bold", wrap=True)
        yield drawing
        drawing.savefig(path, dpi=110)
