"""A pool on a card, reached through a pinned buffer."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch

from baton.errors import SetupError, first_line

_SLAB_BYTES = 1 << 30
CopyLines = Callable[[torch.Tensor, Sequence[int], torch.Tensor, Sequence[int]], None]


class StagedPool:
    """A `PoolMemory` that copies on a CUDA stream of its own, so that it neither waits for a step nor holds one up.

    The streams need no ordering. A step has ended on the card before its blocks are offered or freed,
    and each copy has ended on the card before its method returns.
    """

    is_staged = True

    def __init__(self, data: torch.Tensor, copy_lines: CopyLines) -> None:
        self._data = data.flatten(1).view(torch.uint8)
        self._copy_lines = copy_lines
        self._stream = torch.cuda.Stream(data.device, priority=-1) if data.is_cuda else None
        self._on_card = self._pinned = self._data[:0]
        self.gpu: int | None = data.device.index if data.is_cuda else None
        self.address = data.data_ptr()
        self.blocks, self.block_bytes = self._data.shape

    def read(self, blocks: Sequence[int]) -> memoryview:
        with self._staging(len(blocks)) as (on_card, pinned):
            self._copy_lines(self._data, blocks, on_card, range(len(blocks)))
            pinned.copy_(on_card, non_blocking=True)
        return pinned.numpy().data

    def write(self, blocks: Sequence[int], fill: Callable[[memoryview], bool]) -> bool:
        with self._staging(len(blocks)) as (on_card, pinned):
            if is_whole := fill(pinned.numpy().data):
                on_card.copy_(pinned, non_blocking=True)
                self._copy_lines(on_card, range(len(blocks)), self._data, blocks)
        return is_whole

    def host_buffers(self, count: int, size: int) -> list[np.ndarray]:
        """Allocates in slabs, since torch rounds each pinned allocation up to a power of two."""
        each, buffers = max(1, _SLAB_BYTES // size), list[np.ndarray]()
        with self._on_stream():
            for first in range(0, count, each):
                shape = min(each, count - first), size
                try:
                    buffers.extend(torch.empty(shape, dtype=torch.uint8, pin_memory=self._data.is_cuda).numpy())
                except RuntimeError as error:
                    raise SetupError(f"cannot pin host memory; lower host_cache_size ({first_line(error)})") from None
        return buffers

    def copy_out(self, blocks: Sequence[int], buffers: Sequence[np.ndarray]) -> None:
        with self._on_stream():
            for block, buffer in zip(blocks, buffers, strict=True):
                torch.from_numpy(buffer).copy_(self._data[block], non_blocking=True)

    def copy_in(self, buffers: Sequence[np.ndarray], blocks: Sequence[int]) -> None:
        with self._on_stream():
            for block, buffer in zip(blocks, buffers, strict=True):
                self._data[block].copy_(torch.from_numpy(buffer), non_blocking=True)

    @contextlib.contextmanager
    def _on_stream(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if self._stream is not None:
                # Leaving a stream selects the thread's earlier card, card 0 at first, and so makes a context on it.
                stack.enter_context(torch.cuda.device(self._stream.device))
                stack.enter_context(torch.cuda.stream(self._stream))
                stack.callback(self._stream.synchronize)
            yield

    @contextlib.contextmanager
    def _staging(self, count: int) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        with self._on_stream():
            if count > len(self._pinned):
                self._on_card = self._data.new_empty(count, self.block_bytes)
                self._pinned = torch.empty(count, self.block_bytes, dtype=torch.uint8, pin_memory=self._data.is_cuda)
            yield self._on_card[:count], self._pinned[:count]
