"""Writes random weights to files, for what cannot take them from memory: servers and draft heads."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from baton.gpu_check.engines import RandomWeights
from baton.kernels.reference.backend import ReferenceKernels
from baton.models.config import ModelConfig, read_model_config
from baton.models.layers.rotary import shared_rotaries
from baton.models.weights.loader import Loader


class RecordedWeights(RandomWeights):
    """Keeps each tensor that is read, so a model's own loading code lists what its file must hold."""

    def __init__(self, dtype: str) -> None:
        super().__init__(dtype, torch.device("cpu"))
        self.tensors: dict[str, torch.Tensor] = {}

    def read(self, name: str, *shape: int) -> torch.Tensor:
        return self.tensors.setdefault(name, super().read(name, *shape))

    def read_fp32(self, name: str, *shape: int) -> torch.Tensor:
        return self.tensors.setdefault(name, super().read_fp32(name, *shape))

    def warn_of_unread(self) -> None:
        """An EAGLE-3 head calls this, and here nothing is unread."""


def write_checkpoint(folder: Path, dtype: str, module_of: Callable[[Any], Any] = lambda model: model) -> ModelConfig:
    """Writes the weights of the model whose config is in `folder`, or those of one of its modules."""
    from safetensors.torch import save_file

    config, weights, kernels = read_model_config(folder), RecordedWeights(dtype), ReferenceKernels()
    module_of(config.build_model()).load_weights(
        Loader(weights, kernels, config.whole_shard, shared_rotaries(kernels, 1))
    )
    save_file(weights.tensors, folder / "model.safetensors")
    return config


def write_byte_tokenizer(folder: Path) -> None:
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    pieces = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
