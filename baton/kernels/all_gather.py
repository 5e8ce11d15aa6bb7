"""An all-gather as a back end sees it, and the memory through which the ranks of one host make theirs."""

import mmap
from dataclasses import dataclass

import numpy as np
import torch

from baton.kernels.interface import Move

HALF_BYTES = 1 << 40  # of a sparse file, where only what is written takes memory
STAGING_BYTES = 3 * HALF_BYTES  # the header, and two halves
# The header's first slot says whether the group is aborted, and each rank has one of the next.
SLOT_BYTES = 256


class Staging:
    """One group's part of a file that its ranks share.

    Each rank writes its share of a result into one half, and then all read the whole. The halves take turns, so a rank
    that is ahead never overwrites what another still reads: it cannot get two all-gathers ahead.
    """

    def __init__(self, descriptor: int, offset: int, index: int, ranks: int, max_tokens: int) -> None:
        """`index` is this rank's place among the group's `ranks`."""
        self.index, self.ranks = index, ranks
        self._descriptor, self._offset, self._max_tokens = descriptor, offset, max_tokens
        self._header = self._map(0, (1 + ranks) * SLOT_BYTES)
        self._halves: dict[int, list[np.ndarray]] = {}  # by size; all sizes begin with the same pages
        self.header_address: int = self._header.ctypes.data

    def halves(self, floats_per_token: int) -> list[int]:
        """Returns the addresses of both halves, with room for a whole batch."""
        if (size := 4 * floats_per_token * self._max_tokens) not in self._halves:
            self._halves[size] = [self._map(half * HALF_BYTES, size) for half in (1, 2)]
        return [half.ctypes.data for half in self._halves[size]]

    def abort(self) -> None:
        """Ends every rank's wait, now and later. The results are then worthless."""
        self._header[0] = 1

    def _map(self, start: int, size: int) -> np.ndarray:
        return np.frombuffer(mmap.mmap(self._descriptor, size, offset=self._offset + start), np.uint8)


@dataclass(frozen=True)
class AllGather:
    """A relay's `Move` that joins what a group of ranks has. With a `staging`, a back end may use that instead."""

    move: Move
    staging: Staging | None
    columns: range = range(0)  # of the result that come from this rank, if the ranks do not divide its rows

    def __call__(self, own: torch.Tensor, whole: torch.Tensor) -> None:
        self.move(own, whole)
