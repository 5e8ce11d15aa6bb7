"""Reads a checkpoint's tensors one at a time."""

import hashlib
import zlib
from pathlib import Path
from typing import Protocol

import torch

from baton.errors import SetupError
from baton.kernels.interface import DTYPES
from baton.models.weights.files import WeightNames, reader_for


class Weights(Protocol):
    digests: dict[str, str]  # of tensors read so far, by name, whatever files they came in

    def read(self, name: str, *shape: int) -> torch.Tensor: ...


class Checkpoint:
    def __init__(self, folder: Path, dtype: str, names: WeightNames, rank: int = 0, ranks: int = 1) -> None:
        """The `ranks` that read the same tensors share out the hashing, so each touches little but its own slices."""
        self._folder, self._dtype, self._rank, self._ranks = folder, DTYPES[dtype], rank, ranks
        self.digests: dict[str, str] = {}
        reader = self._reader = reader_for(folder)
        places = {name: (path, name) for path in reader.files(folder) for name in reader.list_tensors(path)}
        self._places = names.apply(places)

    def read(self, name: str, *shape: int) -> torch.Tensor:
        if name not in self._places:
            raise SetupError(f"the checkpoint in {self._folder} has no tensor {name}")
        tensor = self._reader.read_tensor(*self._places[name])
        if tensor.shape != shape:
            raise SetupError(
                f"{name} in {self._folder} has shape {tuple(tensor.shape)}, but config.json implies {shape}"
            )
        if tensor.dtype not in DTYPES.values():
            raise SetupError(f"{name} in {self._folder} is {tensor.dtype}; quantized checkpoints are not supported")
        tensor = tensor.to(self._dtype)
        if zlib.crc32(name.encode()) % self._ranks == self._rank:
            self.digests[name] = hashlib.sha256(tensor.view(torch.uint8).numpy().data).hexdigest()
        return tensor
