"""The residual stream of one pass, as every kind of model needs it: divided among ranks, and open to a watcher."""

from collections.abc import Mapping
from functools import partial
from typing import Protocol

import torch

from baton.kernels.interface import Matrix, Ops, Rows
from baton.models.parts import ModelShard


class Peers(Protocol):
    """The other ranks, as a forward pass needs them."""

    stage: list[ModelShard]  # of the ranks that have the same layers, this one's among them

    def gather(self, widths: list[int], own: torch.Tensor, whole: torch.Tensor) -> None:
        """Sets the columns of the stage's ranks side by side."""


class TensorHook(Protocol):
    def counting(self, ops: Ops) -> Ops: ...

    def see(self, ops: Ops, name: str, x: Rows, ends_section: bool) -> None: ...


class ForwardContext:
    def __init__(
        self,
        ops: Ops,
        part: ModelShard,
        head_dim: int,
        incoming: torch.Tensor,
        peers: Peers | None,
        taps: Mapping[int, torch.Tensor],
        watcher: TensorHook | None,
    ) -> None:
        """`incoming` is filled before each pass. `taps` get a copy of the stream as it enters their layers."""
        self.ops = watcher.counting(ops) if watcher else ops
        self._part, self._incoming, self._taps, self._watcher = part, incoming, taps, watcher
        self._peers = peers if peers and len(peers.stage) > 1 else None
        stage = peers.stage if peers else [part]
        self._hidden, self._inner = [len(each.hidden) for each in stage], [len(each.inner) for each in stage]
        self._heads = [len(each.heads) * head_dim for each in stage]

    def arriving(self) -> Rows:
        return read_rows(self.ops, self._incoming)

    def embed(self, table: Matrix, scale: float = 1.0) -> Rows:
        return self._gathered(self.ops.embed(table, scale), self._hidden)

    def all_heads(self, x: Rows) -> Rows:
        return self._gathered(x, self._heads)

    def all_inner(self, x: Rows) -> Rows:
        return self._gathered(x, self._inner)

    def project(self, branch: Rows, weights: Matrix, onto: Rows | None = None) -> Rows:
        """A branch's way back to the stream's width."""
        if onto is not None and self._peers:
            onto = self.ops.relay(onto, len(self._part.hidden), partial(_copy_columns, self._part.hidden))
        return self._gathered(self.ops.linear(branch, weights, residual=onto), self._hidden)

    def tap(self, layer: int, x: Rows) -> None:
        if layer in self._taps:
            write_rows(self.ops, x, self._taps[layer])

    def named(self, name: str, x: Rows, ends_section: bool = False) -> Rows:
        """A section is a line of the profile."""
        if self._watcher:
            self._watcher.see(self.ops, name, x, ends_section)
        return x

    def section(self, name: str, x: Rows) -> Rows:
        return self.named(name, x, True)

    def _gathered(self, x: Rows, widths: list[int]) -> Rows:
        return self.ops.relay(x, sum(widths), partial(self._peers.gather, widths)) if self._peers else x


def write_rows(ops: Ops, x: Rows, buffer: torch.Tensor) -> None:
    """Into the first rows of a buffer, whenever the pass runs."""

    def write(rows: torch.Tensor, _: torch.Tensor) -> None:
        buffer[: len(rows)] = rows

    ops.relay(x, 1, write)


def read_rows(ops: Ops, buffer: torch.Tensor) -> Rows:
    def read(_: torch.Tensor, rows: torch.Tensor) -> None:
        rows.copy_(buffer[: len(rows)])

    return ops.relay(None, buffer.shape[1], read)


def _copy_columns(columns: range, whole: torch.Tensor, own: torch.Tensor) -> None:
    own.copy_(whole[:, columns.start : columns.stop])
