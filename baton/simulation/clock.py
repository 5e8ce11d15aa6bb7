import heapq
import itertools
from collections.abc import Callable
from typing import Any


class Clock:
    """Simulated time, which jumps from event to event. Events that are due together run in the order of scheduling."""

    def __init__(self) -> None:
        self.now = 0.0
        self._events: list[tuple[float, int, Callable[..., None], tuple[Any, ...]]] = []
        self._order = itertools.count()

    def at(self, moment: float, action: Callable[..., None], *args: Any) -> None:
        heapq.heappush(self._events, (moment, next(self._order), action, args))

    def after(self, seconds: float, action: Callable[..., None], *args: Any) -> None:
        heapq.heappush(self._events, (self.now + seconds, next(self._order), action, args))

    def advance(self) -> None:
        """Runs the next event."""
        self.now, _, action, args = heapq.heappop(self._events)
        action(*args)
