"""Chooses how a request is divided between the roles, from predicted latencies. No I/O, no clock.

A prompt is handed off while both roles meet their targets. The other role takes work only where a target is at risk,
or where a handoff would cost more than the prompt.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from baton.protocol.request import OVERDUE_IN_TTFTS
from baton.router.affinity import home_of
from baton.router.forecast import Forecast
from baton.router.settings import RouterSettings
from baton.router.state import Reason, RoutedRequest
from baton.router.worker_table import Columns

HANDOFF_SECONDS = 0.005
LATE_SHARE = 0.1  # of the target for first tokens: a prompt leaves its role only to save this much
MOST_LENT_ROOM = 0.75  # of a context worker's batch slots and pool, which its prompts need too
_UNCACHED_WEIGHT = 3.0  # work that a cache would save also delays every later prompt
_COST_NOISE = 0.1  # equal workers' step costs differ by this much, which must not outweigh an idle one's cache
_MOST_TAIL_SHARE = 0.5
_CACHED_RATIOS = 2.0, 1.1  # how much less a generation worker must have to prefill: beside streams, and with none
_CACHED_TOKENS = 32  # with none, this many are enough too, so that a long turn does not recompute a short one before it

Cheapest = Callable[[np.ndarray, np.ndarray], int]  # picks a position, from who is able and their costs


class Choice(NamedTuple):
    """A route, with workers as their positions in the table."""

    context: int | None
    generation: int
    reason: Reason
    tail_tokens: int = 0


def is_cached_enough(columns: Columns, uncached: np.ndarray, context: int) -> np.ndarray:
    """Returns the workers that have so much more of a prompt cached than `context` that they should prefill it."""
    when_idle = np.minimum(_CACHED_RATIOS[1] * uncached, uncached + _CACHED_TOKENS)
    return np.asarray(np.where(columns.streams, _CACHED_RATIOS[0] * uncached, when_idle) < uncached[context])


@dataclass
class LatencyPolicy:
    """Decides one request, after each role's `router.type` has picked its worker."""

    settings: RouterSettings
    forecast: Forecast
    routed: RoutedRequest
    uncached: np.ndarray
    cheapest: Cheapest

    def choose(self, contexts: np.ndarray, generations: np.ndarray, generation: int, can_finish: np.ndarray) -> Choice:
        """The masks have the workers of each role that may be chosen, and `generation` is its role's pick."""
        forecast = self.forecast
        work = forecast.prompt_seconds(self.routed, self.uncached)
        first_token = forecast.wait_seconds + work * forecast.slowness
        # Every worker's tokens weigh alike here, or noise in their step costs would outweigh their queues.
        costs = first_token + _UNCACHED_WEIGHT * self.uncached * work[generation] / self.uncached[generation]
        context = self.cheapest(contexts, costs - self._favour_for_home(contexts))
        loads = forecast.stream_load(self.routed)

        if loads[generation] > 1 and (roomy := generations & (loads <= 1)).any():
            generation = self.cheapest(roomy, loads)
        if loads[generation] > 1 and (lenders := self._lenders(generation, contexts & can_finish, loads)).any():
            return Choice(None, self.cheapest(lenders, costs), Reason.STREAMS_SLOW)
        if not self.settings.prefills_by_latency:
            return Choice(context, generation, Reason.HANDOFF)

        margin = 0.0 if self.settings.lend_idle_workers else LATE_SHARE * forecast.targets.ttft_seconds
        is_short = work * forecast.slowness <= forecast.targets.itl_seconds
        is_cached = is_cached_enough(forecast.columns, self.uncached, context)
        is_late = forecast.wait_seconds[context] > forecast.wait_seconds + margin
        if not self.settings.lend_idle_workers:
            is_late &= self._rescuers(context, first_token)
        local_costs = costs + np.where(is_short, -HANDOFF_SECONDS - forecast.step_seconds(), margin * ~is_cached)
        noise = np.where(is_cached & (forecast.columns.streams == 0), _COST_NOISE, 0.0)
        able = generations & (is_short | is_cached | is_late) & (local_costs < costs[context] * (1 + noise))
        has_room = forecast.fullness(self.routed) <= 1
        has_room[generation] = True  # the request waits for room there in any case
        if (able := able & has_room).any():
            local = self.cheapest(able, local_costs + loads * forecast.gap_seconds - self._favour_for_home(able))
            reason = Reason.SHORT_PROMPT if is_short[local] else Reason.PROMPTS_LATE
            return Choice(None, local, Reason.CACHED if is_cached[local] else reason)
        return self._with_tail(context, generation, first_token[context])

    def _favour_for_home(self, is_able: np.ndarray) -> np.ndarray | float:
        """Returns the seconds by which the home of the request's `prompt_cache_key` may be worse, and still win."""
        if (home := home_of(self.routed, is_able, self.forecast.columns, self.uncached)) is None:
            return 0.0
        return (np.arange(len(is_able)) == home) * LATE_SHARE * self.forecast.targets.ttft_seconds

    def _rescuers(self, context: int, first_token: np.ndarray) -> np.ndarray:
        """Returns the workers that would put a prompt clear of a risk that it runs on `context`, or of being late."""
        target = self.forecast.targets.ttft_seconds
        if self.forecast.wait_seconds[context] >= OVERDUE_IN_TTFTS * target:  # only throughput matters now
            return np.ones(len(first_token), bool)
        limit = target if first_token[context] > target else target / 2
        return (first_token < limit) & (first_token[context] > limit)

    def _lenders(self, generation: int, contexts: np.ndarray, loads: np.ndarray) -> np.ndarray:
        """Returns the context workers that would serve the stream better, and whose prompts can spare the time."""
        forecast, fullness = self.forecast, self.forecast.fullness(self.routed)
        able = contexts & (loads < loads[generation]) & (fullness <= MOST_LENT_ROOM)
        if fullness[generation] > 1:  # it would not even begin
            return able
        # A second batch on the same cores would only read the weights twice.
        is_early = forecast.wait_seconds < LATE_SHARE * forecast.targets.ttft_seconds
        return able & is_early & ~forecast.shares_cores_with(generation)

    def _with_tail(self, context: int, generation: int, first_token_seconds: float) -> Choice:
        """Leaves the prompt's end to the generation worker, if that evens out the queues or hides the handoff."""
        forecast, routed = self.forecast, self.routed
        if not routed.can_have_tail:
            return Choice(context, generation, Reason.HANDOFF)
        slack = forecast.targets.ttft_seconds - first_token_seconds
        lead = forecast.wait_seconds[context] - forecast.wait_seconds[generation]
        if forecast.shares_cores_with(context)[generation]:  # a tail gains no core, and it puts gaps at risk
            lead -= forecast.targets.ttft_seconds / 2
        token_seconds = forecast.prefill_seconds(routed.tokens, 1)[generation] * forecast.slowness[generation]
        most = min(routed.longest_tail, _MOST_TAIL_SHARE * min(self.uncached[context], self.uncached[generation]))
        if (tokens := int(min(min(slack, lead) / token_seconds, most))) > 1:
            return Choice(context, generation, Reason.EVEN_QUEUES, tokens)
        # The second token waits for the handoff, any step that is under way, and its own step.
        step, columns = forecast.step_seconds(routed)[generation], forecast.columns
        under_way = step if columns.streams[generation] else 0.0
        if columns.backlog_seconds[generation] or (under_way and columns.cores_id[generation]):
            under_way = forecast.gap_seconds
        if HANDOFF_SECONDS + under_way + step > forecast.targets.itl_seconds:
            return Choice(context, generation, Reason.FIRST_GAP, 1)
        return Choice(context, generation, Reason.HANDOFF)
