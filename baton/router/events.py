"""What has happened to a router's workers and requests, for the log and the dashboard. No clock."""

import itertools
import logging
from collections import deque
from dataclasses import dataclass, field

from baton.router.state import Reason

_log = logging.getLogger(__name__)
MAX_EVENTS = 200
MAX_ROUTINE_EVENTS = 10  # moves that share out the load are frequent, so they are kept apart and push out no loss
MAX_NAMED_REQUESTS = 100  # of one event
_MERGED_SECONDS = 5.0
LOST = "lost"
# By a move's cause, which is `LOST` or the reason for the request's next placement.
_CAUSES = {
    LOST: "that worker was lost",
    Reason.DRAIN: "that worker was draining",
    Reason.ROLE_CHANGE: "the roles changed",
}
_ROUTINE_CAUSES: dict[str, str] = {
    Reason.PROMPTS_LATE: "prompts were queued there",
    Reason.STREAMS_SLOW: "that worker was full or slow",
    Reason.RETURNED: "the work went back to its own role",
    Reason.DECLINED: "that worker declined its prefill",
}


def why_moved(cause: str) -> str:
    return _CAUSES.get(cause) or _ROUTINE_CAUSES.get(cause, cause)


@dataclass
class Event:
    number: int
    at: float
    kind: str
    worker: str | None
    message: str
    requests: int = 0  # that moved
    request_ids: dict[str, None] = field(default_factory=dict)


class EventLog:
    def __init__(self) -> None:
        self._events: deque[Event] = deque(maxlen=MAX_EVENTS)
        self._routine: deque[Event] = deque(maxlen=MAX_ROUTINE_EVENTS)
        self._numbers = itertools.count(1)
        self._last_moves: dict[tuple[str, str], Event] = {}

    def newest_first(self) -> list[Event]:
        """The routine moves come after all the other events, so that they hide none."""
        return [*reversed(self._events), *reversed(self._routine)]

    def add(self, kind: str, worker: str | None, message: str, now: float, level: int = logging.WARNING) -> None:
        self._events.append(Event(next(self._numbers), now, kind, worker, message))
        _log.log(level, "%s", message, extra={"fields": {"event": kind, "worker": worker}})

    def add_move(self, request_id: str, worker: str, cause: str, now: float) -> None:
        """Notes that a request left `worker`. Those that leave it for one cause within seconds share an event."""
        event = self._last_moves.get((worker, cause))
        if event is None or now - event.at > _MERGED_SECONDS:
            self._last_moves = {key: each for key, each in self._last_moves.items() if now - each.at <= _MERGED_SECONDS}
            kind = "moved" if cause in _CAUSES else "rebalanced"
            event = self._last_moves[worker, cause] = Event(next(self._numbers), now, kind, worker, "")
            (self._events if cause in _CAUSES else self._routine).append(event)
        event.requests += 1
        count = "1 request" if event.requests == 1 else f"{event.requests} requests"
        event.message = f"{count} moved off {worker}, since {why_moved(cause)}"
        if len(event.request_ids) < MAX_NAMED_REQUESTS:
            event.request_ids[request_id] = None
        level = logging.WARNING if cause == LOST else logging.INFO if cause in _CAUSES else logging.DEBUG
        fields = {"event": event.kind, "worker": worker, "request_id": request_id, "cause": cause}
        _log.log(
            level, "request %s moves off %s, since %s", request_id, worker, why_moved(cause), extra={"fields": fields}
        )
