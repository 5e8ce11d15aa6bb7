"""Reads safetensors files, whole or in shards."""

import contextlib
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from baton.errors import SetupError, first_line, printable
from baton.files import read_json_object

INDEX_FILE = "model.safetensors.index.json"
_MAX_HEADER_BYTES = 100_000_000  # as in the library
_DTYPES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}


def files(folder: Path) -> list[Path]:
    index = read_json_object(folder / INDEX_FILE, optional=True).get("weight_map")
    names = sorted(set(map(str, index.values()))) if isinstance(index, dict) else ["model.safetensors"]
    return [folder / name for name in names]


def list_tensors(path: Path) -> dict[str, tuple[str, int]]:
    with _open(path, "numpy") as file:
        found = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
        return {key: (_DTYPES.get(t.get_dtype(), t.get_dtype()), math.prod(t.get_shape())) for key, t in found.items()}


def read_tensor(path: Path, name: str) -> Any:
    with _open(path, "pt") as file:  # opened for each tensor, so that its pages are unmapped once it is packed
        return file.get_tensor(name)


@contextlib.contextmanager
def _open(path: Path, framework: str) -> Iterator[Any]:
    from safetensors import SafetensorError, safe_open  # a model with no files runs without it

    try:
        with safe_open(path, framework) as file:
            yield file
    except (SafetensorError, OSError) as error:
        is_tiny = path.is_file() and path.stat().st_size < 200
        hint = "; if Git LFS has left a pointer there, run `git lfs pull`" if is_tiny else ""
        raise SetupError(f"cannot read {path}: {_where_cut(path) or first_line(error)}{hint}") from None


def _where_cut(path: Path) -> str:
    """Names the first tensor that a file lacks. The library only says that its header does not cover it."""
    with (
        contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError),
        path.open("rb") as file,
    ):
        header = json.loads(file.read(min(int.from_bytes(file.read(8), "little"), _MAX_HEADER_BYTES)))
        ends = [
            (file.tell() + each["data_offsets"][1], name) for name, each in header.items() if name != "__metadata__"
        ]
        size = path.stat().st_size
        end, name = min(each for each in ends if each[0] > size)
        return f"tensor {printable(name[:100])} ends at byte {end:,}, and the file is cut short at {size:,}"
    return ""
