"""Chooses the workers for a request."""

from collections.abc import Callable, Collection

from baton.protocol.request import Priority
from baton.router.candidate import Candidate
from baton.router.flight import Flight, Route
from baton.router.settings import Role, RouterSettings, Routing

# The costs of `kv_cache_aware`, in tokens of queued prefill.
_UNCACHED_TOKEN = 4.0  # it also delays every later prompt, and evicts another prefix
_PULLED_TOKEN = 0.125
_STREAM = 256.0

Cost = Callable[[Candidate, Flight, bool], float]  # the flag says whether the worker would prefill it


def _kv_cache_aware(worker: Candidate, flight: Flight, prefills: bool) -> float:
    uncached = flight.uncached_on(worker)
    prefill = _UNCACHED_TOKEN * uncached + worker.backlog.tokens if prefills else _PULLED_TOKEN * uncached
    return prefill + _STREAM * len(worker.streams)


def _cost_under(routing: Routing) -> Cost:
    if routing.type == "round_robin":
        return lambda *_: 0
    if routing.type == "load_balancing":
        return lambda worker, *_: worker.prompt_tokens if routing.use_tokens else worker.requests
    return _kv_cache_aware


class Placement:
    """The worker of a role with the least cost; among equals, the one that has waited longest."""

    def __init__(self, settings: RouterSettings) -> None:
        self._costs = {role: _cost_under(routing) for role, routing in settings.routing.items()}
        self._settings = settings
        self._choices = 0

    def route(self, flight: Flight, workers: Collection[Candidate], now: float) -> Route | None:
        """With no worker of one role, the other runs both phases."""
        priority = Priority.RESUMED if flight.attempt else Priority.NORMAL
        finishers = [worker for worker in workers if can_finish(worker, flight)]
        by_role = {role: [worker for worker in finishers if role in worker.roles] for role in Role}
        has_one_token = flight.request.params.max_tokens == 1
        role = (
            Role.CONTEXT
            if not by_role[Role.GENERATION] or (has_one_token and by_role[Role.CONTEXT])
            else Role.GENERATION
        )
        if not by_role[role]:
            return None
        splits = role is Role.GENERATION and flight.can_be_handed_over
        prefillers = [
            worker for worker in workers if splits and Role.CONTEXT in worker.roles and can_prefill(worker, flight)
        ]

        def prefills(worker: Candidate) -> bool:
            # One with both roles prefills for itself: two of them, full, could otherwise wait on each other.
            return not prefillers or Role.CONTEXT in worker.roles

        generation = self._choose(role, by_role[role], flight, prefills, now)
        most = self._settings.max_local_prefill_length
        if prefills(generation) or (most and flight.uncached_on(generation) <= most):
            return Route(None, generation, priority)
        return Route(self._choose(Role.CONTEXT, prefillers, flight, lambda _: True, now), generation, priority)

    def note_taken(self, route: Route) -> None:
        self._choices += 1
        for worker in route.workers:
            worker.last_chosen = self._choices

    def _choose(
        self, role: Role, able: list[Candidate], flight: Flight, prefills: Callable[[Candidate], bool], now: float
    ) -> Candidate:
        cost, longest_wait = self._costs[role], self._settings.max_queue_seconds
        avoids_full = self._settings.routing[role].type == "kv_cache_aware"

        def rank(worker: Candidate) -> tuple[bool, bool, float, int]:
            is_late = longest_wait is not None and worker.backlog.wait_seconds(now) > longest_wait
            is_full = avoids_full and len(worker.streams) >= worker.limits.max_batch_size
            return is_late, is_full, cost(worker, flight, prefills(worker)), worker.last_chosen

        return min(able, key=rank) if len(able) > 1 else able[0]


def can_finish(worker: Candidate, flight: Flight) -> bool:
    tokens = len(flight.request.prompt) + flight.request.params.max_tokens
    return tokens <= worker.limits.max_seq_len and worker not in flight.refused_by


def can_prefill(worker: Candidate, flight: Flight) -> bool:
    tokens = len(flight.request.prompt) + flight.request.params.max_tokens - flight.tokens_left
    return tokens < worker.limits.max_seq_len and worker not in flight.refused_by


def can_send_kv(flight: Flight) -> bool:
    """Whether its worker can pass the stream on from its prefix cache, with no recompute."""
    return flight.has_tokens and flight.can_be_handed_over and flight.route.generation.limits.reuses_blocks
