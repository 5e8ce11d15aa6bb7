"""An all-gather as a back end sees it, and the memory through which the ranks of one host make theirs."""

import mmap
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from baton.kernels.interface import Move

_BUFFER_BYTES = 1 << 40  # of a sparse file, where only what is written takes memory
STAGING_BYTES = 256 * _BUFFER_BYTES  # the header, and two buffers for each rank
# The header's first slot says whether the group is aborted. Each of the others counts one rank's barriers.
SLOT_BYTES = 128
_SLACK_BYTES = 256  # for a vector load past the last row


class Staging:
    """One group's part of a file that its ranks share.

    Each rank leaves its share of a result in a buffer of its own, and after a barrier all read them. A rank has two
    that take turns. So it never overwrites what another still reads: that one has passed a barrier since.
    """

    def __init__(self, descriptor: int, offset: int, index: int, ranks: int, max_tokens: int) -> None:
        """`index` is this rank's place among the group's `ranks`."""
        self.index, self.ranks = index, ranks
        self._descriptor, self._offset, self._max_tokens = descriptor, offset, max_tokens
        self._mapped: dict[tuple[int, int], torch.Tensor] = {}
        self.header = self._map(0, (1 + ranks) * SLOT_BYTES).view(torch.int64)

    def buffer(self, index: int, turn: int, rows_per_token: int, stride: int) -> torch.Tensor:
        """Returns one rank's buffer for this turn, as the rows of a whole batch."""
        floats = self._max_tokens * rows_per_token * stride
        memory = self._map((1 + 2 * index + turn % 2) * _BUFFER_BYTES, 4 * floats + _SLACK_BYTES)
        return memory.view(torch.float32)[:floats].view(-1, stride)

    def abort(self) -> None:
        """Ends every rank's wait, now and later. The results are then worthless."""
        self.header[0] = 1

    def _map(self, start: int, size: int) -> torch.Tensor:
        if (start, size) not in self._mapped:
            memory = mmap.mmap(self._descriptor, size, offset=self._offset + start)
            self._mapped[start, size] = torch.frombuffer(memory, dtype=torch.uint8)
        return self._mapped[start, size]


@dataclass(frozen=True)
class AllGather:
    """A relay's `Move` that joins what a group of ranks has. With a `staging`, a back end may use that instead."""

    move: Move
    staging: Staging | None
    widths: Sequence[int] = ()  # the columns that each rank gives, unless they divide the rows

    def __call__(self, own: torch.Tensor, whole: torch.Tensor) -> None:
        self.move(own, whole)
