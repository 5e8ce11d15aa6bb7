"""Refuses what the cluster could not begin in time, before any work is spent on it."""

from baton.errors import Overloaded
from baton.router.lifecycle import Lifecycle
from baton.router.settings import Role, RouterSettings


def check_room(lifecycle: Lifecycle, settings: RouterSettings, prompts: int, now: float) -> None:
    """An empty queue takes any request, however many prompts it has."""
    workers = lifecycle.open_workers
    prefillers = [worker for worker in workers if Role.CONTEXT in worker.roles] or workers
    wait = min((worker.backlog.wait_seconds(now) for worker in prefillers), default=0.0)
    queued = lifecycle.queued
    if queued and (excess := queued + prompts - settings.max_queued_requests) > 0:
        problem = f"{queued} prompts are queued, and the limit is {settings.max_queued_requests} (max_queued_requests)"
        raise Overloaded(problem, wait * min(1, excess / queued))
    if (longest := settings.max_queue_seconds) is not None and wait > longest:
        problem = f"a prompt would wait about {wait:.1f} s, and the limit is {longest:g} s (max_queue_seconds)"
        raise Overloaded(problem, wait - longest)
