"""Takes one rank's shard of a checkpoint's tensors to the kernels."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from baton.kernels.interface import Kernels, Matrix, Rotary
from baton.models.shard import ModelShard
from baton.models.weights.checkpoint import Weights

Outputs = tuple[int, range]  # how many outputs a projection has, and which of them this rank holds


class Loader:
    def __init__(self, checkpoint: Weights, kernels: Kernels, part: ModelShard, rotary: Callable[..., Rotary]) -> None:
        self.read, self.kernels, self.part = checkpoint.read, kernels, part
        self.rotary = rotary  # from a layer's RoPE and head size to its tables

    def matrix(
        self,
        modules: Sequence[str],
        inputs: int,
        outputs: Sequence[Outputs],
        has_bias: bool = False,
        gated: bool = False,
        unit: int = 1,
    ) -> Matrix:
        """Packs several projections as one matrix. Each has its own module, or one fused module holds them all.

        `outputs` count in units of `unit` rows, such as heads.
        """
        sizes = [count * unit for count, _ in outputs]

        def joined(kind: str, *shape: int) -> torch.Tensor:
            tensors: Iterable[torch.Tensor]
            if len(modules) == 1:
                tensors = self.read(f"{modules[0]}.{kind}", sum(sizes), *shape).split(sizes)
            else:
                tensors = (self.read(f"{name}.{kind}", size, *shape) for name, size in zip(modules, sizes, strict=True))
            own = [each[rows.start * unit : rows.stop * unit] for each, (_, rows) in zip(tensors, outputs, strict=True)]
            return torch.cat(own) if len(own) > 1 else own[0]

        weight, bias = joined("weight", inputs), joined("bias").clone() if has_bias else None
        return self.kernels.pack_gated(weight, bias) if gated else self.kernels.pack(weight, bias, sum(sizes))

    def embedding(self, module: str, vocab_size: int, hidden_size: int) -> Matrix:
        """Packs this rank's columns of an embedding table."""
        own = self.part.hidden
        return self.kernels.pack(self.read(f"{module}.weight", vocab_size, hidden_size)[:, own.start : own.stop])

    def vector(self, name: str, width: int) -> torch.Tensor:
        return self.place(self.read(name, width).to(torch.float32, copy=True))

    def place(self, array: Any) -> torch.Tensor:
        """Puts a tensor or a NumPy array where the operations can read it."""
        return self.kernels.place(torch.as_tensor(array))
