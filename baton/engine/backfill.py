"""Fills the time that live requests leave idle with batch requests. No I/O, no clock."""

import bisect
import math

from baton.engine.chunk_budget import MOST_BORROWED_SHARE, Pacing, QueuedPrompts, StepBudget
from baton.engine.kv_ranks import KVRanks
from baton.engine.request_state import RequestState, Sequence
from baton.protocol.step_costs import StepWork

_Work = list[tuple[RequestState, Sequence]]

# The share of a live gap that a step with batch work may plan to take. It settles where about one such step in 500
# overruns the gap, so it follows the machine's noise. At its most, the step can still reserve its cores.
_FIRST_SHARE, _LEAST_SHARE, _MOST_SHARE = 0.5, 0.2, MOST_BORROWED_SHARE
_SHARE_LOST, _SHARE_GAINED = 0.05, 0.0001


class _BackfillBudget(StepBudget):
    """The time of a step that has batch requests. Unlike live prompts, they never stretch it."""

    def __init__(self, pacing: Pacing, seconds: float | None, ttft_seconds: float) -> None:
        """`seconds` is None if no live stream waits. A live prompt may still arrive, and wait for the step's end."""
        super().__init__(pacing)
        pacing.queued = QueuedPrompts()
        self._gap_seconds = self._busy_step_seconds(ttft_seconds) if seconds is None else seconds
        self._has_prompt = seconds is not None  # so no prompt is owed a token

    @property
    def rows(self) -> float:
        return self._work.rows + self._work.encoding

    def count_fitting(self, live: _Work, batch: _Work) -> int:
        """Returns how many of the batch's decodes fit beside the live ones. With no live stream, one always does."""
        steps = [StepWork(decodes=len(live), keys=sum(len(sequence.tokens) for _, sequence in live))]
        for _, sequence in batch:
            steps.append(steps[-1].with_chunk(sequence.computed, len(sequence.tokens)))
        count = bisect.bisect_right(steps[1:], self._gap_seconds, key=lambda w: self._times.seconds(w, self._threads))
        return count if self._has_prompt else max(1, count)


class Backfill:
    def __init__(self, pacing: Pacing | None, kv: KVRanks) -> None:
        self._pacing, self._kv = pacing, kv
        self._share = _FIRST_SHARE
        self._last: tuple[_BackfillBudget, int, float] | None = None  # with its live rows, and when it was due to end

    def on_plan(self) -> None:
        """Learns from the length of the last step, if live streams waited for it."""
        if self._last and self._pacing:
            budget, live_rows, due = self._last
            has_overrun = budget.rows > live_rows and self._pacing.now > due
            share = self._share - _SHARE_LOST if has_overrun else self._share + _SHARE_GAINED
            self._share, self._last = min(max(share, _LEAST_SHARE), _MOST_SHARE), None

    def fill(
        self, live: _Work, streams: list[RequestState], decodes: _Work, prompts: _Work
    ) -> tuple[_Work, StepBudget | None]:
        """Returns the batch work to follow the `live` decodes. The next token of `streams` waits for this step."""
        if not self._pacing:
            return decodes + self._without_repeats(prompts), None
        gap = min((each.terms.targets.gap_seconds() for each in streams if each.terms.targets), default=None)
        own = next((req_state.terms.targets for req_state, _ in decodes or prompts), None)
        budget = _BackfillBudget(self._pacing, gap and self._share * gap, own.ttft_seconds if own else math.inf)
        if gap:
            self._last = budget, len(live), self._pacing.now + gap
        if (count := budget.count_fitting(live, decodes)) < len(decodes):
            return decodes[:count], budget
        return decodes + self._without_repeats(prompts), budget

    def _without_repeats(self, prompts: _Work) -> _Work:
        """Leaves out each prompt whose next uncached block an earlier one is about to compute, so that it is a hit."""
        coming, kept = set[tuple[int, bytes]](), _Work()
        for req_state, sequence in prompts:
            if key := self._kv.of(req_state).first_uncached_key(req_state):
                if (req_state.kv_rank, key) in coming and not req_state.has_begun:
                    continue
                coming.add((req_state.kv_rank, key))
            kept.append((req_state, sequence))
        return kept
