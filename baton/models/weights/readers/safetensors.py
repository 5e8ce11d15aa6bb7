"""Reads safetensors files, whole or in shards."""

import contextlib
import json
import math
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from baton.errors import SetupError, first_line, printable
from baton.files import read_json_object

INDEX_FILE = "model.safetensors.index.json"
_MAX_HEADER_BYTES = 100_000_000  # as in the library
_DTYPES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}
_TORCH_DTYPES = _DTYPES | {"F64": "float64", "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", "BOOL": "bool"}
_TORCH_DTYPES |= {"U8": "uint8", **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)}}


def files(folder: Path) -> list[Path]:
    index = read_json_object(folder / INDEX_FILE, optional=True).get("weight_map")
    names = sorted(set(map(str, index.values()))) if isinstance(index, dict) else ["model.safetensors"]
    return [folder / name for name in names]


def list_tensors(path: Path) -> dict[str, tuple[str, int]]:
    with _open(path) as file:
        found = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
        return {key: (_DTYPES.get(t.get_dtype(), t.get_dtype()), math.prod(t.get_shape())) for key, t in found.items()}


def read_tensor(path: Path, name: str) -> Any:
    """Maps one tensor, so that its pages are unmapped once it is packed.

    The library would parse the header again for each, and a mixture's file may have 75,000.
    """
    import torch

    with _naming_errors(path):
        stat = path.stat()
        start, header = _cached_header(path, (stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
        (begin, end), kind = header[name]["data_offsets"], header[name]["dtype"]
        if kind not in _TORCH_DTYPES:
            raise SetupError(f"{printable(name[:100])} in {path} has the type {kind}, which is not supported")
        stored = np.memmap(path, np.uint8, "c", start + begin, end - begin) if end > begin else np.zeros(0, np.uint8)
    return torch.from_numpy(stored).view(getattr(torch, _TORCH_DTYPES[kind])).view(header[name]["shape"])


@lru_cache(maxsize=4)
def _cached_header(path: Path, stamp: tuple[int, ...]) -> tuple[int, dict[str, Any]]:
    with _open(path):  # which checks it
        return _header(path)


def _header(path: Path) -> tuple[int, dict[str, Any]]:
    """Returns where a file's data begin, and its tensors' entries."""
    with path.open("rb") as file:
        header = json.loads(file.read(min(int.from_bytes(file.read(8), "little"), _MAX_HEADER_BYTES)))
        return file.tell(), {name: each for name, each in header.items() if name != "__metadata__"}


@contextlib.contextmanager
def _open(path: Path) -> Iterator[Any]:
    from safetensors import safe_open  # a model with no files runs without it

    with _naming_errors(path), safe_open(path, "numpy") as file:
        yield file


@contextlib.contextmanager
def _naming_errors(path: Path) -> Iterator[None]:
    from safetensors import SafetensorError

    try:
        yield
    except (SafetensorError, OSError) as error:
        is_tiny = path.is_file() and path.stat().st_size < 200
        hint = "; if Git LFS has left a pointer there, run `git lfs pull`" if is_tiny else ""
        raise SetupError(f"cannot read {path}: {_where_cut(path) or first_line(error)}{hint}") from None


def _where_cut(path: Path) -> str:
    """Names the first tensor that a file lacks. The library only says that its header does not cover it."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        start, header = _header(path)
        ends = [(start + each["data_offsets"][1], name) for name, each in header.items()]
        size = path.stat().st_size
        end, name = min(each for each in ends if each[0] > size)
        return f"tensor {printable(name[:100])} ends at byte {end:,}, and the file is cut short at {size:,}"
    return ""
