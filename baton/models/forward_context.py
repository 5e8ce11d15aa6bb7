"""What a model's layers need during one forward pass: the operations, the cache, the other ranks and debug hooks."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import torch

from baton.kernels.all_gather import AllGather
from baton.kernels.interface import KVCache, Matrix, Ops, Rows, TokenSpan
from baton.models.shard import ModelShard, column_shares

# A hook gets each named activation, and whether that activation ends a section of the profile.
TensorHook = Callable[[Ops, str, Rows, bool], None]


class Peers(Protocol):
    """The tensor-parallel group of a rank."""

    stage: list[ModelShard]  # of the ranks that hold the same layers, this one included

    def in_stage(self, widths: list[int]) -> AllGather:
        """Returns the move that sets the columns of all the ranks side by side. A rank gives its first `widths`."""

    def in_expert_group(self, widths: list[int]) -> AllGather:
        """Returns the same among the ranks that hold the same experts."""

    def from_previous_expert_group(self, width: int) -> AllGather:
        """Returns the move that receives from the rank that has the same columns in the expert group before."""

    def to_next_expert_group(self, width: int) -> AllGather: ...

    def begin_pass(self, spans: Sequence[TokenSpan]) -> None:
        """Notes, for the two methods below, which rank has the KV of each row."""

    def take_own_rows(self, whole: torch.Tensor, own: torch.Tensor) -> None: ...

    def of_own_rows(self) -> AllGather:
        """Returns the move that joins the rows of all the ranks, in the batch's order."""


@dataclass
class ForwardContext:
    ops: Ops
    cache: KVCache
    part: ModelShard
    incoming: torch.Tensor  # hidden states that are written before each pass, as by the stage before
    peers: Peers | None = None  # None without tensor parallelism
    taps: Mapping[int, torch.Tensor] = field(default_factory=dict)  # each gets the hidden states that enter its layer
    hook: TensorHook | None = None
    expert_ids: Mapping[str, torch.Tensor] = field(default_factory=dict)  # by layer name: where its router keeps them
    layer_name: str = ""  # the layer that is running, as in "layers.3"
    cache_layer: int = 0  # the layer of the cache that its mixer uses
    layer_inputs: Rows = None  # the stage's per-layer embeddings, for a model that has them

    def read_input(self) -> Rows:
        return read_rows(self.ops, self.incoming)

    def all_gather(self, x: Rows, width_of: Callable[[ModelShard], int]) -> Rows:
        """Joins every rank's columns of `x`. `width_of` says how many columns a rank has."""
        if not self.peers:
            return x
        widths = [width_of(part) for part in self.peers.stage]
        return self.ops.relay(x, sum(widths), self.peers.in_stage(widths))

    def embed(self, table: Matrix, scale: float = 1.0) -> Rows:
        return self.all_gather(self.ops.embed(table, scale), lambda part: len(part.hidden))

    def project(self, x: Rows, weights: Matrix, residual: Rows | None) -> Rows:
        """Returns whole hidden states, of which each rank's `weights` compute some columns."""
        if residual is not None and self.peers:
            residual = self.ops.take_columns(residual, self.part.hidden)
        return self.all_gather(self.ops.linear(x, weights, residual=residual), lambda part: len(part.hidden))

    def gather_in_expert_group(self, slots: Rows, width: int) -> Rows:
        """Joins the columns of an expert's product, which the ranks that hold it divide."""
        if not self.peers or self.part.group_ranks == 1:
            return slots
        return self.ops.relay(slots, width, self.peers.in_expert_group(self._expert_widths(width)))

    def add_experts(self, slots: Rows, choices: Rows, experts: int, width: int, residual: Rows | None) -> Rows:
        """Returns the residual plus each token's weighted slots, of which this rank has some experts and columns.

        The sum goes from one expert group to the next, so its order is that of a single rank.
        """
        ops, peers, held = self.ops, self.peers, self.part.experts(experts)
        if not peers:
            return ops.add_experts(slots, choices, held, residual)
        own = self.part.expert_columns(width)
        if self.part.expert_group:
            start = ops.relay(choices, len(own), peers.from_previous_expert_group(len(own)))
        else:
            start = None if residual is None else ops.take_columns(residual, own)
        total = ops.add_experts(slots, choices, held, start)
        if self.part.expert_group < self.part.expert_groups - 1:
            ops.relay(total, len(own), peers.to_next_expert_group(len(own)))
        of_earlier_groups = [0] * (self.part.ranks - self.part.group_ranks)
        return ops.relay(total, width, peers.in_stage(of_earlier_groups + self._expert_widths(width)))

    def _expert_widths(self, width: int) -> list[int]:
        return list(map(len, column_shares(width, self.part.group_ranks)))

    def tap(self, layer: int, x: Rows) -> None:
        if layer in self.taps:
            write_rows(self.ops, x, self.taps[layer])

    def named(self, name: str, x: Rows) -> Rows:
        """Returns `x`, and lets `debug_config` dump it under this name within the running layer."""
        if self.hook:
            self.hook(self.ops, f"{self.layer_name}.{name}", x, False)
        return x

    def section(self, name: str, x: Rows) -> Rows:
        """Returns `x`, lets `debug_config` dump it under this name, and ends a line of the profile."""
        if self.hook:
            self.hook(self.ops, name, x, True)
        return x


def write_rows(ops: Ops, x: Rows, buffer: torch.Tensor) -> None:
    """Copies `x` into the first rows of `buffer` whenever the pass runs."""

    def write(rows: torch.Tensor, _: torch.Tensor) -> None:
        buffer[: len(rows)] = rows

    ops.relay(x, 1, write)


def read_rows(ops: Ops, buffer: torch.Tensor) -> Rows:
    """Returns the first rows of `buffer`, as they are whenever the pass runs."""

    def read(_: torch.Tensor, rows: torch.Tensor) -> None:
        rows.copy_(buffer[: len(rows)])

    return ops.relay(None, buffer.shape[1], read)
