"""Takes one rank's shard of a checkpoint's tensors to the kernels."""

import copy
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from baton.errors import SetupError
from baton.kernels.by_head import HeadMatrices
from baton.kernels.experts import ExpertMatrices, Router
from baton.kernels.interface import Kernels, Matrix, Rotary
from baton.kernels.joined import JoinedMatrix
from baton.kernels.quantized import QuantizedWeight, dequantize, stacked
from baton.kernels.recurrent import Recurrence
from baton.kernels.routing import RoutingRule
from baton.models.recurrent_sizes import RecurrentSizes
from baton.models.shard import ModelShard
from baton.models.weights.adapters import AdapterSlots
from baton.models.weights.checkpoint import Stored, Weights
from baton.models.weights.recurrence import load_recurrence
from baton.models.weights.segments import Segment

Outputs = tuple[int, range]  # how many outputs a projection has, and which of them this rank holds


class Loader:
    def __init__(self, checkpoint: Weights, kernels: Kernels, part: ModelShard, rotary: Callable[..., Rotary]) -> None:
        self.read, self._read_matrix, self.kernels, self.part = checkpoint.read, checkpoint.read_matrix, kernels, part
        self.rotary = rotary  # from a layer's RoPE and head size to its tables
        self.expert_loads: list[torch.Tensor] = []  # the `Router.load` of each mixture of experts, in order
        self.adapters: AdapterSlots | None = None  # if set, each projection of a layer can take LoRA terms
        self.counters: dict[str, torch.Tensor] = {}  # by router. A later version of the weights counts on in them
        self._checkpoint, self.has_module, self.digests = checkpoint, checkpoint.has_module, checkpoint.digests

    def for_part(self, part: ModelShard) -> "Loader":
        other = copy.copy(self)
        other.part = part
        return other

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
        sizes, segments = [count * unit for count, _ in outputs], []
        for index, (size, (_, rows)) in enumerate(zip(sizes, outputs, strict=True)):
            if len(modules) == 1:
                module, height, first = modules[0], sum(sizes), sum(sizes[:index])
            else:
                module, height, first = modules[index], size, 0
            own = range(first + rows.start * unit, first + rows.stop * unit)
            segments.append(Segment(module, height, [own], size))
        return self.segments(segments, inputs, has_bias, gated, is_table)

    def segments(
        self,
        segments: Sequence[Segment],
        inputs: int,
        has_bias: bool = False,
        gated: bool = False,
        is_table: bool = False,
    ) -> Matrix:
        """Packs these rows as one matrix, in order."""

        def own_rows(read: Callable[[str, int], Any]) -> list[Any]:
            wholes = {module: read(module, height) for module, height in dict(each[:2] for each in segments).items()}
            return [_stacked([wholes[each.module][rows.start : rows.stop] for rows in each.own]) for each in segments]

        weights = own_rows(lambda module, height: self._read_matrix(module, height, inputs, is_table))
        biases = own_rows(lambda module, height: self.read(f"{module}.bias", height)) if has_bias else []
        runs, parts, adapters = _runs_of_one_format(weights), [], None if is_table else self.adapters
        for run in runs:
            weight, bias = _stacked(weights[run]), torch.cat(biases[run]) if biases else None
            if not (is_gated := gated and len(runs) == 1):
                part = self.kernels.pack(weight, bias, sum(each.outputs for each in segments[run]))
            elif adapters:
                part = self.kernels.find_operation("pack_gated_for_lora")(self.kernels, weight, bias)
            else:
                part = self.kernels.pack_gated(weight, bias)
            parts.append(adapters.adapted(part, segments[run], inputs, is_gated) if adapters else part)
        return parts[0] if len(parts) == 1 else JoinedMatrix.of(parts)

    def by_head(self, weight: torch.Tensor) -> Matrix:
        """Packs this rank's heads of [heads, outputs, inputs]."""
        return HeadMatrices.pack(self.kernels, weight[self.part.heads.start : self.part.heads.stop])

    def recurrence(
        self, module: str, sizes: RecurrentSizes, channels: Sequence[int], has_conv_bias: bool, is_delta_rule: bool
    ) -> Recurrence:
        heads = self.part.state_heads(sizes.value_heads)
        return load_recurrence(
            self._checkpoint, self.kernels, module, sizes, heads, channels, has_conv_bias, is_delta_rule
        )

    def router(
        self, module: str, rule: RoutingRule, hidden: int, scale: float = 1.0, vectors: Mapping[str, str] = {}
    ) -> Router:
        """Loads a whole router. `vectors` names the tensors of those fields of `Router` that the checkpoint has."""
        weight = self.place(self._checkpoint.read_fp32(f"{module}.weight", rule.experts, hidden).clone())
        own = {key: self.place(self._checkpoint.read_fp32(name, rule.experts).clone()) for key, name in vectors.items()}
        own["scales"] = own.get("scales", self.place(torch.ones(rule.experts))) * scale
        counter = self.counters.setdefault(module, self.place(torch.zeros(rule.experts, dtype=torch.int64)))
        return Router(rule, weight, load=counter, **own)

    def experts(self, module: str, rule: RoutingRule, hidden: int, inner: int, has_bias: bool) -> tuple[Matrix, Matrix]:
        """Packs this rank's part of a layer's experts: their gated up projections, and their down projections."""
        is_fused = self.has_module(f"{module}.0.gate_up_proj")
        up = ["gate_up_proj"] if is_fused else ["gate_proj", "up_proj"]
        held, stacks, plain = self.part.experts(rule.experts), [], copy.copy(self)
        plain.adapters = None
        for names, inputs, sizes in (up, hidden, [inner, inner]), (["down_proj"], inner, [hidden]):
            outputs, parts = [(size, self.part.expert_columns(size)) for size in sizes], []
            for expert in range(rule.experts):
                modules = [f"{module}.{expert}.{name}" for name in names]
                if expert in held:
                    parts.append(plain.matrix(modules, inputs, outputs, has_bias, gated=len(sizes) > 1))
                else:
                    self._pass_over(modules, inputs, sum(sizes) // len(modules), has_bias)
            stacks.append(self._stack(module, rule, held, parts))
        return stacks[0], stacks[1]

    def _pass_over(self, modules: list[str], inputs: int, outputs: int, has_bias: bool) -> None:
        """Opens matrices that another rank holds, since it may fall to this one to hash them."""
        for module in modules:
            self._read_matrix(module, outputs, inputs)
            if has_bias:
                self.read(f"{module}.bias", outputs)

    def _stack(self, module: str, rule: RoutingRule, held: range, parts: Sequence[Any]) -> Matrix:
        if len({(part.format, getattr(part, "form", None)) for part in parts}) > 1:
            raise SetupError(f"the experts in {module} differ in how they are quantized, which is not supported")
        if isinstance(parts[0], JoinedMatrix):
            sides = zip(*(part.parts for part in parts), strict=True)
            return JoinedMatrix.of([self._stack(module, rule, held, side) for side in sides])
        size = sum(part.elements for part in parts), sum(part.nbytes for part in parts)
        return ExpertMatrices(parts[0].format, *size, rule, held, self.kernels.stack_experts(parts))

    def embedding(self, module: str, vocab_size: int, width: int, columns: range | None = None) -> Matrix:
        """Packs some columns of an embedding table: by default, this rank's of the hidden states."""
        table, own = self._read_matrix(module, vocab_size, width, is_table=True), columns or self.part.hidden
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

    def scalar(self, name: str) -> float:
        return float(self._checkpoint.read_fp32(name, 1))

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
