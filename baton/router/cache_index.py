"""Which workers have each block, so that one bisection of a prompt serves all of them."""

import heapq
import weakref
from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from baton.router.worker_state import WorkerState

_SHARDS = 251  # one dict of millions of keys would stall the router whenever it grew


class CacheIndex:
    """Each worker has a slot, and a set of workers is an integer with their slots' bits."""

    def __init__(self) -> None:
        self._holders: list[dict[bytes, int]] = [{} for _ in range(_SHARDS)]
        self._bits: list[int] = []  # by slot. The many keys that have one holder all refer to these
        self._free_slots: list[int] = []  # a heap
        self._departed: list[tuple[int, Iterable[bytes], Iterable[bytes]]] = []

    def enrol(self, worker: "WorkerState") -> None:
        """It keeps the index up to date from now on, and its slot is freed once nothing refers to it."""
        while self._departed:  # not in the finalizer, which may run in the middle of anything
            slot, cached, expected = self._departed.pop()
            self.remove(slot, {*cached, *expected})
            heapq.heappush(self._free_slots, slot)
        if not self._free_slots:
            self._free_slots.append(len(self._bits))
            self._bits.append(1 << len(self._bits))
        worker.index, worker.slot = self, heapq.heappop(self._free_slots)
        self.add(worker.slot, [*worker.cached, *worker.expected])
        weakref.finalize(worker, self._departed.append, (worker.slot, worker.cached, worker.expected))

    def add(self, slot: int, keys: Iterable[bytes]) -> None:
        bit, shards = self._bits[slot], self._holders
        for key in keys:
            shard = shards[hash(key) % _SHARDS]
            if (holders := shard.setdefault(key, bit)) is not bit:
                shard[key] = holders | bit

    def remove(self, slot: int, keys: Iterable[bytes]) -> None:
        bit, shards = self._bits[slot], self._holders
        for key in keys:
            shard = shards[hash(key) % _SHARDS]
            if (holders := shard.pop(key, bit)) is not bit and (others := holders & ~bit):
                shard[key] = others

    def depths(self, keys: list[bytes]) -> np.ndarray:
        """For each slot, how many of the keys its worker's own bisection would find."""
        begun = self._holders_of(keys[0]) if keys else 0
        found, searches = [], [(begun, 0, len(keys))]
        while searches:
            workers, low, high = searches.pop()
            if workers and low < high:
                middle = (low + high) // 2
                having = workers & self._holders_of(keys[middle])
                searches += (having, middle + 1, high), (workers ^ having, low, middle)
            elif workers:
                found.append((workers, low))
        slots = len(self._bits)
        depths = np.zeros(slots, np.int64)
        for workers, depth in found:
            if workers.bit_count() == 1:
                depths[workers.bit_length() - 1] = depth
            else:
                bits = np.frombuffer(workers.to_bytes(-(-slots // 8), "little"), np.uint8)
                depths[np.unpackbits(bits, count=slots, bitorder="little").view(bool)] = depth
        return depths

    def _holders_of(self, key: bytes) -> int:
        return self._holders[hash(key) % _SHARDS].get(key, 0)
