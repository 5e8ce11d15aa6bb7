"""The tensors that ranks exchange: within their pipeline stage, and with the stages before and after it."""

import socket
from collections.abc import Callable, Sequence
from dataclasses import astuple
from functools import partial
from pathlib import Path

import torch

from baton.distributed.groups import LinkBroken, ProcessGroup, SocketGroup
from baton.distributed.links import RankLinks, Ranks, gathering_groups
from baton.kernels.all_gather import STAGING_BYTES, AllGather, Staging
from baton.kernels.interface import TokenSpan
from baton.models.config import read_model_config
from baton.models.parts import divide
from baton.runner.settings import EngineSettings

Join = Callable[[Ranks], ProcessGroup]


class Collectives:
    def __init__(self, settings: EngineSettings, rank: int, links: RankLinks) -> None:
        """`links` are now this object's to close."""
        parallel, width = settings.parallel, settings.parallel.tensor
        self._rank, self._local_ranks = rank, settings.ranks_beside(rank)
        self._stage, self._index = divmod(rank, width)
        parts = divide(read_model_config(Path(settings.model_folder)), *astuple(parallel))
        self.stage = parts[self._stage * width :][:width]
        self.is_last_stage = self._stage == parallel.pipeline - 1
        self._uses_nccl, self._is_aborted = settings.uses_nccl, False
        self._rows: list[torch.Tensor] = []  # of the running pass, by the rank that has their KV
        self._spans: Sequence[TokenSpan] = ()

        size = self._group_ranks = parts[rank].group_ranks
        self._own_stage = tuple(range(rank - self._index, rank - self._index + width))
        self._expert_group = self._own_stage[self._index - self._index % size :][:size]
        self._before, self._after = (rank - width, rank), (rank, rank + width)
        gathering = {ranks: number for number, ranks in enumerate(gathering_groups(parallel)) if rank in ranks}
        stage_pairs = [pair for pair in (self._before, self._after) if 0 <= pair[0] < pair[1] < parallel.ranks]
        self._wanted = [*gathering, *stage_pairs]
        self._groups: dict[Ranks, ProcessGroup] = {}
        self._unaborted: list[ProcessGroup] = []
        self._sockets = {peer: socket.socket(fileno=end) for peer, end in links.sockets.items()}
        self._memory = None if links.memory is None else open(links.memory, "rb")  # noqa: SIM115
        self._stagings = {
            ranks: Staging(links.memory, number * STAGING_BYTES, ranks.index(rank), len(ranks), settings.max_num_tokens)
            for ranks, number in gathering.items()
            if links.memory is not None and self._is_local(ranks)
        }

    def connect(self, join: Join | None = None) -> None:
        """Opens this rank's groups. `join` opens those that its sockets cannot serve: NCCL's, or across nodes."""
        for ranks in self._wanted:
            if join and (self._uses_nccl or not self._is_local(ranks)):
                self._groups[ranks] = join(ranks)
            else:
                self._groups[ranks] = SocketGroup([self._sockets.get(rank) for rank in ranks])
            self._unaborted.append(self._groups[ranks])

    def in_stage(self, widths: list[int]) -> AllGather:
        return self._of_columns(self._own_stage, widths)

    def in_expert_group(self, widths: list[int]) -> AllGather:
        return self._of_columns(self._expert_group, widths)

    def from_previous_expert_group(self, width: int) -> AllGather:
        return self._of_columns((self._rank - self._group_ranks, self._rank), [width, 0])

    def to_next_expert_group(self, width: int) -> AllGather:
        return self._of_columns((self._rank, self._rank + self._group_ranks), [width, 0])

    def of_own_rows(self) -> AllGather:
        return AllGather(self._gather_rows, self._stagings.get(self._own_stage))

    def begin_pass(self, spans: Sequence[TokenSpan]) -> None:
        self._spans, self._rows = spans, []

    def take_own_rows(self, whole: torch.Tensor, own: torch.Tensor) -> None:
        torch.index_select(whole, 0, self._rows_by_rank(whole.device)[self._index], out=own)

    def collect(self, widths: list[int], own: torch.Tensor, whole: torch.Tensor | None) -> None:
        """Gathers the ranks' columns at the stage's first rank alone. One that is aborted learns so here."""
        if self._is_aborted:
            raise LinkBroken("the instance has ended")
        if len(widths) == 1:
            if whole is not None:
                whole.copy_(own)
        elif len(own):
            sent = self._padded(own, max(widths))
            pieces = sent.new_empty(0 if whole is None else len(widths), *sent.shape)
            self._groups[self._own_stage].gather(sent, pieces)
            if whole is not None:
                _set_side_by_side(widths, pieces, whole)

    def send(self, rows: torch.Tensor) -> None:
        """Sends rows to the next stage, without waiting for it to finish earlier ones."""
        if rows.numel():
            self._groups[self._after].send(self._new_like(rows, rows.shape[1]).copy_(rows))

    def receive(self, rows: torch.Tensor) -> None:
        if rows.numel():
            self._groups[self._before].receive(buffer := self._new_like(rows, rows.shape[1]))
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
        self._is_aborted = True  # first, so that whoever stops waiting finds it
        for staging in self._stagings.values():
            staging.abort()
        while self._unaborted:
            self._unaborted.pop().abort()

    def _is_local(self, ranks: Ranks) -> bool:
        return all(rank in self._local_ranks for rank in ranks)

    def _of_columns(self, ranks: Ranks, widths: list[int]) -> AllGather:
        return AllGather(partial(self._gather_columns, ranks, widths), self._stagings.get(ranks), widths)

    def _gather_columns(self, ranks: Ranks, widths: list[int], own: torch.Tensor, whole: torch.Tensor) -> None:
        if not len(own):
            return
        sent = self._padded(own[:, : widths[ranks.index(self._rank)]], max(widths))
        if len(own) == 1 and len(set(widths)) == 1 and sent.device == whole.device:  # the pieces then are the result
            self._groups[ranks].all_gather(sent, whole.view(len(widths), 1, -1))
        else:
            self._groups[ranks].all_gather(sent, pieces := sent.new_empty(len(widths), *sent.shape))
            _set_side_by_side(widths, pieces, whole)

    def _gather_rows(self, own: torch.Tensor, whole: torch.Tensor) -> None:
        by_rank = self._rows_by_rank(whole.device)
        sent = self._new_like(whole[: max(map(len, by_rank))], whole.shape[1])
        sent[: len(own)] = own
        self._groups[self._own_stage].all_gather(sent, pieces := sent.new_empty(len(by_rank), *sent.shape))
        for rows, piece in zip(by_rank, pieces.to(whole.device), strict=True):
            whole.index_copy_(0, rows, piece[: len(rows)])

    def _rows_by_rank(self, device: torch.device) -> list[torch.Tensor]:
        """Returns the running pass's rows by the rank that has their KV. A pass uploads them once, for all layers."""
        if not self._rows:
            homes = torch.tensor([span.kv_rank for span in self._spans for _ in span.tokens])
            counts = homes.bincount(minlength=len(self.stage)).tolist()
            self._rows = list(homes.argsort(stable=True).to(device).split(counts))
        return self._rows

    def _new_like(self, rows: torch.Tensor, width: int) -> torch.Tensor:
        return rows.new_empty(len(rows), width, device=rows.device if self._uses_nccl else "cpu")

    def _padded(self, rows: torch.Tensor, width: int) -> torch.Tensor:
        """Returns the rows at this width and contiguous, since a collective wants the same shape from every rank."""
        if rows.shape[1] == width and rows.is_contiguous() and (self._uses_nccl or rows.is_cpu):
            return rows
        copy = self._new_like(rows, width)
        copy[:, : rows.shape[1]] = rows
        return copy


def _set_side_by_side(widths: list[int], pieces: torch.Tensor, whole: torch.Tensor) -> None:
    """On a GPU, this is one launch however many ranks there are."""
    torch.cat([piece[:, :width] for piece, width in zip(pieces.to(whole.device), widths, strict=True)], 1, out=whole)
