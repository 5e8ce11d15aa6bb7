"""Tells a worker's routers what each of its requests is waiting for. No I/O, no clock."""

from collections import Counter
from collections.abc import Callable

from baton.engine.engine import Engine
from baton.protocol import messages as m
from baton.protocol.request import Awaited

_SECONDS_PER_REQUEST, _FREE_REQUESTS = 0.00025, 16  # between two looks, so that a long queue costs a step nothing
_QUIET_SECONDS = 0.02  # after which a first step is worth a message of its own


class WaitWatcher:
    def __init__(self, engine: Engine, add_note: Callable[[m.Note], None]) -> None:
        self._engine, self._add_note = engine, add_note
        self._told: dict[str, Awaited | None] = {}  # what the routers believe of each request
        self._arrivals: dict[str, float] = {}  # until the first note, or the first step
        self._next_look = float("-inf")

    def on_submission(self, command: m.Submission, now: float) -> None:
        if not command.request.is_batch:  # which is meant to wait
            self._told[command.request.id], self._arrivals[command.request.id] = Awaited.TURN, now

    def on_began(self, request_id: str) -> None:
        """A `Began` note ends a wait for a turn, and needs no other."""
        self._arrivals.pop(request_id, None)
        if self._told.get(request_id) is Awaited.TURN:
            self._told[request_id] = None

    def forget(self, request_id: str) -> None:
        self._told.pop(request_id, None)
        self._arrivals.pop(request_id, None)

    def counts(self) -> dict[str, int]:
        return dict(Counter(str(awaits or "") for awaits in self._told.values()))

    def look(self, now: float) -> None:
        """Notes each change. Call it after the steps have been planned."""
        if now < self._next_look:
            return
        self._next_look = now + _SECONDS_PER_REQUEST * (len(self._told) - _FREE_REQUESTS)
        for request_id, told in self._told.items():
            req_state = self._engine.req_states.get(request_id)
            if req_state is None or (awaits := self._engine.scheduler.awaited_by(req_state)) is told:
                continue
            if awaits or now - self._arrivals.get(request_id, float("-inf")) > _QUIET_SECONDS:
                arrived = self._arrivals.pop(request_id, now)
                # What a request first waits for has held it since it came, unless it has computed meanwhile.
                at = arrived if awaits and not req_state.has_begun else now
                self._told[request_id] = awaits
                self._add_note(m.Waiting(request_id, at, awaits))
