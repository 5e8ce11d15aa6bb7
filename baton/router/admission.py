"""Refuses what the cluster could not begin in time, before any work is spent on it."""

from baton.errors import Overloaded
from baton.protocol.request import Request
from baton.router.lifecycle import Lifecycle
from baton.router.settings import RouterSettings


def check_length(lifecycle: Lifecycle, settings: RouterSettings, prompts: int, now: float) -> None:
    """Raises `Overloaded` beyond `max_queued_requests`. An empty queue takes any number of prompts."""
    queued = lifecycle.queued
    if queued and (excess := queued + prompts - settings.max_queued_requests) > 0:
        wait = max((worker.backlog.wait_seconds(now) for worker in lifecycle.workers.values()), default=0.0)
        problem = f"{queued} prompts are queued, and the limit is {settings.max_queued_requests} (max_queued_requests)"
        raise Overloaded(problem, wait * min(1, excess / queued))


def check_wait(lifecycle: Lifecycle, settings: RouterSettings, request: Request, now: float) -> None:
    if (longest := settings.max_queue_seconds) is not None and (wait := lifecycle.wait_for(request, now)) > longest:
        problem = f"the prompt would wait about {wait:.1f} s, and the limit is {longest:g} s (max_queue_seconds)"
        raise Overloaded(problem, wait - longest)
