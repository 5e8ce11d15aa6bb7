"""Reads the tensors of a GGUF file, through the link and the index that `models/gguf/folder.py` has made for it."""

import hashlib
import math
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from baton.errors import SetupError
from baton.files import read_json_object

DENSE_TYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_HASHED_BYTES = 1 << 20  # at once


def index_of(link: Path) -> Path:
    return link.with_suffix(".index.json")


def stamp_of(path: Path) -> list[int]:
    return [(stat := path.stat()).st_size, stat.st_mtime_ns]


@lru_cache(maxsize=64)
def _read_index(link: Path) -> dict[str, Any]:
    """An index never changes, since a changed file gets a folder of another name."""
    return read_json_object(index_of(link))


def files(folder: Path) -> list[Path]:
    return [path for path in sorted(folder.glob("*.gguf")) if index_of(path).exists()]


def list_tensors(path: Path) -> dict[str, tuple[str, int]]:
    index = _read_index(path)
    return {name: (index["dtype"], math.prod(entry["shape"])) for name, entry in index["tensors"].items()}


def read_tensor(path: Path, name: str) -> Any:
    import torch

    from baton.kernels.interface import DTYPES
    from baton.kernels.quantized import QuantizedWeight
    from baton.models.weights import gguf_types

    tensor = _StoredTensor(path, name)
    kind, shape = tensor.entry["type"], tensor.entry["shape"]
    label = f"{tensor.entry['name']} in {path.resolve()}"
    if kind in DENSE_TYPES:
        values = torch.from_numpy(tensor.rows(0, shape[0])).view(DTYPES[DENSE_TYPES[kind]]).view(shape)
        if not all(each.isfinite() for each in values.aminmax()):
            raise SetupError(f"{label} is corrupt: it holds a weight that is not a number")
        return values.float() - shift if (shift := tensor.entry["shift"]) else values

    def read(first: int, end: int) -> Any:
        return gguf_types.read_rows(kind, tensor.rows(first, end), shape[1])

    return QuantizedWeight(gguf_types.TYPES[kind][0], shape[0], shape[1], read, label=label, digest=tensor.digest)


class _StoredTensor:
    """Reads into memory of its own: the pages of a mapped file would count twice while loading."""

    def __init__(self, path: Path, name: str) -> None:
        index = _read_index(path)
        self._path, self._stamp, self.entry = path, index["stamp"], index["tensors"][name]

    def rows(self, first: int, end: int) -> np.ndarray:
        """Returns the bytes of some rows. Llama's files interleave the two halves of each query and key head."""
        size, head = self.entry["bytes"] // self.entry["shape"][0], self.entry["interleaved_head"] or 1
        begin, stop = first - first % head, end + -end % head
        rows = self._read(begin * size, (stop - begin) * size).reshape(-1, size)
        if head > 1:
            rows = rows.reshape(-1, head // 2, 2, size).swapaxes(1, 2).reshape(-1, size)
        return rows[first - begin : end - begin]

    def digest(self) -> str:
        digest, size = hashlib.sha256(self.entry["type"].encode()), self.entry["bytes"]
        for begin in range(0, size, _HASHED_BYTES):
            digest.update(self._read(begin, min(_HASHED_BYTES, size - begin)).data)
        return digest.hexdigest()

    def _read(self, begin: int, size: int) -> np.ndarray:
        try:
            stored = np.fromfile(self._path, np.uint8, size, offset=self.entry["offset"] + begin)
            if stamp_of(self._path) == self._stamp:
                return stored
            problem = "the file has changed since the cluster started; restart the cluster"
        except OSError as error:
            problem = str(error.strerror)
        raise SetupError(f"cannot read {self.entry['name']} in {self._path.resolve()}: {problem}")
