"""Moves placed requests between the roles, when the load has turned out otherwise than was predicted.

Each move is made before the next is proposed, so every decision sees the current load.
"""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np

from baton.router.forecast import Forecast
from baton.router.latency_policy import LATE_SHARE, MOST_LENT_ROOM
from baton.router.placement import can_finish, can_prefill, can_send_kv
from baton.router.settings import Role, RouterSettings
from baton.router.state import Reason, RequestStage, Route, RoutedRequest, WorkerState

Move = tuple[RoutedRequest, Route]

_MOST_MOVES = 16  # of each kind, at one look
_CANDIDATES = 8  # of a worker's newest requests
_LENT_POOL = 0.5  # a moved stream waits for the other worker, so it may not fill the pool that prompts wait for
_LONGEST_MOVE_SECONDS = 2.0  # ends a deadlock in which each role waits for the other's room
_WORTH_MOVING_TOKENS = 16
_LOAD_TO_RETURN_AT = 0.8  # well below the load at which streams are lent, or they would go back and forth


def returns(workers: Collection[WorkerState]) -> Iterator[Move]:
    """Proposes moving streams off context workers that stood in for a lost role, to free their slots for prompts."""
    for worker in workers:
        if worker.streams and Role.GENERATION not in worker.roles:
            generations = [other for other in workers if Role.GENERATION in other.roles]
            for routed in [routed for routed in worker.streams if routed.request.params.max_tokens > 1]:
                if able := [other for other in generations if can_finish(other, routed)]:
                    yield routed, _back_to(min(able, key=lambda other: len(other.streams)), routed)


@dataclass
class Lender:
    """`look` returns the present forecast for `workers`."""

    settings: RouterSettings
    workers: list[WorkerState]
    look: Callable[[], Forecast]
    now: float

    def moves(self) -> Iterator[Move]:
        forecast = self.look()
        is_context, is_generation = forecast.columns.is_context > 0, forecast.columns.is_generation > 0
        self._contexts, self._generations = is_context & ~is_generation, is_generation & ~is_context
        if not (self._contexts.any() and self._generations.any()):
            yield from returns(self.workers)
            return
        self._is_eager = bool(self.settings.lend_idle_workers)
        for position in (self._contexts & (forecast.columns.streams > 0)).nonzero()[0].tolist():
            yield from self._stuck_moves(self.workers[position])
        kinds = [self._return_stream, self._lend_stream]
        for propose in [*kinds, self._move_prompt] if self.settings.prefills_by_latency else kinds:
            for _ in range(_MOST_MOVES):
                if not (move := propose(forecast)):
                    break
                yield move
                forecast = self.look()

    def _stuck_moves(self, context: WorkerState) -> Iterator[Move]:
        for routed in list(context.streams):
            source = routed.route.context
            is_moving = routed.stage is not RequestStage.DECODING and self.now - routed.since > _LONGEST_MOVE_SECONDS
            if is_moving and source in self.workers and source and can_finish(source, routed):
                yield routed, Route(None, source, Reason.RETURNED, is_resumed=True)

    def _move_prompt(self, forecast: Forecast) -> Move | None:
        """Moves a prompt that has not begun from the worker with the longest queue to the other role's shortest."""
        waits = forecast.wait_seconds
        margin = 0.0 if self._is_eager else LATE_SHARE * forecast.targets.ttft_seconds
        for givers, takers in (self._contexts, self._generations), (self._generations, self._contexts):
            giver, taker = _highest(givers, waits), _highest(takers, -waits)
            late, idle = self.workers[giver], self.workers[taker]
            if waits[giver] <= 2 * waits[taker] + margin:
                continue
            if forecast.shares_cores_with(giver)[taker] and givers is self._contexts and margin:
                continue  # it would gain no core
            for routed in islice(reversed(late.prompts), min(_CANDIDATES, max(0, len(late.prompts) - 1))):
                is_untouched = (
                    late.backlog.tokens - routed.uncomputed_tokens - routed.unencoded > late.limits.max_num_tokens
                )
                has_begun = routed.has_tokens or routed.has_offered or routed.timeline.attempts[-1].prefill_began
                if has_begun or not is_untouched or routed.attempt > 1:  # once, or errors could keep it moving
                    continue
                own = forecast.prompt_seconds(routed, routed.uncached_on(idle))[taker]
                if 2 * waits[taker] + own * forecast.slowness[taker] + margin >= waits[giver]:
                    continue
                has_room = routed.route.generation is idle or forecast.fullness(routed)[taker] <= 1
                if givers is self._contexts and has_room and can_finish(idle, routed):
                    return routed, Route(None, idle, Reason.PROMPTS_LATE)
                if givers is self._generations and routed.can_be_handed_over and can_prefill(idle, routed):
                    return routed, Route(idle, routed.route.generation, Reason.RETURNED)
        return None

    def _lend_stream(self, forecast: Forecast) -> Move | None:
        """Moves a stream from the busiest generation worker to a context worker that has time for it."""
        loads, fullness = forecast.stream_load(), forecast.fullness()
        giver = _highest(self._generations, loads)
        if loads[giver] <= 1 and not self._is_eager:
            return None
        busy, is_full = self.workers[giver], fullness[giver] > 1
        able = self._contexts & (fullness < MOST_LENT_ROOM)
        if not is_full:  # a second batch on the same cores would only read the weights twice
            able &= ~forecast.shares_cores_with(giver) & (forecast.columns.backlog_tokens == 0)
        if not able.any():
            return None
        idle = self.workers[taker := _highest(able, -loads)]
        if len(busy.streams) < len(idle.streams) + 2 and loads[giver] <= 1:
            return None
        for routed in islice(reversed(busy.streams), _CANDIDATES):
            load = forecast.stream_load(routed)[taker]
            is_better = load + (load - loads[taker]) / 2 < loads[giver]
            is_better &= forecast.fullness(routed)[taker] <= MOST_LENT_ROOM
            if not (is_better and can_finish(idle, routed)) or routed.tokens_left < _WORTH_MOVING_TOKENS:
                continue
            if routed.stage is RequestStage.RESERVING and is_full and not routed.has_tokens:
                return routed, Route(None, idle, Reason.STREAMS_SLOW)
            if (
                routed.stage is RequestStage.DECODING
                and can_send_kv(routed)
                and not (idle.prompts or _is_too_long(routed, idle))
            ):
                return routed, Route(busy, idle, Reason.STREAMS_SLOW, is_resumed=True)
        return None

    def _return_stream(self, forecast: Forecast) -> Move | None:
        """Moves a stream off a context worker that is behind with its prompts, to a generation worker with room."""
        columns, waits = forecast.columns, forecast.wait_seconds
        is_behind = waits > LATE_SHARE * forecast.targets.ttft_seconds
        if self._is_eager:
            is_behind |= columns.backlog_tokens > columns.max_num_tokens
        is_behind |= forecast.stream_load() > 1
        if not (givers := self._contexts & is_behind & (columns.decoding_seconds > 0)).any():
            return None
        busy = self.workers[_highest(givers, waits)]
        for routed in islice(reversed(busy.streams), _CANDIDATES):
            if (
                routed.stage is RequestStage.DECODING
                and can_send_kv(routed)
                and routed.tokens_left >= _WORTH_MOVING_TOKENS
            ):
                loads = forecast.stream_load(routed)
                taker = _highest(self._generations, -loads)
                has_room = loads[taker] <= _LOAD_TO_RETURN_AT
                if self._is_eager and busy.prompts:
                    has_room = forecast.fullness(routed)[taker] <= 1
                if has_room and can_finish(self.workers[taker], routed):
                    return routed, _back_to(self.workers[taker], routed)
        return None


def share_streams(new: WorkerState, busiest: WorkerState) -> Iterator[Move]:
    """Moves streams with their KV from `busiest` to `new`, which has the same role, until their counts are level."""
    for routed in reversed(list(busiest.streams)):
        taken = sum(each.sequences for each in new.streams) + routed.sequences
        if len(busiest.streams) < len(new.streams) + 2 or taken > MOST_LENT_ROOM * new.limits.max_batch_size:
            return
        is_movable = routed.stage is RequestStage.DECODING and can_send_kv(routed) and can_finish(new, routed)
        if is_movable and routed.tokens_left >= _WORTH_MOVING_TOKENS and not _is_too_long(routed, new):
            yield routed, Route(busiest, new, Reason.ROLE_CHANGE, is_resumed=True)


def _back_to(generation: WorkerState, routed: RoutedRequest) -> Route:
    splits = can_send_kv(routed) or (routed.can_be_handed_over and not routed.has_tokens)
    return Route(routed.route.generation if splits else None, generation, Reason.RETURNED, is_resumed=True)


def _is_too_long(routed: RoutedRequest, taker: WorkerState) -> bool:
    tokens = sum(len(r.request.prompt) + r.sequences * r.request.params.max_tokens for r in (routed, *taker.streams))
    return tokens > _LENT_POOL * taker.limits.pool_tokens


def _highest(is_able: np.ndarray, values: np.ndarray) -> int:
    return int(np.where(is_able, values, -np.inf).argmax())
