"""Reads safetensors files, whole or in shards."""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from baton.errors import SetupError, first_line
from baton.files import read_json_object

INDEX_FILE = "model.safetensors.index.json"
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
        raise SetupError(f"cannot read {path}: {first_line(error)}{hint}") from None
