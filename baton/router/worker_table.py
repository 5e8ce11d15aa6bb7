"""The figures that placement compares, as one array for each, so that a decision need not visit a thousand workers."""

import zlib
from collections.abc import Collection
from functools import partial
from typing import NamedTuple

import numpy as np

from baton.protocol.request import DISK, PEER
from baton.router.cache_index import CacheIndex
from baton.router.settings import Role
from baton.router.state import WorkerState

_STREAMS_TO_EXPECT = 2
FEW_WORKERS = 8  # up to this many, asking each costs less than keeping a table and an index


class Columns(NamedTuple):
    is_context: np.ndarray
    is_generation: np.ndarray
    max_seq_len: np.ndarray
    batch_slots: np.ndarray
    streams: np.ndarray
    backlog_tokens: np.ndarray
    requests: np.ndarray
    prompt_tokens: np.ndarray
    last_chosen: np.ndarray
    max_num_tokens: np.ndarray
    pool_tokens: np.ndarray
    stream_tokens: np.ndarray
    counted_at: np.ndarray
    cores_id: np.ndarray  # 0 for a worker with cores or a GPU of its own
    name_hash: np.ndarray
    shares_prefixes: np.ndarray
    disk_cost: np.ndarray  # of loading a token, over computing it
    peer_cost: np.ndarray
    # From its step costs.
    row_seconds: np.ndarray
    pair_seconds: np.ndarray
    key_seconds: np.ndarray
    stream_seconds: np.ndarray  # that one more stream adds to a step
    step_seconds: np.ndarray  # of all its streams
    decoding_seconds: np.ndarray  # that the streams which have begun add to a step of prompts
    backlog_seconds: np.ndarray


def _timings(worker: WorkerState) -> tuple[float, ...]:
    if not (costs := worker.costs):
        return (0.0,) * 7
    streams, most_rows = len(worker.streams), worker.limits.max_num_tokens
    row = costs.seconds(most_rows, 0, 0, 0) / most_rows
    chunk = max(1, min(most_rows, int(costs.lone_seconds / row)))  # about what fits beside streams
    running = min(streams, worker.limits.max_batch_size)
    keys_each = worker.stream_tokens / max(1, streams)
    step = costs.seconds(0, running, 0, running * keys_each) if running else costs.lone_seconds
    added = costs.seconds(0, running + 1, 0, running * keys_each) - step
    # Streams that other workers are still prefilling will be here before long.
    begun = max(worker.decoding, min(streams - len(worker.prompts), _STREAMS_TO_EXPECT))
    decoding = costs.seconds(chunk, begun, 0, begun * keys_each) - chunk * row if begun else 0.0
    backlog = worker.backlog.tokens * row + worker.backlog.pairs * costs.pair_seconds
    return row, costs.pair_seconds, costs.key_seconds, added, step, decoding, backlog


def _row(worker: WorkerState) -> tuple[float, ...]:
    roles = Role.CONTEXT in worker.roles, Role.GENERATION in worker.roles
    limits = worker.limits.max_seq_len, worker.limits.max_batch_size
    load = len(worker.streams), worker.backlog.tokens, worker.requests, worker.prompt_tokens
    pool = max(1, worker.limits.pool_tokens)
    cores_id = zlib.crc32(worker.limits.cores_id.encode())
    room = worker.limits.max_num_tokens, pool, worker.stream_tokens, worker.backlog.counted_at, cores_id
    name_hash, load_costs = zlib.crc32(worker.peer.id.encode()), worker.load_costs
    loading = worker.limits.shares_prefixes, load_costs.get(DISK, 0.0), load_costs.get(PEER, 0.0)
    return *roles, *limits, *load, worker.last_chosen, *room, name_hash, *loading, *_timings(worker)


class WorkerTable:
    """Caches the columns while it is asked about the same workers, and rereads only those that have changed."""

    def __init__(self) -> None:
        self.workers: list[WorkerState] = []
        self._cells = np.zeros((len(Columns._fields), 0))
        self._stale: set[int] = set()  # positions in `workers`
        self._index = CacheIndex()
        self._slots: np.ndarray | None = None  # in that index

    def columns_of(self, workers: Collection[WorkerState]) -> Columns:
        """Returns the current figures of `workers`, which must not be empty."""
        if (offered := list(workers)) != self.workers or len(offered) <= FEW_WORKERS:
            self.workers, self._stale, self._slots = offered, set(), None
            self._cells = np.array([_row(worker) for worker in offered], np.float64).T.copy()
            for position, worker in enumerate(offered if len(offered) > FEW_WORKERS else ()):
                worker.backlog.on_change = partial(self._stale.add, position)
        while self._stale:
            position = self._stale.pop()
            self._cells[:, position] = _row(self.workers[position])
        return Columns(*self._cells)

    def hit_blocks(self, keys: list[bytes]) -> np.ndarray:
        """Returns the hits of the last `columns_of` call's workers, as two rows: in their memory, and on their disk."""
        if self._slots is None:
            caches = [worker.cache for worker in self.workers], [each.folder or each.cache for each in self.workers]
            if len(self.workers) <= FEW_WORKERS:
                hits = {cache: cache.hit_blocks(keys) for cache in {*caches[0], *caches[1]}}
                return np.array([[hits[cache] for cache in row] for row in caches])
            for cache in [*caches[0], *caches[1]]:
                if cache.index is not self._index:
                    self._index.register(cache)
            self._slots = np.array([[cache.slot for cache in row] for row in caches])
        return self._index.depths(keys, self.workers[0].cache)[self._slots]
