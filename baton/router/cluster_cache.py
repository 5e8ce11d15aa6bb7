"""What the whole cluster has cached of a prompt, and what that saves each worker. No I/O, no clock."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from baton.protocol import messages as m
from baton.router.cache_index import WorkerCache
from baton.router.state import RoutedRequest, WorkerState
from baton.router.worker_table import Columns, WorkerTable

# Of computing a token. However fast a load is, it evicts other prefixes, so a worker that has the KV is preferred.
_LEAST_LOAD_COST = 0.125
_SOURCES_TRIED = 4  # the longest hits may be of prompts that are only queued


class Folders:
    """Keeps one view of each disk tier, from the events of one of the workers that share it."""

    def __init__(self, send: Callable[[WorkerState, m.Message], None]) -> None:
        self._send = send
        self._watchers: dict[str, WorkerState] = {}  # by folder id

    def worker_joined(self, worker: WorkerState) -> None:
        limits = worker.limits
        if watcher := self._watchers.get(limits.folder_id):
            worker.folder = watcher.folder
        elif limits.folder_id:
            worker.folder = WorkerCache(limits.tokens_per_block, True, limits.has_gaps)
            self._watch(worker)

    def worker_lost(self, worker: WorkerState, others: Collection[WorkerState]) -> None:
        if (folder := worker.folder) and self._watchers[worker.limits.folder_id] is worker:
            del self._watchers[worker.limits.folder_id]
            folder.on_events(dict.fromkeys(folder.cached, False))
            if successor := next((other for other in others if other.folder is folder), None):
                self._watch(successor)

    def _watch(self, worker: WorkerState) -> None:
        self._watchers[worker.limits.folder_id] = worker
        self._send(worker, m.WatchFolder())


@dataclass
class Hits:
    """One request's cache hits, as arrays over the workers of the table's last `columns_of` call."""

    _table: WorkerTable
    _columns: Columns
    _routed: RoutedRequest

    def __post_init__(self) -> None:
        self._size = self._table.workers[0].limits.tokens_per_block
        self._keys = self._routed.reusable_keys(self._table.workers[0])
        self._in_memory, on_disk = self._table.hit_blocks(self._keys)
        self._at_hand = np.maximum(self._in_memory, on_disk)

    @cached_property
    def uncached(self) -> np.ndarray:
        """The tokens that each worker's own memory lacks."""
        return self._routed.tokens_to_cover - self._in_memory * self._size

    @cached_property
    def work(self) -> np.ndarray:
        """The same, with those that it can load from disk or from a peer counted as the fewer that take as long."""
        columns, pulled = self._columns, np.maximum(0, self._longest[1] - self._at_hand) * self._columns.shares_prefixes
        saved = (self._at_hand - self._in_memory) * (1 - np.clip(columns.disk_cost, _LEAST_LOAD_COST, 1))
        saved += pulled * (1 - np.clip(columns.peer_cost, _LEAST_LOAD_COST, 1))
        return self.uncached - (saved * self._size).astype(np.int64)

    def source_for(self, position: int) -> m.PrefixSource | None:
        """Returns the peer that has the most, if that is more than this worker has and in the same numerics."""
        (source, blocks), limits = self._longest, self._table.workers[position].limits
        if source and limits.shares_prefixes and source.limits.arithmetic_id == limits.arithmetic_id:
            return m.PrefixSource(source.peer, blocks) if blocks > self._at_hand[position] else None
        return None

    @cached_property
    def _longest(self) -> tuple[WorkerState | None, int]:
        """The worker that can give the longest prefix now, and its blocks. Of equals, it has the most in memory."""
        offered, source, most = self._at_hand * self._columns.shares_prefixes, None, int(self._at_hand.min())
        order = offered + self._in_memory / (1 + len(self._keys))
        for _ in range(min(_SOURCES_TRIED, len(order))):
            if offered[position := order.argmax()] <= most:
                break
            worker, order[position] = self._table.workers[position], -1
            caches = filter(None, (worker.cache, worker.folder))
            if (blocks := max(cache.hit_blocks(self._keys, counts_expected=False) for cache in caches)) > most:
                source, most = worker, blocks
        return source, most
