"""What a request has waited for, and when. No I/O, no clock."""

from collections.abc import Iterable

from msgspec import Struct

from baton.protocol.request import Awaited

MAX_WAITS = 64  # a request keeps its longest ones
_LEAST_SECONDS = 0.001  # a shorter wait is only a message on its way


class Wait(Struct, frozen=True, gc=False):
    awaits: Awaited
    worker: str | None  # None at the router
    start: float
    end: float = 0.0


class Waits:
    """A request waits for one thing at a time."""

    def __init__(self, earlier: Iterable[Wait] = ()) -> None:
        self.current: Wait | None = None
        self._ended = list(earlier)
        self._last_change = float("-inf")
        self._before_silence: Wait | None = None

    def begin(self, awaits: Awaited, worker: str | None, at: float) -> None:
        if not (self.current and (self.current.awaits, self.current.worker) == (awaits, worker)):
            self.end(at)
            self.current = Wait(awaits, worker, self._last_change)

    def end(self, at: float) -> None:
        self._last_change = max(self._last_change, at)  # a worker's times may be off by a message's latency
        if self.current:
            self._ended, self.current = self.until(self._last_change), None
            if len(self._ended) > MAX_WAITS:
                self._ended.remove(min(self._ended, key=lambda wait: wait.end - wait.start))

    def begin_silence(self, worker: str, at: float) -> None:
        if not (self.current and self.current.awaits is Awaited.SILENT_WORKER):
            self._before_silence = self.current
            self.begin(Awaited.SILENT_WORKER, worker, at)

    def end_silence(self, worker: str, at: float) -> None:
        """Goes back to the wait that the silence interrupted, since the worker tells only of changes."""
        if self.current and (self.current.awaits, self.current.worker) == (Awaited.SILENT_WORKER, worker):
            self.end(at)
            if self._before_silence:
                self.begin(self._before_silence.awaits, self._before_silence.worker, at)

    def until(self, now: float) -> list[Wait]:
        """Returns the waits in order, with the current one cut off at `now`."""
        if self.current and now - self.current.start >= _LEAST_SECONDS:
            return [*self._ended, Wait(self.current.awaits, self.current.worker, self.current.start, now)]
        return list(self._ended)
