"""Which workers can read each other's KV. Each pair is tried both ways when the later one joins. No I/O, no clock."""

import logging
from collections.abc import Callable
from typing import TYPE_CHECKING

from baton.protocol import messages as m

if TYPE_CHECKING:
    from baton.router.registry import Session

_log = logging.getLogger(__name__)
RETRY_SECONDS = 30.0

Pair = tuple[str, str]  # the ids of a reader and a source


class LinkChecks:
    """A failed link stops nothing: a handoff over it ends in a recompute. It is tried again until it works."""

    def __init__(self, sessions: dict[str, "Session"], send: Callable[[str, m.Message], None]) -> None:
        self.untried: set[Pair] = set()
        self._sessions = sessions
        self._send = send
        self._problems: dict[Pair, str] = {}
        self._retries: dict[Pair, float] = {}

    @property
    def failed(self) -> list[dict[str, str]]:
        return [
            {"reader": self._sessions[reader].name, "source": self._sessions[source].name, "problem": problem}
            for (reader, source), problem in self._problems.items()
        ]

    def worker_joined(self, worker_id: str) -> None:
        for other in self._sessions.keys() - {worker_id}:
            for pair in (worker_id, other), (other, worker_id):
                self.untried.add(pair)
                self._try(pair)

    def worker_lost(self, worker_id: str) -> None:
        for other in self._sessions:
            for pair in (worker_id, other), (other, worker_id):
                self.untried.discard(pair)
                self._problems.pop(pair, None)
                self._retries.pop(pair, None)

    def on_result(self, reader_id: str, source_id: str, problem: str | None, now: float) -> None:
        if not (source := self._sessions.get(source_id)):
            return
        pair, reader = (reader_id, source_id), self._sessions[reader_id].name
        self.untried.discard(pair)
        if problem:
            if pair not in self._problems:
                host = source.worker.peer.host
                _log.warning("%s cannot read KV from %s at %s: %s", reader, source.name, host, problem)
            self._problems[pair], self._retries[pair] = problem, now + RETRY_SECONDS
        elif self._problems.pop(pair, None):
            _log.warning("%s can now read KV from %s", reader, source.name)

    def tick(self, now: float) -> None:
        for pair in [pair for pair, due in self._retries.items() if now >= due]:
            del self._retries[pair]
            self._try(pair)

    def _try(self, pair: Pair) -> None:
        self._send(pair[0], m.TryLink(self._sessions[pair[1]].worker.peer))
