from collections.abc import Collection
from functools import partial

import numpy as np

from baton.protocol.request import Targets
from baton.router.affinity import home_of
from baton.router.batch_policy import BatchPolicy, with_batch_load
from baton.router.cluster_cache import Hits
from baton.router.forecast import Forecast
from baton.router.latency_policy import Choice, LatencyPolicy, is_cached_enough
from baton.router.settings import Role, RouterSettings, Routing
from baton.router.state import Reason, Route, RoutedRequest, WorkerState
from baton.router.worker_table import Columns, WorkerTable

# The costs of `kv_cache_aware`, in tokens of queued prefill.
_UNCACHED_COST = 4.0  # it also delays every later prompt, and evicts another prefix
_PULLED_COST = 0.125
_STREAM_COST = 256.0
_HOME_STREAMS = 1.5  # the home of a `prompt_cache_key` is chosen until it is busier by more than one stream
_ADAPTER_REQUESTS = 8  # how many more requests a worker may have, and still get one whose adapter it holds
_FULL_COST = 2.0**45  # above any other cost, and low enough that sums with it stay exact


class Placement:
    """Picks each role's cheapest worker, and asks the latency policy. A tie goes to the one chosen longest ago."""

    def __init__(self, settings: RouterSettings, lacking: Collection[WorkerState] = ()) -> None:
        """`lacking` is kept up to date with the workers that lack some version of the weights."""
        self._lacking = lacking
        self.targets: Targets | None = None
        self._settings = settings
        self._table = WorkerTable()
        self._knows_caches = any(routing.type == "kv_cache_aware" for routing in settings.routing.values())
        self._choices = 0

    def route(self, routed: RoutedRequest, workers: Collection[WorkerState], now: float) -> Route | None:
        """Returns the workers for a request, or None. If one role has no worker, the other runs both phases."""
        if not workers:
            return None
        columns = self._table.columns_of(workers)
        if routed.request.is_batch:
            columns = with_batch_load(columns, self._table.workers)
        room = columns.max_seq_len
        if routed.refused_by or self._lacking:
            room = room * [_is_open_to(worker, routed) for worker in workers]
        has_role = {Role.CONTEXT: columns.is_context > 0, Role.GENERATION: columns.is_generation > 0}
        for role in has_role if routed.request.params.max_tokens == 1 else reversed(has_role):
            if (finishers := has_role[role] & (room >= _tokens_to_finish(routed))).any():
                break
        else:
            return None
        prefillers = has_role[Role.CONTEXT] & (room >= _tokens_to_prefill(routed))
        if adapter := routed.request.adapter:
            has_adapter = np.array([adapter in worker.adapters for worker in workers])
            finishers, prefillers = (_preferring(has_adapter, each, columns) for each in (finishers, prefillers))
        splits = role is Role.GENERATION and routed.can_be_handed_over and prefillers.any()
        hits = Hits(self._table, columns, routed)
        # A worker with both roles prefills for itself, or two full ones could wait for each other.
        prefills = has_role[Role.CONTEXT] | (not splits)
        first = self._pick(role, finishers, routed, columns, hits, prefills, now)
        most = self._settings.max_local_prefill_length
        if role is Role.CONTEXT and self._settings.prefills_by_latency and self._knows_caches:
            has_more = has_role[Role.GENERATION] & is_cached_enough(columns, hits.work, first)
            holders = has_more & (room >= _tokens_to_finish(routed)) & (columns.streams < columns.batch_slots)
            if holders.any():
                holder = self._cheapest(holders, hits.work, columns, now)
                return self._route_of(Choice(None, holder, Reason.CACHED), routed, columns, hits, now)
        if prefills[first]:
            return self._route_of(Choice(None, first, Reason.ONE_WORKER), routed, columns, hits, now)
        if most and hits.uncached[first] <= most:
            return self._route_of(Choice(None, first, Reason.LOCAL_LENGTH), routed, columns, hits, now)
        second = self._pick(Role.CONTEXT, prefillers, routed, columns, hits, prefills, now)
        choice = Choice(second, first, Reason.HANDOFF)
        cheapest = partial(self._cheapest, columns=columns, now=now)
        generations = self._open_to_policy(Role.GENERATION, finishers & ~prefills, first)
        if routed.request.is_batch:
            costs = _UNCACHED_COST * hits.work + columns.backlog_tokens
            batch_policy = BatchPolicy(self._settings, self._table.workers, columns, costs, cheapest)
            choice = batch_policy.choose(second, first, generations, room >= _tokens_to_finish(routed))
        elif self.targets and self._settings.places_by_latency:
            policy = LatencyPolicy(self._settings, Forecast(columns, self.targets, now), routed, hits.work, cheapest)
            contexts = self._open_to_policy(Role.CONTEXT, prefillers, second)
            choice = policy.choose(contexts, generations, first, room >= _tokens_to_finish(routed))
            may_be_in_long_step = self._table.workers[choice.generation].batch.streams
            if may_be_in_long_step and choice.reason is Reason.HANDOFF and routed.can_have_tail:
                choice = choice._replace(reason=Reason.FIRST_GAP, tail_tokens=1)
        return self._route_of(choice, routed, columns, hits, now)

    def forecast(self, workers: Collection[WorkerState], now: float) -> Forecast:
        assert self.targets
        return Forecast(self._table.columns_of(workers), self.targets, now)

    def _open_to_policy(self, role: Role, is_able: np.ndarray, picked: int) -> np.ndarray:
        """Returns the workers that the policy may choose among. It keeps to a `router.type` that weighs no latency."""
        return is_able if self._settings.routing[role] == Routing() else np.arange(len(is_able)) == picked

    def _route_of(self, choice: Choice, routed: RoutedRequest, columns: Columns, hits: Hits, now: float) -> Route:
        workers, wait = self._table.workers, None
        prefiller = choice.generation if choice.context is None else choice.context
        if self.targets:
            forecast = Forecast(Columns(*(column[prefiller : prefiller + 1] for column in columns)), self.targets, now)
            work = forecast.prompt_seconds(routed, hits.work[prefiller])
            wait = float((forecast.wait_seconds + work * forecast.slowness)[0])
        context = None if choice.context is None else workers[choice.context]
        division = context, workers[choice.generation], choice.reason, routed.attempt > 0, choice.tail_tokens
        return Route(*division, wait, hits.source_for(prefiller), int(hits.uncached[prefiller] - hits.work[prefiller]))

    def note_taken(self, route: Route) -> None:
        self._choices += 1
        for worker in route.workers:
            worker.last_chosen = self._choices

    def _pick(
        self,
        role: Role,
        is_able: np.ndarray,
        routed: RoutedRequest,
        columns: Columns,
        hits: Hits,
        prefills: np.ndarray,
        now: float,
    ) -> int:
        """Returns the worker that the role's `router.type` picks, with a little in favour of the request's home."""
        costs, routing = self._costs(role, columns, hits, prefills), self._settings.routing[role]
        if (home := home_of(routed, is_able, columns, hits.uncached if self._knows_caches else 0)) is not None:
            counts_tokens = routing.use_tokens or routing.type == "kv_cache_aware"
            costs = costs - (np.arange(len(costs)) == home) * _HOME_STREAMS * (_STREAM_COST if counts_tokens else 1)
        return self._cheapest(is_able, costs, columns, now)

    def _costs(self, role: Role, columns: Columns, hits: Hits, prefills: np.ndarray) -> np.ndarray:
        routing = self._settings.routing[role]
        if routing.type == "round_robin":
            return np.zeros(len(prefills))
        if routing.type == "load_balancing":
            return columns.prompt_tokens if routing.use_tokens else columns.requests
        prompt = np.where(prefills, _UNCACHED_COST * hits.work + columns.backlog_tokens, _PULLED_COST * hits.uncached)
        load = columns.prompt_tokens if routing.use_tokens else _STREAM_COST * columns.streams
        return prompt + load + np.where(columns.streams >= columns.batch_slots, _FULL_COST, 0.0)

    def _cheapest(self, is_able: np.ndarray, costs: np.ndarray, columns: Columns, now: float) -> int:
        """Returns the cheapest able worker's position, preferring one whose queue is within `max_queue_seconds`."""
        (able,), workers, longest_wait = is_able.nonzero(), self._table.workers, self._settings.max_queue_seconds
        costs, turns = costs[able], columns.last_chosen[able]
        (equals,) = (costs == costs.min()).nonzero()
        best = int(able[equals[turns[equals].argmin()]])
        if longest_wait is None or workers[best].backlog.wait_seconds(now) <= longest_wait:
            return best
        in_order = able[np.lexsort((turns, costs))].tolist()
        return next((each for each in in_order if workers[each].backlog.wait_seconds(now) <= longest_wait), best)


def _preferring(is_preferred: np.ndarray, is_able: np.ndarray, columns: Columns) -> np.ndarray:
    """Returns the able workers that are preferred, unless they are full or much busier than another."""
    if not is_able.any():
        return is_able
    is_near = columns.requests <= columns.requests[is_able].min() + _ADAPTER_REQUESTS
    chosen = is_able & is_preferred & is_near & (columns.streams < columns.batch_slots)
    return chosen if chosen.any() else is_able


def _is_open_to(worker: WorkerState, routed: RoutedRequest) -> bool:
    return worker not in routed.refused_by and worker.has(routed.request.weights)


def _tokens_to_finish(routed: RoutedRequest) -> int:
    return len(routed.request.prompt) + routed.request.params.max_tokens


def _tokens_to_prefill(routed: RoutedRequest) -> int:
    """Returns the tokens that a context worker must hold, including the one that it samples."""
    return _tokens_to_finish(routed) - routed.tokens_left + 1


def can_finish(worker: WorkerState, routed: RoutedRequest) -> bool:
    return _tokens_to_finish(routed) <= worker.limits.max_seq_len and _is_open_to(worker, routed)


def can_prefill(worker: WorkerState, routed: RoutedRequest) -> bool:
    return _tokens_to_prefill(routed) <= worker.limits.max_seq_len and _is_open_to(worker, routed)


def can_send_kv(routed: RoutedRequest) -> bool:
    """Whether the generation worker can hand the stream on from its prefix cache, with no recompute."""
    return routed.has_tokens and routed.can_be_handed_over and routed.route.generation.limits.reuses_blocks
