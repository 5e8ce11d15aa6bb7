"""Bounds the prompts that a router holds open. Clients that have stopped reading make way for others."""

import asyncio
import time
from collections.abc import Callable

from starlette.types import Message, Send

from baton.errors import Overloaded

_STALLED_SECONDS = 1.0


class RequestSlots:
    def __init__(self, limit: Callable[[], int]) -> None:
        self.taken = 0
        self.blocked: dict[RequestSlot, float] = {}  # in a write to their clients, since when; the oldest first
        self._limit = limit

    def make_room(self, count: int) -> None:
        excess, now = self.taken + count - (limit := self._limit()), time.monotonic()
        for place, since in list(self.blocked.items()) if excess > 0 else ():
            if excess > 0 and now - since > _STALLED_SECONDS:
                excess -= place.count
                place.evict()
        if excess > 0:
            raise Overloaded(f"the router is at its limit of {limit} open prompts")


class RequestSlot:
    """One HTTP request's, for the length of a `with` block in the task that answers it."""

    def __init__(self, places: RequestSlots) -> None:
        self.count = 0
        self._places = places
        self._task = asyncio.current_task()
        self._timer: asyncio.TimerHandle | None = None

    def __enter__(self) -> "RequestSlot":
        self.grow_to(1)
        return self

    def __exit__(self, *_: object) -> None:
        if self._timer:
            self._timer.cancel()
        self._places.taken -= self.count
        self._places.blocked.pop(self, None)
        self.count = 0

    def grow_to(self, count: int) -> None:
        self._places.make_room(count - self.count)
        self._places.taken += count - self.count
        self.count = count

    def evict_after(self, seconds: float) -> None:
        self._timer = asyncio.get_running_loop().call_later(seconds, self.evict)

    def evict(self) -> None:
        """Its connection is closed with no more said, since its client is not reading."""
        assert self._task
        self._task.cancel()
        self.__exit__()

    def watching(self, send: Send) -> Send:
        async def watched(message: Message) -> None:
            self._places.blocked[self] = time.monotonic()
            await send(message)
            self._places.blocked.pop(self, None)

        return watched
