"""Copies one pool's blocks to and from its tiers, on threads of its own."""

import queue
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from baton.kv_cache.pool_memory import PoolMemory
from baton.kv_cache.store import Copy, CopyFaults, Place

_PIECE_BYTES, _MOST_PIECE_BLOCKS = 2 << 20, 32


class TierFault(Exception):
    """A block could not be read or written. Its arguments are the kind of fault, and the detail."""


class Medium(ABC):
    """Holds the bytes of one pool's stored blocks. Each block that is under way has a `spare` buffer."""

    readers = 0  # threads for loads alone. With none, loads and saves run in order on one thread
    spare_bytes = 1

    @abstractmethod
    def read(self, name: bytes, place: Place, spare: np.ndarray) -> np.ndarray:
        """Returns a block's bytes, or raises `TierFault`."""

    @abstractmethod
    def buffer_for(self, place: Place, spare: np.ndarray) -> np.ndarray:
        """Returns the buffer that a block is copied to, before `write` is called."""

    def write(self, name: bytes, place: Place, spare: np.ndarray) -> None:  # noqa: B027
        """Stores the block that was copied to its buffer, or raises `TierFault`."""


@dataclass(eq=False)
class _Progress:
    on_end: Callable[[CopyFaults], None]
    pieces_left: int
    faults: CopyFaults = field(default_factory=dict)
    writers: int = 0  # threads that are writing to the pool
    is_abandoned: bool = False


_Pieces = queue.SimpleQueue[tuple[Copy, range] | None]


class PoolCopier:
    """A `Copier`, whose `on_end` is called on any thread.

    A medium never reads straight into the pool, so a load that hangs in it can be abandoned, and its blocks reused.
    """

    def __init__(self, pool: PoolMemory, media: dict[str, Medium]) -> None:
        """`media` are by the name of their store."""
        self._pool, self._media = pool, media
        self._piece_blocks = max(1, min(_MOST_PIECE_BLOCKS, _PIECE_BYTES // pool.block_bytes))
        self._lock = threading.Lock()
        self._open: dict[Copy, _Progress] = {}
        self._queues: dict[tuple[str, bool], _Pieces] = {}  # by store, and by whether it loads
        self._threads: list[_Pieces] = []  # the queue of each
        for store, medium in media.items():
            saves = self._queues[store, False] = _Pieces()
            loads = self._queues[store, True] = _Pieces() if medium.readers else saves
            for pieces in saves, *[loads] * medium.readers:
                spares = pool.host_buffers(self._piece_blocks, medium.spare_bytes)
                threading.Thread(target=self._run, args=(pieces, spares), name="tier-copies", daemon=True).start()
                self._threads.append(pieces)

    def start_copy(self, copy: Copy, on_end: Callable[[CopyFaults], None]) -> None:
        positions = range(len(copy.blocks))
        starts = positions[:: self._piece_blocks]
        with self._lock:
            self._open[copy] = _Progress(on_end, len(starts))
        for start in starts:
            self._queues[copy.store, copy.is_load].put((copy, positions[start : start + self._piece_blocks]))

    def abandon_copy(self, copy: Copy) -> None:
        if progress := self._open.get(copy):
            with self._lock:
                progress.is_abandoned = True
            self._end_if_done(copy, progress)

    def close(self) -> None:
        for pieces in self._threads:
            pieces.put(None)

    def _run(self, pieces: _Pieces, spares: list[np.ndarray]) -> None:
        for copy, positions in iter(pieces.get, None):
            if progress := self._open.get(copy):
                (self._load if copy.is_load else self._save)(copy, dict(zip(positions, spares, strict=False)), progress)
                with self._lock:
                    progress.pieces_left -= 1
                self._end_if_done(copy, progress)

    def _load(self, copy: Copy, spares: dict[int, np.ndarray], progress: _Progress) -> None:
        """Reads on after a fault, so that one load finds all the blocks that are lost."""
        read, faults = {}, {}
        for at, spare in spares.items():
            try:
                read[at] = self._media[copy.store].read(copy.names[at], copy.places[at], spare)
            except TierFault as fault:
                faults[at] = fault.args
        with self._lock:
            if progress.is_abandoned:
                return
            progress.faults |= faults
            progress.writers += 1
        self._pool.copy_in([*read.values()], [copy.blocks[at] % self._pool.blocks for at in read])
        with self._lock:
            progress.writers -= 1

    def _save(self, copy: Copy, spares: dict[int, np.ndarray], progress: _Progress) -> None:
        medium = self._media[copy.store]
        buffers = {at: medium.buffer_for(copy.places[at], spare) for at, spare in spares.items()}
        self._pool.copy_out([copy.blocks[at] % self._pool.blocks for at in buffers], [*buffers.values()])
        for at, spare in spares.items():
            try:
                medium.write(copy.names[at], copy.places[at], spare)
            except TierFault as fault:
                progress.faults[at] = fault.args

    def _end_if_done(self, copy: Copy, progress: _Progress) -> None:
        with self._lock:
            is_done = not (progress.writers if progress.is_abandoned else progress.pieces_left)
            if not is_done or copy not in self._open:
                return
            del self._open[copy]
        progress.on_end(progress.faults)
