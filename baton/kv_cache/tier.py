"""A cache tier behind one pool: what to save and when, and which prefixes it can give back. No I/O, no clock.

A save holds no block, so it never delays a step. The pool may reuse a block while it is being copied; the copy is then
thrown away before anyone can read it.
"""

import itertools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from baton.kv_cache.block_pool import BlockPool
from baton.kv_cache.layout import NO_BLOCK, KVLayout
from baton.kv_cache.prefix_index import PrefixIndex
from baton.kv_cache.snapshots import StateSnapshots
from baton.kv_cache.source import Fetch
from baton.kv_cache.store import Copier, Copy, CopyFaults, Names, Place, Store, block_name

_BATCH_BYTES, _MOST_BATCH_BLOCKS = 32 << 20, 256
_POOLS_QUEUED = 8  # at this many keys for each block of the pool, saves are due at once; at twice it, some are skipped
_OVERLAP_SHARE = 0.25  # of a store that is not write-through, for blocks that the pool has too


class _Run(NamedTuple):
    """The keys of consecutive logical blocks that await saving."""

    keys: Sequence[bytes]
    is_whole: bool  # all of a sequence that has ended
    due: int  # as `BlockPool.takes`


class _Unsaved(NamedTuple):
    block: int
    uncachings: int  # of that block so far
    is_routing_key: bool


class Tier:
    """A `KVSource` that saves what the pool caches, with one operation on its store at a time."""

    def __init__(
        self,
        store: Store,
        copier: Copier,
        layout: KVLayout,
        pool: BlockPool,
        index: PrefixIndex,
        snapshots: StateSnapshots | None,
    ) -> None:
        self.store, self.name, self.faults = store, store.name, store.faults
        self.saved_blocks = self.skipped_blocks = 0
        self._copier, self._layout, self._pool, self._index, self._snapshots = copier, layout, pool, index, snapshots
        self._batch_blocks = max(1, min(_MOST_BATCH_BLOCKS, _BATCH_BYTES // store.block_bytes))
        self._runs: deque[_Run] = deque()
        self._least_keys = min(self._batch_blocks, pool.total // 8) // layout.groups
        self._queued_keys = self._whole_runs = 0
        self._operations: deque[Callable[[], None]] = deque()  # of the runs that were last taken from the queue
        self._is_busy = False
        self._loads: dict[Fetch, Copy] = {}

    def lookup(self, request_id: str, keys: Sequence[bytes], first: int) -> int:
        layout, held, size = self._layout, self.store.held, self._layout.tokens_per_block

        def holds(indexes: range, groups: range) -> bool:
            return all(block_name(keys[index], group) in held for index in reversed(indexes) for group in groups)

        full, state = range(layout.full_groups), range(layout.groups, layout.groups + layout.state_blocks())
        most = next((at for at in range(first, len(keys)) if not holds(range(at, at + 1), full)), len(keys))
        for end in range(most, first, -1):
            if holds(range(end - 1, end), state) and all(
                holds(range(max(first, spec.first_block_read(end * size, size)), end), groups)
                for spec, groups in layout.expiring.items()
            ):
                return end
        return first

    def load(self, fetch: Fetch) -> None:
        load = fetch.allocate(fetch.end)
        assert load
        names = [block_name(fetch.keys[index], group) for index, group in load.entries]
        self._loads[fetch] = Copy(self.name, True, load.blocks, names, [self.store.place_of(name) for name in names])
        self._copier.start_copy(self._loads[fetch], partial(self._on_loaded, fetch))

    def abandon(self, fetch: Fetch) -> None:
        if copy := self._loads.pop(fetch, None):
            self._copier.abandon_copy(copy)

    def _on_loaded(self, fetch: Fetch, faults: CopyFaults) -> None:
        copy = self._loads.pop(fetch, None)
        if copy and faults:
            for fault in faults.values():
                self.faults.add(*fault)
            self.store.drop([copy.names[position] for position in faults])
        fetch.finish(copy is not None and not faults)

    def keep(self, keys: Sequence[bytes], first: int, is_whole: bool) -> None:
        """Queues cached logical blocks from `first` on. A whole sequence's also count as used, its start last."""
        most = (self.store.capacity - self._layout.state_blocks()) // self._layout.groups
        if not (keys := keys[: max(0, most - first)]):  # more would only evict the sequence's own start
            return
        due = 0
        if not (self.store.is_write_through or self._snapshots):  # a snapshot may go long before the pool is full
            if not is_whole:
                return
            due = self._pool.takes + self._pool.available - int(_OVERLAP_SHARE * self.store.capacity) - len(keys)
        self._runs.append(_Run(keys, is_whole, due))
        self._queued_keys += len(keys)
        self._whole_runs += is_whole
        while self._queued_keys > 2 * _POOLS_QUEUED * self._pool.total:
            self.skipped_blocks += len(self._next_run().keys)

    @property
    def is_saving(self) -> bool:
        return self._is_busy or bool(self._operations) or self._is_due

    def save(self) -> None:
        """Goes on with the saves that are due. Call it at each turn of the engine's loop."""
        while not self._is_busy and self.is_saving:
            if self._operations:
                self._is_busy = True
                self._operations.popleft()()
            else:
                self._plan()

    def clear(self, then: Callable[[str | None], None]) -> None:
        """Empties the tier. Empty the pool's cache first, which voids a save that is under way."""
        self._runs.clear()
        self._operations.clear()
        self._queued_keys = self._whole_runs = 0
        self.store.clear(then)

    @property
    def _is_due(self) -> bool:
        """Each operation has a fixed cost, so blocks wait for a batch to fill, or for their sequence to end."""
        if self._queued_keys > _POOLS_QUEUED * self._pool.total:
            return True
        is_enough = self._whole_runs > 0 or self._queued_keys > self._least_keys
        return is_enough and self._runs[0].due <= self._pool.takes

    def _next_run(self) -> _Run:
        run = self._runs.popleft()
        self._queued_keys -= len(run.keys)
        self._whole_runs -= run.is_whole
        return run

    def _plan(self) -> None:
        """Turns due runs into operations. A prefix is saved from its start, and evicted from its end."""
        unsaved: dict[bytes, _Unsaved] = {}
        used: Names = {}
        while self._runs and len(unsaved) < self._batch_blocks and not used:
            blocks = dict(self._cached_blocks(run := self._next_run()))
            unsaved |= {name: each for name, each in blocks.items() if name not in self.store.held}
            used = {name: blocks[name].is_routing_key for name in reversed(blocks)} if run.is_whole else {}
        touch = [partial(self.store.touch, used, self._on_done)] if used else []
        pending = iter(unsaved.items())
        if unsaved and used.keys() - unsaved.keys():
            self._operations += touch  # or the rest of a prefix could evict its start
        while batch := dict(itertools.islice(pending, self._batch_blocks)):
            self._operations.append(partial(self._claim, batch))
        self._operations += touch

    def _cached_blocks(self, run: _Run) -> Iterator[tuple[bytes, _Unsaved]]:
        groups, snapshots, uncachings = self._layout.groups, self._snapshots, self._pool.uncachings
        for key in run.keys:
            if cached := self._index.by_key.get(key):
                blocks, routed_by = cached.blocks, 0 if cached.is_routing_key else None
                # An answer's snapshots replace each other until it ends, and speculative ones are seldom used.
                if snapshots and run.is_whole and snapshots.is_likely(key):
                    blocks, routed_by = blocks + snapshots.by_key[key], groups
                for group, block in enumerate(blocks):
                    if block != NO_BLOCK:
                        yield block_name(key, group), _Unsaved(block, uncachings[block], group == routed_by)

    def _intact(self, batch: dict[bytes, _Unsaved]) -> Names:
        """Returns the blocks that have stayed in the pool's cache, so that nothing has written to them."""
        counts = self._pool.uncachings
        return {name: each.is_routing_key for name, each in batch.items() if counts[each.block] == each.uncachings}

    def _claim(self, batch: dict[bytes, _Unsaved]) -> None:
        names = self._intact(batch)
        self.skipped_blocks += len(batch) - len(names)
        self.store.claim(names, partial(self._write, batch))

    def _write(self, batch: dict[bytes, _Unsaved], places: dict[bytes, Place]) -> None:
        if places:
            copy = Copy(self.name, False, [batch[name].block for name in places], [*places], [*places.values()])
            self._copier.start_copy(copy, partial(self._commit, {name: batch[name] for name in places}, places))
        else:
            self._on_done()

    def _commit(self, batch: dict[bytes, _Unsaved], places: dict[bytes, Place], faults: CopyFaults) -> None:
        for fault in faults.values():
            self.faults.add(*fault)
        written = self._intact({name: batch[name] for position, name in enumerate(batch) if position not in faults})
        self.store.commit(places, written, partial(self._on_committed, places))

    def _on_committed(self, places: dict[bytes, Place]) -> None:
        saved = sum(name in self.store.held for name in places)
        self.saved_blocks += saved
        self.skipped_blocks += len(places) - saved
        self._on_done()

    def _on_done(self) -> None:
        self._is_busy = False
