"""Reads a checkpoint's tensors one at a time."""

import hashlib
import zlib
from pathlib import Path
from typing import Protocol

import torch

from baton.errors import SetupError
from baton.kernels.interface import DTYPES
from baton.models.weight_names import WeightNames
from baton.models.weights.files import open_weights, weight_files


class Weights(Protocol):
    digests: dict[str, str]  # of tensors read so far, by name, whatever files they came in

    def read(self, name: str, *shape: int) -> torch.Tensor: ...


class Checkpoint:
    def __init__(self, folder: Path, dtype: str, names: WeightNames, reader: int = 0, readers: int = 1) -> None:
        """Readers of the same tensors share out the hashing. Of the rest, each touches only the slices that it uses."""
        self._folder = folder
        self._dtype = DTYPES[dtype]
        self.digests: dict[str, str] = {}
        self._reader, self._readers = reader, readers
        self._places: dict[str, tuple[Path, str]] = {}
        for path in weight_files(folder):
            with open_weights(path) as file:
                stored = file.keys()
            self._places.update({name: (path, name) for name in stored})
        self._places = names.apply(self._places)

    def read(self, name: str, *shape: int) -> torch.Tensor:
        if name not in self._places:
            raise SetupError(f"the checkpoint in {self._folder} has no tensor {name}")
        # Opened for each tensor, so that the file's pages are unmapped as soon as the tensor is packed.
        path, stored_name = self._places[name]
        with open_weights(path, "pt") as file:
            tensor = file.get_tensor(stored_name)
        if tensor.shape != shape:
            raise SetupError(
                f"{name} in {self._folder} has shape {tuple(tensor.shape)}, but config.json implies {shape}"
            )
        if tensor.dtype not in DTYPES.values():
            raise SetupError(f"{name} in {self._folder} is {tensor.dtype}; quantized checkpoints are not supported")
        tensor = tensor.to(self._dtype)
        if zlib.crc32(name.encode()) % self._readers == self._reader:
            self.digests[name] = hashlib.sha256(tensor.view(torch.uint8).numpy().data).hexdigest()
        return tensor
