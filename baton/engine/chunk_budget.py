"""Sizes a step's prefill chunks by time, so that the streams in it keep to their target. No I/O, no clock."""

import bisect
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from baton.core_board import MOST_RESERVED_SHARE
from baton.engine.deadlines import Prompt, on_time_first
from baton.engine.request_state import RequestState, Sequence
from baton.engine.step_times import StepTimes
from baton.protocol.request import Targets
from baton.protocol.step_costs import StepWork

_LEAST_PROMPT_SHARE = 0.25  # of a step whose decodes alone miss the target
_CROWDED_STRETCH = 3  # of such a step, if its gap may stretch freely: a burst's last prompts would trail its batch
MOST_BORROWED_SHARE = 0.95 * MOST_RESERVED_SHARE  # of a gap, for a step that takes the other workers' cores too
_MOST_DECODE_SHARE = 0.9  # of such a step
# While other work is about, a step without streams is kept short too: prompts wait for its end to begin or be sent.
_BUSY_STEP_IN_TTFTS, _LEAST_BUSY_STEP_IN_LONE_STEPS = 0.125, 16
_MAY_BE_LATE = 2  # prompts of the queue's mean length
_KEPT_A_STEP, _MOST_SLOWNESS = 0.8, 8


class QueuedPrompts(NamedTuple):
    prompts: float = 0
    seconds: float = 0.0  # at the speed that prompts have lately had


@dataclass
class Pacing:
    """A worker's means of sizing chunks."""

    times: StepTimes
    is_on_request: bool = False  # only for targets that the user gave, since they also chose `max_num_tokens`
    threads: Callable[[], int] = lambda: 1  # that the next step can count on
    queued_nearby: Callable[[], QueuedPrompts] = QueuedPrompts  # on the workers that share this one's cores
    is_pressed_nearby: Callable[[], bool] = bool  # whether live requests there could use every core
    queued: QueuedPrompts = field(default_factory=QueuedPrompts)  # here, at the last step that had prompts

    now: float = 0.0  # the worker sets it before each plan
    planned_seconds: float = 0.0  # of `queued`, what that step computes, with the worker to itself
    _began: float = 0.0
    _real_seconds: float = 0.0
    _ideal_seconds: float = 0.0

    @property
    def slowness(self) -> float:
        """How many times longer prompts have lately taken than they would with the worker to themselves."""
        return max(1.0, self._real_seconds / self._ideal_seconds) if self._ideal_seconds else 1.0

    def begin_step(self) -> None:
        if 0 < self.slowness * self.planned_seconds < 0.99 * self.queued.seconds:  # so it has not been idle since
            real_seconds = min(self.now - self._began, _MOST_SLOWNESS * self.planned_seconds)
            self._real_seconds = _KEPT_A_STEP * self._real_seconds + real_seconds
            self._ideal_seconds = _KEPT_A_STEP * self._ideal_seconds + self.planned_seconds
        self._began, self.planned_seconds = self.now, 0.0

    def stretch(self, targets: Targets, own: QueuedPrompts) -> float:
        """Returns how much longer gaps should be, for prompts to catch up. A few may be late before streams pay."""
        nearby = self.queued_nearby()
        prompts, seconds = own.prompts + nearby.prompts, own.seconds + nearby.seconds
        return targets.stretch_for(seconds * (1 - _MAY_BE_LATE / max(prompts, _MAY_BE_LATE)))

    def tightest(self, req_states: Iterable[RequestState]) -> Targets | None:
        targets = {req_state.terms.targets for req_state in req_states if not req_state.request.is_batch}
        held = (each for each in targets if each and (each.is_given or not self.is_on_request))
        return min(held, key=lambda each: each.itl_seconds, default=None)


class StepBudget:
    """The time of one step. Decodes are added first, and each prompt then gets the rows that fit."""

    def __init__(self, pacing: Pacing) -> None:
        self._pacing, self._times, self._threads = pacing, pacing.times, pacing.threads()
        self._work, self._has_prompt, self._gap_seconds = StepWork(), False, math.inf
        self._costs = self._times.costs()
        pacing.begin_step()

    def add_decode(self, end: int) -> None:
        self._work = self._work.with_chunk(end - 1, end)

    def take(self, start: int, end: int) -> int:
        """Returns how far a prompt's chunk may go, up to `end`. A step's first prompt always gets a token."""
        work, least = self._work, start if self._has_prompt else start + 1
        allowed = self._gap_seconds if self._has_prompt else self._make_room()

        def seconds(until: int) -> float:
            return self._times.seconds(work.with_chunk(start, until), self._threads)

        if end > least and seconds(end) > allowed:
            end = least + bisect.bisect_right(range(least + 1, end), allowed, key=seconds)
        if end > start:
            self._work, self._has_prompt = work.with_chunk(start, end), True
            self._pacing.planned_seconds += self._costs.prompt_seconds(start, end)
        return end

    def take_encoding(self, most: float) -> float | None:
        """Returns how much encoding fits, in tokens of prefill, or None. A step's first prompt gets a least slice."""
        allowed = self._gap_seconds if self._has_prompt else self._make_room()
        left = allowed - (self._times.seconds(self._work, self._threads) if self._work.rows else 0.0)
        cost = max(0.0, min(most, left / self._times.encoding_seconds(self._threads)))
        self._pacing.planned_seconds += cost * self._costs.row_seconds
        return None if self._has_prompt and cost < 1 else cost

    def _make_room(self) -> float:
        """Returns the step's seconds, when its first prompt is added."""
        return self._gap_seconds

    def _busy_step_seconds(self, ttft_seconds: float) -> float:
        least = _LEAST_BUSY_STEP_IN_LONE_STEPS * self._times.seconds(StepWork(decodes=1), self._threads)
        return max(least, _BUSY_STEP_IN_TTFTS * ttft_seconds)


class ChunkBudget(StepBudget):
    """The time of a step that has live prompts. It weighs their targets against those of its streams."""

    def __init__(
        self,
        pacing: Pacing,
        prompts: list[tuple[RequestState, Sequence]],
        streams: Iterable[RequestState],
        encoding_left: Callable[[RequestState], float],
    ) -> None:
        """`streams` are the requests whose next token waits for this step."""
        super().__init__(pacing)
        slowness, costs = pacing.slowness, self._costs
        self._prompts, queued_seconds = [], 0.0
        for req_state, sequence in prompts:
            encoding = encoding_left(req_state) * costs.row_seconds if req_state.crops else 0.0
            seconds = slowness * (costs.prompt_seconds(sequence.computed, len(sequence.tokens)) + encoding)
            queued_seconds += seconds
            targets = req_state.terms.targets
            if targets and pacing.is_on_request and not (targets.is_given or targets.is_ttft_given):
                targets = None
            self._prompts.append(Prompt(req_state, sequence, seconds, targets.ttft_seconds if targets else None))
        pacing.queued = QueuedPrompts(len(prompts), queued_seconds)
        own, theirs = pacing.tightest(req_state for req_state, _ in prompts), pacing.tightest(streams)
        stretch = pacing.stretch(own, pacing.queued) if own else 1.0
        self._gap_seconds = theirs.gap_seconds(stretch) if theirs else math.inf
        self._crowded_stretch = _CROWDED_STRETCH if theirs and theirs.most_stretch == math.inf else 1.0
        if own and (len(prompts) > 1 or self._threads < self._times.threads):
            self._gap_seconds = min(self._gap_seconds, self._busy_step_seconds(stretch * own.ttft_seconds))

    def prompts_in_order(self) -> list[tuple[RequestState, Sequence]]:
        return [prompt[:2] for prompt in on_time_first(self._prompts, self._pacing.now)]

    def _make_room(self) -> float:
        """Returns the step's seconds. If the decodes leave prompts too little, it takes more cores, or more time."""
        decodes = self._work if self._work.decodes else StepWork(decodes=1)
        needed = self._times.seconds(decodes, self._threads) / (1 - _LEAST_PROMPT_SHARE)
        if needed > self._gap_seconds:
            borrowed_seconds = MOST_BORROWED_SHARE * self._gap_seconds
            if self._times.seconds(decodes, self._times.threads) <= _MOST_DECODE_SHARE * borrowed_seconds:
                self._threads, self._gap_seconds = self._times.threads, borrowed_seconds
            else:
                self._gap_seconds = needed * self._crowded_stretch
        return self._gap_seconds
