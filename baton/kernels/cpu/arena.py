"""Allocates packed weights end to end, so that prefetching past one matrix fetches the next."""

import math
import os
from collections.abc import Callable

import torch

from baton.kernels.cpu import memory
from baton.shared_memory import FILE_BYTES, HUGE_PAGE_BYTES, SharedFile, Window

_SLAB_BYTES = 256 << 20
_MARKS_AT = FILE_BYTES - (1 << 20)  # a byte for each matrix, set once it is whole

Fill = Callable[[torch.Tensor], None]


class Arena:
    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def take(self, shape: tuple[int, ...], dtype: torch.dtype, fill: Fill) -> torch.Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size > len(self._free):
            self._free = self._new_slab(max(size + -size % HUGE_PAGE_BYTES, _SLAB_BYTES))
        taken, self._free = self._free[:size].view(dtype).view(shape), self._free[size:]
        self._fill(taken, fill)
        return taken

    def seal(self) -> None:
        """Declares that the tensors taken so far will not be written again."""

    def _new_slab(self, size: int) -> torch.Tensor:
        return memory.zeros((size,), torch.uint8)

    def _fill(self, taken: torch.Tensor, fill: Fill) -> None:
        fill(taken)


class SharedArena(Arena):
    """An arena in shared memory. Its processes take the same matrices in the same order, and none waits for another."""

    def __init__(self, file: SharedFile) -> None:
        super().__init__()
        self._file = file
        self._windows: list[Window] = []
        self._matrices = 0

    def seal(self) -> None:
        for window in self._windows:
            window.forbid_writes()

    def _new_slab(self, size: int) -> torch.Tensor:
        window = Window(self._file.descriptor, sum(each.size for each in self._windows), size)
        self._windows.append(window)
        return torch.frombuffer(window.buffer, dtype=torch.uint8, count=size, offset=window.start)

    def _fill(self, taken: torch.Tensor, fill: Fill) -> None:
        window, mark_at = self._windows[-1], _MARKS_AT + self._matrices
        end = window.size - len(self._free)
        window.commit(end - taken.nbytes, end)
        if os.pread(self._file.descriptor, 1, mark_at) != b"\1":
            fill(taken)
            os.pwrite(self._file.descriptor, b"\1", mark_at)
        self._matrices += 1
