"""Which safetensors files a checkpoint has, and what they hold. It imports no torch."""

import contextlib
import math
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from baton.errors import SetupError, first_line
from baton.files import read_json_object

INDEX_FILE = "model.safetensors.index.json"
PICKLED_FILE = "pytorch_model.bin"  # only a draft head may come in this
_DTYPES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}


def weight_files(folder: Path) -> list[Path]:
    index = read_json_object(folder / INDEX_FILE, optional=True).get("weight_map")
    names = sorted(set(map(str, index.values()))) if isinstance(index, dict) else ["model.safetensors"]
    return [folder / name for name in names]


def files_stamp(folder: Path) -> list[tuple[int, ...]]:
    """Changes whenever the weights do, and needs none of them read."""
    stats = [path.stat() for path in weight_files(folder)]
    return [(stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats]


@contextlib.contextmanager
def open_weights(path: Path, framework: str = "numpy") -> Iterator[Any]:
    """NumPy is enough for a file's names, dtypes and shapes."""
    from safetensors import SafetensorError, safe_open  # a model with no files runs without it

    try:
        with safe_open(path, framework) as file:
            yield file
    except (SafetensorError, OSError) as error:
        is_tiny = path.is_file() and path.stat().st_size < 200
        hint = "; if Git LFS has left a pointer there, run `git lfs pull`" * is_tiny
        raise SetupError(f"cannot read {path}: {first_line(error)}{hint}") from None


def stored_dtype(folder: Path) -> str | None:
    """The dtype of most of the weights, which config.json may misstate or leave out. None before they are fetched."""
    counts: Counter[str] = Counter()
    for path in weight_files(folder):
        if not path.is_file():
            return None
        with open_weights(path) as file:
            for tensor in map(file.get_slice, file.keys()):
                counts[tensor.get_dtype()] += math.prod(tensor.get_shape())
    return next((_DTYPES.get(name, name) for name, _ in counts.most_common(1)), None)
