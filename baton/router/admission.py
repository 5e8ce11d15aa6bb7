"""Refuses what the cluster could not begin in time, and bounds the prompts that a router holds open."""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Collection
from typing import Any

from baton.errors import Overloaded
from baton.protocol.request import Request
from baton.router.lifecycle import Lifecycle
from baton.router.settings import RouterSettings
from baton.router.state import RoutedRequest

_STALLED_SECONDS = 1.0
_LIGHT_SHARE = 1 / 16  # of `max_queued_requests`
Write = Callable[[Any], Awaitable[None]]


def check_length(
    lifecycle: Lifecycle, settings: RouterSettings, prompts: int, now: float, address: str = "", user: str = ""
) -> None:
    """Raises `Overloaded` beyond `max_queued_requests`. An empty queue takes any number of prompts.

    No other client counts for more than this one would have, so a flood gets the refusals.
    """
    queued, most = lifecycle.queued, settings.max_queued_requests
    if not queued or (excess := queued + prompts - most) <= 0:
        return
    by_user = Counter((routed.request.address, routed.request.user) for routed in lifecycle.queued_requests())
    is_light = by_user[address, user] + prompts <= max(1, _LIGHT_SHARE * most)
    most_excess = most if is_light else most / 2  # so that many floods together still leave room
    if excess > most_excess or _fairly_ahead(by_user, address, user, prompts) + prompts > most:
        wait = max((worker.backlog.wait_seconds(now) for worker in lifecycle.workers.values()), default=0.0)
        problem = f"{queued} prompts are queued, and the limit is {most} (max_queued_requests)"
        raise Overloaded(problem, wait * min(1, excess / queued))


def check_wait(lifecycle: Lifecycle, settings: RouterSettings, request: Request, now: float) -> None:
    if (longest := settings.max_queue_seconds) is None or not (worker := lifecycle.prefiller_for(request, now)):
        return
    wait = worker.backlog.wait_seconds(now)
    if wait > longest and (wait := wait * _share_ahead(request, worker.prompts)) > longest:
        problem = f"the prompt would wait about {wait:.1f} s, and the limit is {longest:g} s (max_queue_seconds)"
        raise Overloaded(problem, wait - longest)


def _share_ahead(request: Request, queue: Collection[RoutedRequest]) -> float:
    """Returns the share of a worker's queued tokens that it would compute before this prompt."""
    equals = Counter[tuple[str, str]]()
    for routed in queue:
        if routed.request.priority == request.priority:
            equals[routed.request.address, routed.request.user] += routed.uncomputed_tokens
    ahead = sum(routed.uncomputed_tokens for routed in queue if routed.request.priority < request.priority)
    ahead += _fairly_ahead(equals, request.address, request.user, len(request.prompt))
    return ahead / max(1, sum(routed.uncomputed_tokens for routed in queue))


def _fairly_ahead(queued: Counter[tuple[str, str]], address: str, user: str, added: int) -> int:
    """Returns how much of a queue goes before a user's addition, if addresses and the users at each take turns."""
    by_address, own = Counter[str](), queued[address, user] + added
    for (their_address, _), count in queued.items():
        by_address[their_address] += min(own, count) if their_address == address else count
    at_address = by_address[address] + added
    return sum(min(at_address, count) for count in by_address.values())


class RequestSlots:
    """Counts the open prompts. At the limit, clients that have stopped reading make way for others."""

    def __init__(self, limit: Callable[[], int]) -> None:
        self.taken = 0
        self.blocked: dict[RequestSlot, float] = {}  # when each began a write that is blocked, oldest first
        self._limit = limit

    def make_room(self, count: int) -> None:
        excess, now = self.taken + count - (limit := self._limit()), time.monotonic()
        for slot, since in list(self.blocked.items()) if excess > 0 else ():
            if excess > 0 and now - since > _STALLED_SECONDS:
                excess -= slot.count
                slot.evict()
        if excess > 0:
            raise Overloaded(f"the router is at its limit of {limit} open prompts")


class RequestSlot:
    """The slots that one client request holds, for a `with` block in the task that answers it."""

    def __init__(self, slots: RequestSlots) -> None:
        self.count = 0
        self._slots = slots
        self._task = asyncio.current_task()
        self._timer: asyncio.TimerHandle | None = None

    def __enter__(self) -> "RequestSlot":
        self.grow_to(1)
        return self

    def __exit__(self, *_: object) -> None:
        if self._timer:
            self._timer.cancel()
        self._slots.taken -= self.count
        self._slots.blocked.pop(self, None)
        self.count = 0

    def grow_to(self, count: int) -> None:
        self._slots.make_room(count - self.count)
        self._slots.taken += count - self.count
        self.count = count

    def evict_after(self, seconds: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(seconds, self.evict)

    def evict(self) -> None:
        """Cancels the answering task. No error is sent, since the client is not reading."""
        assert self._task
        self._task.cancel()
        self.__exit__()

    def watching(self, send: Write) -> Write:
        """Wraps the writes to the client, so that a blocked one is noticed."""

        async def watched(message: Any) -> None:
            self._slots.blocked[self] = time.monotonic()
            await send(message)
            self._slots.blocked.pop(self, None)

        return watched
