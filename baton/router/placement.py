"""Chooses the workers for a request.

There may be a thousand, so a decision makes a few plain passes over them, and calls nothing for each.
"""

from collections.abc import Collection

from baton.protocol.request import Priority
from baton.router.cache_index import CacheIndex
from baton.router.candidate import Candidate
from baton.router.flight import Flight, Route
from baton.router.settings import Role, RouterSettings

# The costs of `kv_cache_aware`, in tokens of queued prefill.
_UNCACHED_TOKEN = 4.0  # it also delays every later prompt, and evicts another prefix
_PULLED_TOKEN = 0.125
_STREAM = 256.0


class Placement:
    """The worker of a role with the least cost; among equals, the one that has waited longest."""

    def __init__(self, settings: RouterSettings) -> None:
        self._settings = settings
        self._index = CacheIndex()
        self._choices = 0

    def route(self, flight: Flight, workers: Collection[Candidate], now: float) -> Route | None:
        """With no worker of one role, the other runs both phases."""
        priority = Priority.RESUMED if flight.attempt else Priority.NORMAL
        if flight.refused_by:
            workers = [worker for worker in workers if worker not in flight.refused_by]
        roles = [Role.CONTEXT, Role.GENERATION]
        for role in roles if flight.request.params.max_tokens == 1 else reversed(roles):
            if finishers := _with_room(workers, role, _tokens_to_finish(flight)):
                break
        else:
            return None
        splits = role is Role.GENERATION and flight.can_be_handed_over
        prefillers = _with_room(workers, Role.CONTEXT, _tokens_to_prefill(flight)) if splits else []
        generation = self._choose(role, finishers, flight, bool(prefillers), now)
        # One with both roles prefills for itself: two of them, full, could otherwise wait on each other.
        prefills = not prefillers or Role.CONTEXT in generation.roles
        most = self._settings.max_local_prefill_length
        if prefills or (most and flight.uncached_on(generation) <= most):
            return Route(None, generation, priority)
        return Route(self._choose(Role.CONTEXT, prefillers, flight, False, now), generation, priority)

    def note_taken(self, route: Route) -> None:
        self._choices += 1
        for worker in route.workers:
            worker.last_chosen = self._choices

    def _choose(self, role: Role, able: list[Candidate], flight: Flight, may_pull: bool, now: float) -> Candidate:
        """One whose queue is within `max_queue_seconds` goes before any other."""
        best, longest_wait = self._cheapest(role, able, flight, may_pull), self._settings.max_queue_seconds
        if longest_wait is None or best.backlog.wait_seconds(now) <= longest_wait:
            return best
        in_time = [worker for worker in able if worker.backlog.wait_seconds(now) <= longest_wait]
        return self._cheapest(role, in_time, flight, may_pull) if in_time else best

    def _cheapest(self, role: Role, able: list[Candidate], flight: Flight, may_pull: bool) -> Candidate:
        routing, costs = self._settings.routing[role], list[float]()
        if len(able) == 1:
            return able[0]
        if routing.type == "kv_cache_aware":
            able = [worker for worker in able if len(worker.streams) < worker.limits.max_batch_size] or able
            costs = self._cache_aware_costs(able, flight, may_pull)
        elif routing.type == "load_balancing":
            costs = [worker.prompt_tokens if routing.use_tokens else worker.requests for worker in able]
        if costs:
            least = min(costs)
            able = [worker for worker, cost in zip(able, costs, strict=True) if cost == least]
        turns = [worker.last_chosen for worker in able]
        return able[turns.index(min(turns))]

    def _cache_aware_costs(self, able: list[Candidate], flight: Flight, may_pull: bool) -> list[float]:
        index, context = self._index, Role.CONTEXT
        for worker in [worker for worker in able if worker.index is not index]:
            index.enrol(worker)
        by_slot = index.depths(flight._cache_keys(able[0]))
        depths = [by_slot[worker.slot] for worker in able]
        uncached = {depth: flight.uncached_on(worker) for depth, worker in dict(zip(depths, able, strict=True)).items()}
        pulling = {depth: _PULLED_TOKEN * tokens for depth, tokens in uncached.items()}
        prefilling = {depth: _UNCACHED_TOKEN * tokens for depth, tokens in uncached.items()}
        return [
            _STREAM * len(worker.streams)
            + (
                pulling[depth]
                if may_pull and context not in worker.roles
                else prefilling[depth] + worker.backlog.tokens
            )
            for worker, depth in zip(able, depths, strict=True)
        ]


def _with_room(workers: Collection[Candidate], role: Role, tokens: int) -> list[Candidate]:
    return [worker for worker in workers if role in worker.roles and tokens <= worker.limits.max_seq_len]


def _tokens_to_finish(flight: Flight) -> int:
    return len(flight.request.prompt) + flight.request.params.max_tokens


def _tokens_to_prefill(flight: Flight) -> int:
    """With the one that the context phase draws."""
    return _tokens_to_finish(flight) - flight.tokens_left + 1


def can_finish(worker: Candidate, flight: Flight) -> bool:
    return _tokens_to_finish(flight) <= worker.limits.max_seq_len and worker not in flight.refused_by


def can_prefill(worker: Candidate, flight: Flight) -> bool:
    return _tokens_to_prefill(flight) <= worker.limits.max_seq_len and worker not in flight.refused_by


def can_send_kv(flight: Flight) -> bool:
    """Whether its worker can pass the stream on from its prefix cache, with no recompute."""
    return flight.has_tokens and flight.can_be_handed_over and flight.route.generation.limits.reuses_blocks
