"""Finds a checkpoint's weight files, their reader and their tensors' names. This file imports no torch."""

import pkgutil
import re
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol, TypeVar

from baton.kv_cache.layout import DTYPE_BYTES
from baton.models.weights import readers
from baton.models.weights.readers import safetensors

PICKLED_FILE = "pytorch_model.bin"  # only a draft head may come in this
T = TypeVar("T")


class WeightReader(Protocol):
    """A module in `readers/`. The router's process uses it too, so only `read_tensor` may import torch."""

    def files(self, folder: Path) -> list[Path]:
        """Returns the files that hold a folder's weights in this format, whether or not they are there."""

    def list_tensors(self, path: Path) -> dict[str, tuple[str, int]]:
        """Returns the in-memory format and the number of elements of each tensor, by name."""

    def read_tensor(self, path: Path, name: str) -> Any:
        """Returns a torch tensor, which may map the file, or a `QuantizedWeight`."""


def reader_for(folder: Path) -> WeightReader:
    """Returns the first reader whose files are all in the folder. safetensors comes first, and is the default."""
    modules = pkgutil.iter_modules(readers.__path__, f"{readers.__name__}.")
    for reader in (safetensors, *(pkgutil.resolve_name(module.name) for module in modules)):
        if (paths := reader.files(folder)) and all(path.is_file() for path in paths):
            return reader
    return safetensors


def weight_files(folder: Path) -> list[Path]:
    return reader_for(folder).files(folder)


def files_stamp(folder: Path) -> list[tuple[int, ...]]:
    """Returns a value that changes whenever the weights do, without reading them."""
    stats = [path.stat() for path in weight_files(folder)]
    return [(stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats]


def stored_dtype(folder: Path) -> str | None:
    """Returns the dtype of most dense weights, which config.json may misstate, or None before they are fetched."""
    reader, counts = reader_for(folder), Counter[str]()
    for path in reader.files(folder):
        if not path.is_file():
            return None
        for name, (dtype, elements) in reader.list_tensors(path).items():
            if dtype in DTYPE_BYTES and "scale" not in name:  # a mixture's scales can outnumber its dense weights
                counts[dtype] += elements
    return max(counts, key=counts.__getitem__, default=None)


@dataclass(frozen=True)
class StoredQuantization:
    scheme: str  # the file in `weights/schemes` that reads it; empty for GGUF, where a matrix is one tensor
    name: str  # shown to the operator; empty for a GGUF file with no quantized tensor
    bits: float | None  # of a weight in a layer, with its scale; None where only the experts are quantized
    table_bits: float | None = None  # of one in the embedding or the LM head; None where those are not quantized
    expert_bits: float | None = None  # of one in a routed expert, where that differs from `bits`
    zero_offset: int = 0  # GPTQ's first format stores each zero point less one


@dataclass(frozen=True)
class WeightNames:
    """Maps the tensor names in a checkpoint's files onto the names that a family's layers ask for."""

    renames: dict[str, str] = field(default_factory=dict)  # regex -> replacement; each is applied, in order
    fallbacks: dict[str, str] = field(default_factory=dict)  # name -> the tensor to read if the files lack that name

    def apply(self, stored: dict[str, T]) -> dict[str, T]:
        """Returns the same values under the names that the layers use."""
        stored = self.renamed(stored)
        return {name: stored[other] for name, other in self.fallbacks.items() if other in stored} | stored

    def renamed(self, stored: dict[str, T]) -> dict[str, T]:
        for pattern, replacement in self.renames.items():
            stored = {re.sub(pattern, replacement, name): value for name, value in stored.items()}
        return stored
