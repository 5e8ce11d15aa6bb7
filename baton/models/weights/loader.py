"""Takes one rank's shard of a checkpoint's tensors to the kernels."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from baton.kernels.interface import Kernels, Matrix, Rotary
from baton.kernels.joined import JoinedMatrix
from baton.kernels.quantized import QuantizedWeight, dequantize, stacked
from baton.models.shard import ModelShard
from baton.models.weights.checkpoint import Stored, Weights

Outputs = tuple[int, range]  # how many outputs a projection has, and which of them this rank holds


class Loader:
    def __init__(self, checkpoint: Weights, kernels: Kernels, part: ModelShard, rotary: Callable[..., Rotary]) -> None:
        self.read, self._read_matrix, self.kernels, self.part = checkpoint.read, checkpoint.read_matrix, kernels, part
        self.rotary = rotary  # from a layer's RoPE and head size to its tables

    def matrix(
        self,
        modules: Sequence[str],
        inputs: int,
        outputs: Sequence[Outputs],
        has_bias: bool = False,
        gated: bool = False,
        unit: int = 1,
        is_table: bool = False,
    ) -> Matrix:
        """Packs several projections as one matrix. Each has its own module, or one fused module holds them all.

        `outputs` count in units of `unit` rows, such as heads.
        """
        sizes = [count * unit for count, _ in outputs]

        def own_rows(read: Callable[[str, int], Any]) -> list[Any]:
            if len(modules) == 1:
                wholes, starts = [read(modules[0], sum(sizes))] * len(sizes), [0, *itertools.accumulate(sizes)]
            else:
                wholes, starts = list(map(read, modules, sizes)), [0] * len(sizes)
            places = zip(wholes, starts, outputs, strict=False)
            return [whole[start + rows.start * unit : start + rows.stop * unit] for whole, start, (_, rows) in places]

        weights = own_rows(lambda module, size: self._read_matrix(module, size, inputs, is_table))
        biases = own_rows(lambda module, size: self.read(f"{module}.bias", size)) if has_bias else []
        runs, parts = _runs_of_one_format(weights), []
        for run in runs:
            weight, bias = _stacked(weights[run]), torch.cat(biases[run]) if biases else None
            if gated and len(runs) == 1:
                return self.kernels.pack_gated(weight, bias)
            parts.append(self.kernels.pack(weight, bias, sum(sizes[run])))
        return parts[0] if len(parts) == 1 else JoinedMatrix.of(parts)

    def embedding(self, module: str, vocab_size: int, hidden_size: int) -> Matrix:
        """Packs this rank's columns of an embedding table."""
        table, own = self._read_matrix(module, vocab_size, hidden_size, is_table=True), self.part.hidden
        return self.kernels.pack(
            table.columns(own) if isinstance(table, QuantizedWeight) else table[:, own.start : own.stop]
        )

    def table(self, module: str, rows: int, width: int) -> Callable[[torch.Tensor], torch.Tensor]:
        """Returns a function that looks rows up outside a pass."""
        if isinstance(table := self._read_matrix(module, rows, width, is_table=True), QuantizedWeight):
            form, stored = table.form, table.load(self.kernels.torch_device)
            return lambda indices: dequantize(form, stored.select(indices))[:, :width]
        return self.place(table.clone()).__getitem__  # a checkpoint's tensor maps its file

    def vector(self, name: str, width: int) -> torch.Tensor:
        return self.place(self.read(name, width).to(torch.float32, copy=True))

    def place(self, array: Any) -> torch.Tensor:
        """Puts a tensor or a NumPy array where the operations can read it."""
        return self.kernels.place(torch.as_tensor(array))


def _runs_of_one_format(weights: list[Stored]) -> list[slice]:
    def can_join(one: Stored, other: Stored) -> bool:
        if isinstance(one, QuantizedWeight) and isinstance(other, QuantizedWeight):
            return one.can_join(other)
        return isinstance(one, torch.Tensor) and isinstance(other, torch.Tensor)

    edges = [index for index in range(1, len(weights)) if not can_join(weights[index - 1], weights[index])]
    return [slice(*pair) for pair in itertools.pairwise([0, *edges, len(weights)])]


def _stacked(weights: list[Any]) -> Stored:
    if len(weights) == 1:
        return weights[0]
    return stacked(weights) if isinstance(weights[0], QuantizedWeight) else torch.cat(weights)
