"""The router's view of the workers' prefix caches: each on its own, and an index that searches them all at once."""

import heapq
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from baton.protocol.prefix_keys import checkpoints

_SHARDS = 251  # one dict of millions of keys would stall the router whenever it grew


class WorkerCache:
    """The routing keys that a worker or a folder has, and all keys of the prompts that are queued for the worker."""

    def __init__(self, tokens_per_block: int, reuses_blocks: bool, has_gaps: bool = False) -> None:
        """With `has_gaps`, it may hold a key without those before it."""
        # The garbage collector would walk a set's keys, and leaves such a dict alone.
        self.cached: dict[bytes, None] = {}
        self.expected: Counter[bytes] = Counter()
        self.index: CacheIndex | None = None  # once set, it is told of every change
        self.slot = 0  # in that index
        self._tokens_per_block = tokens_per_block
        self._reuses_blocks = reuses_blocks
        self._has_gaps = has_gaps

    def hit_blocks(self, keys: list[bytes], counts_expected: bool = True) -> int:
        cached, expected = self.cached, self.expected if counts_expected else ()
        return next((depth for _, depth in self.hits(keys, lambda key: key in cached or key in expected)), 0)

    def hits(self, keys: list[bytes], holders_of: Callable[[bytes], int]) -> Iterator[tuple[int, int]]:
        """Yields masks of caches like this one, each with the length of their hit in blocks.

        A cache evicts a prompt's end first, so bisection finds its last checkpoint. Any later key is before the next.
        """
        if self._has_gaps:
            yield from _last_held(keys, holders_of, -1, 0, len(keys))
            return
        ends = checkpoints(len(keys), self._tokens_per_block)
        searches = [(holders_of(keys[0]), 1, len(ends))] if keys else []
        while searches:
            holders, low, high = searches.pop()
            if holders and low < high:
                middle = (low + high) // 2
                having = holders & holders_of(keys[ends[middle] - 1])
                searches += (having, middle + 1, high), (holders ^ having, low, middle)
            elif holders:
                last = ends[low] - 1 if low < len(ends) else len(keys)
                yield from _last_held(keys, holders_of, holders, ends[low - 1] - 1, last)

    def on_events(self, events: dict[bytes, bool]) -> None:
        cached = self.cached
        for key, is_cached in events.items():
            if is_cached:
                cached[key] = None
            else:
                cached.pop(key, None)
        if self.index:
            changed = [key for key in events if key not in self.expected]
            self.index.add(self.slot, [key for key in changed if events[key]])
            self.index.remove(self.slot, [key for key in changed if not events[key]])

    def expect(self, keys: list[bytes]) -> None:
        """Counts a queued prompt's blocks as cached, so that prompts with a new prefix in common go to one worker."""
        if self._reuses_blocks:
            self.expected.update(keys)
            if self.index:
                self.index.add(self.slot, keys)

    def stop_expecting(self, keys: list[bytes]) -> None:
        gone = []
        for key in keys if self._reuses_blocks else ():
            if (count := self.expected.pop(key) - 1) > 0:
                self.expected[key] = count
            elif key not in self.cached:
                gone.append(key)
        if self.index:
            self.index.remove(self.slot, gone)


class CacheIndex:
    """Maps each key to the workers that hold it. Each worker has a slot, and a set of them is a mask of slots."""

    def __init__(self) -> None:
        self._holders: list[dict[bytes, int]] = [{} for _ in range(_SHARDS)]
        self._bits: list[int] = []  # by slot; the many keys that have one holder share these integers
        self._free_slots: list[int] = []  # a heap
        self._departed: list[tuple[int, Iterable[bytes], Iterable[bytes]]] = []

    def register(self, cache: WorkerCache) -> None:
        """Gives the cache a slot, which is freed when the cache is garbage collected."""
        while self._departed:  # not in the finalizer, which may run in the middle of anything
            slot, cached, expected = self._departed.pop()
            self.remove(slot, {*cached, *expected})
            heapq.heappush(self._free_slots, slot)
        if not self._free_slots:
            self._free_slots.append(len(self._bits))
            self._bits.append(1 << len(self._bits))
        cache.index, cache.slot = self, heapq.heappop(self._free_slots)
        self.add(cache.slot, [*cache.cached, *cache.expected])
        weakref.finalize(cache, self._departed.append, (cache.slot, cache.cached, cache.expected))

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

    def depths(self, keys: list[bytes], like: WorkerCache) -> np.ndarray:
        """Returns each slot's prefix hit in blocks. It equals what that worker's `WorkerCache` would find alone."""
        slots = len(self._bits)
        depths = np.zeros(slots, np.int64)
        for workers, depth in like.hits(keys, self._holders_of):
            if workers.bit_count() == 1:
                depths[workers.bit_length() - 1] = depth
            else:
                bits = np.frombuffer(workers.to_bytes(-(-slots // 8), "little"), np.uint8)
                depths[np.unpackbits(bits, count=slots, bitorder="little").view(bool)] = depth
        return depths

    def _holders_of(self, key: bytes) -> int:
        return self._holders[hash(key) % _SHARDS].get(key, 0)


def _last_held(
    keys: list[bytes], holders_of: Callable[[bytes], int], holders: int, first: int, end: int
) -> Iterator[tuple[int, int]]:
    """Yields parts of `holders`, each with the place after the last of `keys[first:end]` that they hold."""
    for depth in range(end, first, -1):
        if having := holders & holders_of(keys[depth - 1]):
            yield having, depth
            if not (holders := holders ^ having):
                return
