"""Reads a checkpoint's tensors one at a time."""

import hashlib
import re
from pathlib import Path
from typing import Protocol

import torch

from baton.errors import SetupError
from baton.kernels.interface import DTYPES
from baton.models.weight_files import open_weights, weight_files

# Where a checkpoint that also has a vision tower keeps its decoder.
_TEXT_PART = re.compile(r"^language_model\.|(?<=^model\.)language_model\.")


class Weights(Protocol):
    @property
    def identity(self) -> str: ...

    def read(self, name: str, *shape: int) -> torch.Tensor: ...


class Checkpoint:
    def __init__(self, folder: Path, dtype: str) -> None:
        self._folder = folder
        self._dtype = DTYPES[dtype]
        self._digest = hashlib.sha256()
        self._places: dict[str, tuple[Path, str]] = {}
        for path in weight_files(folder):
            with open_weights(path) as file:
                names = file.keys()
            self._places.update({_TEXT_PART.sub("", name): (path, name) for name in names})

    @property
    def identity(self) -> str:
        """A hash of every tensor read so far, whatever files they came in."""
        return self._digest.hexdigest()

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
        self._digest.update(tensor.view(torch.uint8).numpy().data)
        return tensor
