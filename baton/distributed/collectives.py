"""The tensors that ranks exchange: within their pipeline stage, and with the stages before and after it."""

import itertools
import os
import socket
from collections.abc import Sequence
from dataclasses import astuple
from pathlib import Path

import torch

from baton.distributed.groups import NcclGroup, ProcessGroup, SocketGroup
from baton.kernels.interface import TokenSpan
from baton.models.config import read_model_config
from baton.models.parts import divide
from baton.runner.settings import EngineSettings, ParallelSettings


def socket_pairs(parallel: ParallelSettings) -> list[dict[int, socket.socket]]:
    """Returns, for each rank, its end of a pair to each rank that it talks to."""
    ends: list[dict[int, socket.socket]] = [{} for _ in range(parallel.ranks)]
    for one, other in itertools.combinations(range(parallel.ranks), 2):
        if one // parallel.tensor == other // parallel.tensor or other - one == parallel.tensor:
            ends[one][other], ends[other][one] = socket.socketpair()
    return ends


class Collectives:
    def __init__(self, settings: EngineSettings, rank: int) -> None:
        parallel, device = settings.parallel, settings.device
        self._rank = rank
        self._stage, self._index = divmod(rank, parallel.tensor)
        parts = divide(read_model_config(Path(settings.model_folder)), *astuple(parallel))
        self.stage = parts[self._stage * parallel.tensor :][: parallel.tensor]
        self.is_last_stage = self._stage == parallel.pipeline - 1
        # NCCL refuses two ranks on one card. Those go through the host.
        self.uses_nccl = device.gpu is not None and len({device.gpu, *device.other_gpus}) == parallel.ranks
        self._rows: list[torch.Tensor] = []  # of the running pass, by the rank that has their KV
        self._groups: list[ProcessGroup] = []
        self._own_stage: ProcessGroup
        self._before: ProcessGroup
        self._after: ProcessGroup
        self._expert_group: ProcessGroup
        self._experts_before: ProcessGroup  # this rank, and the one with its columns in the expert group before
        self._experts_after: ProcessGroup | None = None

    def connect(self, sockets: dict[int, socket.socket], store_file: str = "") -> None:
        """Joins the other ranks over this rank's share of `socket_pairs` or, under NCCL, through `store_file`."""

        def join(*ranks: int) -> ProcessGroup:
            if self.uses_nccl:
                os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")  # the ranks are on one machine
                self._groups.append(NcclGroup(store_file, str(ranks), ranks.index(self._rank), len(ranks)))
            else:
                self._groups.append(SocketGroup([sockets.get(rank) for rank in ranks]))
            return self._groups[-1]

        rank, width = self._rank, len(self.stage)
        if width > 1:
            self._own_stage = join(*range(rank - self._index, rank - self._index + width))
        part = self.stage[self._index]
        size, first = part.group_ranks, rank - self._index % part.group_ranks
        if size > 1:
            self._expert_group = self._own_stage if size == width else join(*range(first, first + size))
        if part.expert_group:
            self._experts_before = join(rank, rank - size)
        if part.expert_group < part.expert_groups - 1:
            self._experts_after = join(rank + size, rank)
        if self._stage:
            self._before = join(rank - width, rank)
        if not self.is_last_stage:
            self._after = join(rank, rank + width)

    def gather(self, widths: list[int], own: torch.Tensor, whole: torch.Tensor) -> None:
        self._all_gather(self._own_stage, widths, own, whole)

    def gather_in_expert_group(self, widths: list[int], own: torch.Tensor, whole: torch.Tensor) -> None:
        self._all_gather(self._expert_group, widths, own, whole)

    def begin_pass(self, spans: Sequence[TokenSpan]) -> None:
        homes = torch.tensor([span.kv_rank for span in spans for _ in span.tokens])
        self._rows = [(homes == rank).nonzero()[:, 0] for rank in range(len(self.stage))]

    def take_own_rows(self, whole: torch.Tensor, own: torch.Tensor) -> None:
        own.copy_(whole[self._rows[self._index]])

    def gather_rows(self, own: torch.Tensor, whole: torch.Tensor) -> None:
        sent = self._new_like(whole[: max(map(len, self._rows))], whole.shape[1])
        sent[: len(own)] = own
        self._own_stage.all_gather(sent, pieces := sent.new_empty(len(self._rows), *sent.shape))
        for rows, piece in zip(self._rows, pieces, strict=True):
            whole[rows] = piece[: len(rows)].to(whole.device)

    def take_expert_sum(self, total: torch.Tensor) -> None:
        if len(total):
            unused = self._new_like(total, total.shape[1])
            self._experts_before.gather(unused, pieces := unused.new_empty(2, *total.shape))
            total.copy_(pieces[1])

    def pass_expert_sum(self, widths: list[int], own: torch.Tensor, whole: torch.Tensor) -> None:
        if self._experts_after and len(own):  # a gather, since `send` may still be under way when the next one begins
            sent = self._padded(own, own.shape[1])
            self._experts_after.gather(sent, sent.new_empty(0, *sent.shape))
        self.gather([0] * (len(self.stage) - len(widths)) + widths, own, whole)

    def collect(self, widths: list[int], own: torch.Tensor, whole: torch.Tensor | None) -> None:
        """Gathers the ranks' columns as `gather` does, but only at the stage's first rank."""
        if len(widths) == 1:
            if whole is not None:
                whole.copy_(own)
        elif len(own):
            sent = self._padded(own, max(widths))
            pieces = sent.new_empty(0 if whole is None else len(widths), *sent.shape)
            self._own_stage.gather(sent, pieces)
            if whole is not None:
                _set_side_by_side(widths, pieces, whole)

    def send(self, rows: torch.Tensor) -> None:
        """Sends rows to the next stage, without waiting for it to finish earlier ones."""
        if rows.numel():
            self._after.send(self._padded(rows, rows.shape[1]))

    def receive(self, rows: torch.Tensor) -> None:
        if rows.numel():
            self._before.receive(buffer := self._new_like(rows, rows.shape[1]))
            rows.copy_(buffer)

    def fence(self, device: torch.device) -> None:
        """Waits, at the leader only, until every rank has called this method."""
        mark, ranks = torch.zeros(1, 1, device=device), len(self.stage)
        if self._stage:
            self.receive(mark)
        if self.is_last_stage:
            self.collect([1] * ranks, mark, None if self._index else mark.new_empty(1, ranks))
        else:
            self.send(mark)

    def abort(self) -> None:
        """Ends every wait for another rank. Any thread may call it."""
        while self._groups:
            self._groups.pop().abort()

    def _all_gather(self, group: ProcessGroup, widths: list[int], own: torch.Tensor, whole: torch.Tensor) -> None:
        if len(own):
            sent = self._padded(own, max(widths))
            group.all_gather(sent, pieces := sent.new_empty(len(widths), *sent.shape))
            _set_side_by_side(widths, pieces, whole)

    def _new_like(self, rows: torch.Tensor, width: int) -> torch.Tensor:
        return rows.new_empty(len(rows), width, device=rows.device if self.uses_nccl else "cpu")

    def _padded(self, rows: torch.Tensor, width: int) -> torch.Tensor:
        """Returns a contiguous copy of this width, since a collective wants the same shape from every rank."""
        copy = self._new_like(rows, width)
        copy[:, : rows.shape[1]] = rows
        return copy


def _set_side_by_side(widths: list[int], pieces: torch.Tensor, whole: torch.Tensor) -> None:
    for piece, columns in zip(pieces, whole.split(widths, 1), strict=True):
        columns.copy_(piece[:, : columns.shape[1]])
