"""Checks that workers can read each other's KV, and how fast. No I/O.

Each pair is tried both ways when the later one joins.
"""

import heapq
from collections.abc import Callable
from typing import Any

from baton.protocol import messages as m
from baton.router.events import EventLog
from baton.router.state import WorkerState

RETRY_SECONDS = 30.0
SLOW_TRIALS = 3  # in a row make a link slow. One may just have met a busy machine, or the other links' trials
SLOW_RETRY_SECONDS = 2.0  # between any two such trials, so that each has the machines to itself

Pair = tuple[str, str]  # the ids of a reader and a source


class LinkTrialTracker:
    """Tracks the failed links, and retries each until it works. A handoff over one falls back to a recompute."""

    def __init__(
        self, workers: dict[str, WorkerState], send: Callable[[str, m.Message], None], events: EventLog
    ) -> None:
        self._events = events
        self.untried: set[Pair] = set()
        self._workers = workers
        self._send = send
        self._problems: dict[Pair, str] = {}
        self._retries: dict[Pair, float] = {}
        self._rates: dict[Pair, float] = {}  # the best of each, in bytes a second
        self._slow_trials: dict[Pair, int] = {}
        self._slow: dict[Pair, str] = {}  # with the likely cause
        self._last_slow_retry = 0.0

    @property
    def failed(self) -> list[dict[str, str]]:
        return [
            {"reader": self._workers[reader].peer.name, "source": self._workers[source].peer.name, "problem": problem}
            for (reader, source), problem in self._problems.items()
        ]

    def slowest(self, count: int) -> list[dict[str, Any]]:
        return [
            {
                "reader": self._workers[reader].peer.name,
                "source": self._workers[source].peer.name,
                "bytes_per_second": round(self._rates[reader, source]),
                "why_slow": self._slow.get((reader, source)),
            }
            for reader, source in heapq.nsmallest(count, self._rates, key=self._rates.__getitem__)
        ]

    def worker_joined(self, worker_id: str) -> None:
        for other in self._workers.keys() - {worker_id}:
            for pair in (worker_id, other), (other, worker_id):
                self.untried.add(pair)
                self._try(pair)

    def worker_lost(self, worker_id: str) -> None:
        for other in self._workers:
            for pair in (worker_id, other), (other, worker_id):
                self.untried.discard(pair)
                for known in self._problems, self._retries, self._rates, self._slow_trials, self._slow:
                    known.pop(pair, None)

    def on_result(self, reader_id: str, source_id: str, result: m.LinkResult, now: float) -> None:
        if not (source := self._workers.get(source_id)):
            return
        pair, reader = (reader_id, source_id), self._workers[reader_id].peer.name
        self.untried.discard(pair)
        if problem := result.problem:
            if pair not in self._problems:
                message = f"{reader} cannot read KV from {source.peer.name} at {source.peer.host}: {problem}"
                self._events.add("link", reader, message, now)
            self._problems[pair], self._retries[pair] = problem, now + RETRY_SECONDS
            self._rates.pop(pair, None)
            return
        if self._problems.pop(pair, None):
            self._events.add("link", reader, f"{reader} can now read KV from {source.peer.name}", now)
        self._rates[pair] = max(self._rates.get(pair, 0.0), result.bytes_per_second)
        if result.why_slow:
            self._on_slow_trial(pair, result.why_slow, now)

    def _on_slow_trial(self, pair: Pair, cause: str, now: float) -> None:
        self._slow_trials[pair] = self._slow_trials.get(pair, 0) + 1
        if self._slow_trials[pair] < SLOW_TRIALS:
            self._retries[pair] = self._last_slow_retry = max(now, self._last_slow_retry) + SLOW_RETRY_SECONDS
            return
        if all(reader != pair[0] for reader, _ in self._slow):  # one event for each reader, however large the cluster
            reader, source = (self._workers[each].peer.name for each in pair)
            message = f"{reader} reads KV from {source} at only {self._rates[pair] / 1e6:,.1f} MB/s; {cause}"
            self._events.add("slow_link", reader, message, now)
        self._slow[pair] = cause

    def tick(self, now: float) -> None:
        for pair in [pair for pair, due in self._retries.items() if now >= due]:
            del self._retries[pair]
            self._try(pair)

    def _try(self, pair: Pair) -> None:
        self._send(pair[0], m.TryLink(self._workers[pair[1]].peer))
