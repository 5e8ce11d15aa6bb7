"""Checks that workers can read each other's KV. Each pair is tried both ways when the later one joins. No I/O."""

from collections.abc import Callable

from baton.protocol import messages as m
from baton.router.events import EventLog
from baton.router.state import WorkerState

RETRY_SECONDS = 30.0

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

    @property
    def failed(self) -> list[dict[str, str]]:
        return [
            {"reader": self._workers[reader].peer.name, "source": self._workers[source].peer.name, "problem": problem}
            for (reader, source), problem in self._problems.items()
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
                self._problems.pop(pair, None)
                self._retries.pop(pair, None)

    def on_result(self, reader_id: str, source_id: str, problem: str | None, now: float) -> None:
        if not (source := self._workers.get(source_id)):
            return
        pair, reader = (reader_id, source_id), self._workers[reader_id].peer.name
        self.untried.discard(pair)
        if problem:
            if pair not in self._problems:
                message = f"{reader} cannot read KV from {source.peer.name} at {source.peer.host}: {problem}"
                self._events.add("link", reader, message, now)
            self._problems[pair], self._retries[pair] = problem, now + RETRY_SECONDS
        elif self._problems.pop(pair, None):
            self._events.add("link", reader, f"{reader} can now read KV from {source.peer.name}", now)

    def tick(self, now: float) -> None:
        for pair in [pair for pair, due in self._retries.items() if now >= due]:
            del self._retries[pair]
            self._try(pair)

    def _try(self, pair: Pair) -> None:
        self._send(pair[0], m.TryLink(self._workers[pair[1]].peer))
