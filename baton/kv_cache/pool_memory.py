"""The interface through which a KV transfer reads and writes a pool's memory."""

from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np


class PoolMemory(Protocol):
    """A pool's bytes, for the one thread that moves them. `blocks` must be consecutive unless the pool is staged."""

    address: int
    blocks: int
    block_bytes: int
    gpu: int | None  # None in host memory
    is_staged: bool  # what `read` returns then lasts only until the next call

    def read(self, blocks: Sequence[int]) -> memoryview: ...

    def write(self, blocks: Sequence[int], fill: Callable[[memoryview], bool]) -> bool:
        """Lets `fill` write the blocks' bytes, and returns whether it had them all. The writes have ended by then."""

    # A cache tier's side. Several threads may call these at once, with any blocks.

    def host_buffers(self, count: int, size: int) -> list[np.ndarray]:
        """Allocates buffers of `size` bytes each, in the host memory that this pool copies fastest."""

    def copy_out(self, blocks: Sequence[int], buffers: Sequence[np.ndarray]) -> None: ...

    def copy_in(self, buffers: Sequence[np.ndarray], blocks: Sequence[int]) -> None: ...


class HostPool:
    gpu: int | None = None
    is_staged = False

    def __init__(self, blocks: np.ndarray) -> None:
        """`blocks` is [blocks, bytes]."""
        self._data = blocks
        self.address = blocks.ctypes.data
        self.blocks, self.block_bytes = blocks.shape

    def read(self, blocks: Sequence[int]) -> memoryview:
        return self._data[blocks[0] : blocks[0] + len(blocks)].data

    def write(self, blocks: Sequence[int], fill: Callable[[memoryview], bool]) -> bool:
        return fill(self.read(blocks))

    def host_buffers(self, count: int, size: int) -> list[np.ndarray]:
        return list(np.empty((count, size), np.uint8))

    def copy_out(self, blocks: Sequence[int], buffers: Sequence[np.ndarray]) -> None:
        for block, buffer in zip(blocks, buffers, strict=True):
            buffer[:] = self._data[block]

    def copy_in(self, buffers: Sequence[np.ndarray], blocks: Sequence[int]) -> None:
        for block, buffer in zip(blocks, buffers, strict=True):
            self._data[block] = buffer
