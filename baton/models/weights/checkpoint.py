"""Reads a checkpoint's tensors one at a time."""

import hashlib
import re
import zlib
from pathlib import Path
from typing import Protocol

import torch

from baton.errors import SetupError
from baton.kernels.interface import DTYPES
from baton.models.weights.files import open_weights, weight_files

# Where a checkpoint that also has a vision tower keeps its decoder.
_TEXT_PART = re.compile(r"^language_model\.|(?<=^model\.)language_model\.")
_ENCODER_PART = re.compile(r"^(bert|roberta)\.")  # where an encoder has a head beside it


class Weights(Protocol):
    digests: dict[str, str]  # of tensors read so far, by name, whatever files they came in

    def read(self, name: str, *shape: int) -> torch.Tensor: ...


class Checkpoint:
    def __init__(self, folder: Path, dtype: str, reader: int = 0, readers: int = 1) -> None:
        """Readers of the same tensors share out the hashing. Of the rest, each touches only the slices that it uses."""
        self._folder = folder
        self._dtype = DTYPES[dtype]
        self.digests: dict[str, str] = {}
        self._reader, self._readers = reader, readers
        self._places: dict[str, tuple[Path, str]] = {}
        for path in weight_files(folder):
            with open_weights(path) as file:
                names = file.keys()
            self._places.update({_plain_name(name): (path, name) for name in names})
        if "shared.weight" in self._places:  # a T5 that transformers 5 made is tied, whatever its config says
            self._places.setdefault("lm_head.weight", self._places["shared.weight"])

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


def _plain_name(name: str) -> str:
    name = _ENCODER_PART.sub("", _TEXT_PART.sub("", name))
    return name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")
