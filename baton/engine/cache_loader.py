"""Loads a request's cached prefix from tiers and peers, where that is faster than computing it. No I/O, no clock."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from baton.engine.kv_ranks import KVRanks
from baton.engine.request_state import RequestState
from baton.engine.step_times import StepTimes
from baton.kv_cache.block_pool import Holder, Reservation
from baton.kv_cache.layout import KVLayout
from baton.kv_cache.source import Fetch, KVLoad, KVSource
from baton.protocol.request import CacheLoad

_OVERHEAD_BYTES = 2 << 20  # a load's messages and wake-ups take about as long as so many of its bytes
_HALF_LIFE_SECONDS = 30.0  # of a measurement
_PATIENCE, _LEAST_PATIENCE_SECONDS = 2.0, 0.5  # how many times the recompute's time a load may take
_UNTIMED_PATIENCE_SECONDS = 30.0
_MOST_FAILURES = 2  # of one request's loads


@dataclass
class LoadRate:
    """A source's recent speed. Large loads count for the most."""

    size: float = 0.0
    seconds: float = 0.0
    measured_at: float = 0.0
    free_at: float = -math.inf  # when its last load ended. One that waited for that began only then

    def seconds_a_byte(self, now: float) -> float:
        """Returns 0 until the source is measured, and ever less while it is not, so that it gets tried."""
        return self._kept(now) * self.seconds / self.size if self.size else 0.0

    def note(self, size: float, seconds: float, now: float) -> None:
        kept = 0.75 * self._kept(now)
        self.size, self.seconds, self.measured_at = kept * self.size + size, kept * self.seconds + seconds, now

    def _kept(self, now: float) -> float:
        return math.exp2(min(0.0, self.measured_at - now) / _HALF_LIFE_SECONDS)


@dataclass(eq=False)
class _Loading:
    req_state: RequestState
    reservation: Reservation
    source: KVSource
    on_end: Callable[[bool], None]
    began: float
    patience_seconds: float
    load: KVLoad | None = None
    is_given_up: bool = False

    @property
    def is_wanted(self) -> bool:
        return not self.is_given_up and Holder.REQUEST in self.reservation.holders


class CacheLoader:
    """Asks the pool's tiers and then the peers, each for what those before it lacked."""

    def __init__(self, kv: KVRanks, layout: KVLayout, times: StepTimes | None) -> None:
        """Without `times`, whatever a source holds is loaded."""
        self.peers: KVSource | None = None
        self.loaded_bytes: Counter[str] = Counter()  # these two are by source
        self.rates: defaultdict[str, LoadRate] = defaultdict(LoadRate)
        self._kv, self._layout, self.times = kv, layout, times
        self._open: dict[_Loading, Fetch] = {}
        self._finished: list[tuple[_Loading, bool]] = []
        self._now = 0.0

    @property
    def is_loading(self) -> bool:
        return bool(self._open)

    @property
    def sources(self) -> list[KVSource]:
        return [*self._kv.tiers, *filter(None, [self.peers])]

    def relative_costs(self) -> dict[str, float]:
        """Returns, by source, the time of loading a token over that of computing it."""
        layout, row_seconds = self._layout, self.times.costs().row_seconds if self.times else math.inf
        if row_seconds <= 0:  # a small model's measured curve can end flat, and then a load saves nothing
            return {source.name: 1.0 for source in self.sources}
        token_bytes = layout.full_groups * layout.block_bytes / layout.tokens_per_block
        return {s.name: token_bytes * self.rates[s.name].seconds_a_byte(self._now) / row_seconds for s in self.sources}

    def begin(self, req_state: RequestState, on_end: Callable[[bool], None]) -> bool:
        """Returns whether a load has begun. If so, `on_end` will say whether the request's blocks can be trusted.

        It is not called for a request that has given its room back by then.
        """
        kv, size, request = self._kv.of(req_state), self._layout.tokens_per_block, req_state.request
        first, keys = req_state.lead.computed // size, kv.reusable_keys(req_state)
        for source in [*kv.tiers, *filter(None, [self.peers])] if req_state.failed_loads < _MOST_FAILURES else ():
            end = source.lookup(request.id, keys, first)
            if self._is_useful(req_state, first, end) and (patience := self._patience(source, first, end)):
                loading = _Loading(req_state, req_state.reservation, source, on_end, self._now, patience)
                calls = partial(self._allocate, loading), partial(self._finish, loading)
                fetch = self._open[loading] = Fetch(request, req_state.lead.tokens, keys, first, end, *calls)
                source.load(fetch)
                return True
        return False

    def forget_cached(self) -> None:
        """Keeps what is being loaded out of the prefix cache."""
        for loading in self._open:
            loading.req_state.is_cacheable = False

    def tick(self, now: float) -> None:
        """Ends the loads that have finished, and gives up those that take too long."""
        self._now = now
        while self._finished:
            self._end(*self._finished.pop(0))
        for loading, fetch in [pair for pair in self._open.items() if not pair[0].is_given_up]:
            is_late = self._seconds_taken(loading) > loading.patience_seconds
            if is_late or not loading.is_wanted:
                was_wanted, loading.is_given_up = loading.is_wanted, True
                loading.source.abandon(fetch)
                if was_wanted:
                    loading.source.faults.add("timeout", f"a load took over {loading.patience_seconds:.1f} s")
                    self._measure(loading, self._bytes_of(fetch.first, fetch.end))
                    loading.req_state.failed_loads = _MOST_FAILURES
                    loading.on_end(loading.load is None)

    def _is_useful(self, req_state: RequestState, first: int, end: int) -> bool:
        """An encoder cannot go on from a part of its input."""
        return end > first and end * self._layout.tokens_per_block >= req_state.request.source_tokens

    def _bytes_of(self, first: int, end: int) -> int:
        layout = self._layout
        return len(layout.entries_to_load(first, end, end * layout.tokens_per_block)) * layout.block_bytes

    def _patience(self, source: KVSource, first: int, end: int) -> float:
        """Returns how long to wait for a load, or 0 if computing its tokens would be as fast."""
        if not self.times:
            return _UNTIMED_PATIENCE_SECONDS
        size = self._layout.tokens_per_block
        computing = self.times.costs().prompt_seconds(first * size, end * size)
        loading = (self._bytes_of(first, end) + _OVERHEAD_BYTES) * self.rates[source.name].seconds_a_byte(self._now)
        return max(_LEAST_PATIENCE_SECONDS, _PATIENCE * computing) if loading < computing else 0.0

    def _allocate(self, loading: _Loading, end: int) -> KVLoad | None:
        req_state = loading.req_state
        if loading.is_wanted and self._is_useful(
            req_state, req_state.lead.computed // self._layout.tokens_per_block, end
        ):
            loading.load = self._kv.of(req_state).begin_load(req_state, end)
        return loading.load

    def _finish(self, loading: _Loading, is_good: bool) -> None:
        self._finished.append((loading, is_good))  # for the next tick, which has the time

    def _seconds_taken(self, loading: _Loading) -> float:
        return self._now - max(loading.began, self.rates[loading.source.name].free_at)

    def _measure(self, loading: _Loading, size: int) -> None:
        self.rates[loading.source.name].note(size + _OVERHEAD_BYTES, self._seconds_taken(loading), self._now)

    def _end(self, loading: _Loading, is_good: bool) -> None:
        del self._open[loading]
        req_state, load, name = loading.req_state, loading.load, loading.source.name
        if load:
            load.end()
        if not loading.is_wanted:
            return
        if load and is_good:
            self._measure(loading, size := len(load.blocks) * self._layout.block_bytes)
            self.rates[name].free_at = self._now
            self.loaded_bytes[name] += size
            self._kv.of(req_state).accept_load(req_state, load.logical_blocks.stop)
            tokens = len(load.logical_blocks) * self._layout.tokens_per_block
            req_state.cache_loads.append(CacheLoad(name, tokens, loading.began, self._now))
        elif load:
            req_state.failed_loads += 1
            loading.on_end(False)
            return
        if not self.begin(req_state, loading.on_end):
            loading.on_end(True)
