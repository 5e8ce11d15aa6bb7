"""Records when and where each part of a request ran. All times are on the router's clock. No I/O, no clock."""

import itertools
import math
from collections import deque
from dataclasses import dataclass, field

from msgspec import Struct

from baton.protocol import messages as m
from baton.protocol.histogram import Histogram
from baton.protocol.request import Awaited, tokens_by_source
from baton.router.waits import Waits

MAX_ATTEMPTS = 32  # a timeline keeps the first attempt and the latest ones
RECENT_GAPS = 10_000
_SERIALS = itertools.count(1)
_DRIFT = 5e-4  # the most that NTP slews a clock by


class WorkerClock:
    """Converts times on a worker's clock to the router's.

    A message arrives after it was sent, so each one bounds the clocks' difference. The quickest bounds it best.
    """

    def __init__(self) -> None:
        self._offset = math.inf
        self._observed = 0.0

    def observe(self, theirs: float, now: float) -> None:
        self._offset = min(self._offset + _DRIFT * (now - self._observed), now - theirs)
        self._observed = now

    def ours(self, theirs: float) -> float:
        return theirs + self._offset


@dataclass(eq=False)
class Origin:
    """What the prompts of one request share: its arrival, its ids, and what it waited for before it was submitted."""

    arrived: float
    request_id: str = ""  # as the client is told it, for all its prompts
    trace_headers: dict[str, str] = field(default_factory=dict)
    client_request_id: str | None = None  # its `X-Request-Id`
    waits: Waits = field(default_factory=Waits)
    serial: int = field(default_factory=_SERIALS.__next__)  # unlike an id, it is unique in this router
    prompts: int = 0  # that have been submitted


class TimelineSpan(Struct, gc=False):
    name: str  # queued, load, prefill, transfer or decode
    worker: str | None
    start: float
    end: float
    awaits: Awaited | None = None  # of a queued span: its longest wait


class Move(Struct, gc=False):
    at: float
    worker: str  # that the request left
    cause: str  # lost, or the `Reason` of its next placement


class Decision(Struct, gc=False):
    """Where the router placed a request, and why."""

    at: float
    reason: str
    ctx_server: str | None  # None where one worker runs both phases
    gen_server: str
    tail_tokens: int = 0  # at the prompt's end, left to `gen_server`
    expected_wait: float | None = None  # the predicted seconds until the prompt is computed


@dataclass(slots=True)
class Attempt:
    decision: Decision
    load: tuple[float, float] | None = None  # of a cached prefix, from tiers and peers
    prefill_began: float | None = None
    prefill_ended: float | None = None
    transfer: tuple[float, float] | None = None
    decode_began: float | None = None
    ended: float | None = None
    tail_ended: float | None = None

    @property
    def context(self) -> str | None:
        return self.decision.ctx_server

    @property
    def generation(self) -> str:
        return self.decision.gen_server

    @property
    def dispatched(self) -> float:
        return self.decision.at

    def spans(self, since: float, now: float) -> list[TimelineSpan]:
        """Returns the attempt's spans. A worker's times may be off by a message's latency, so they are clamped."""
        end = now if self.ended is None else self.ended

        def within(moment: float | None, first: float, last: float) -> float:
            return last if moment is None else min(max(moment, first), last)

        prefilled = within(self.prefill_ended, self.dispatched, end)
        began = within(self.prefill_began, self.dispatched, prefilled)
        spans = [TimelineSpan("queued", None, since, began)]
        if self.load:
            first = within(self.load[0], self.dispatched, began)
            spans[0].end, last = first, within(self.load[1], first, began)
            spans.append(TimelineSpan("load", self.context or self.generation, first, last))
            spans.append(TimelineSpan("queued", None, last, began))
        if self.prefill_began is not None:
            spans.append(TimelineSpan("prefill", self.context or self.generation, began, prefilled))
        ready = prefilled
        if self.transfer:
            first = within(self.transfer[0], began, end)
            spans.append(TimelineSpan("transfer", self.generation, first, last := within(self.transfer[1], first, end)))
            ready = max(ready, last)
        if (decoding := self.decode_began if self.context else self.prefill_ended) is not None:
            decoding = within(decoding, ready, end)
            if self.decision.tail_tokens:
                spans.append(TimelineSpan("prefill", self.generation, decoding, within(self.tail_ended, decoding, end)))
                decoding = spans[-1].end
            spans.append(TimelineSpan("decode", self.generation, decoding, end))
        return spans


class Timeline:
    def __init__(self, origin: Origin, now: float) -> None:
        self.origin = origin
        self.index, origin.prompts = origin.prompts, origin.prompts + 1
        self.attempts: list[Attempt] = []
        self.moves: deque[Move] = deque(maxlen=MAX_ATTEMPTS)
        self.waits = Waits(origin.waits.until(now))
        self.first_token_at: float | None = None
        self.last_token_at = 0.0
        self.token_times: dict[int, float] = {}  # of each choice's last token; cleared when the request is paused
        self.output_tokens = self.draft_tokens = self.accepted_draft_tokens = 0
        self.cached_tokens = self.transfer_bytes = self.failovers = self.recomputes = 0
        self.cached_tokens_by_tier: dict[str, int] = {}
        self.transfer_seconds = self.stalled_seconds = self.longest_gap = 0.0
        self.longest_gap_ended: float | None = None
        self.outcome = "cancelled"  # or stop, length, timeout or error
        self.error: str | None = None
        self._skipped_until = 0.0  # the end of the last attempt that was not kept

    def on_dispatch(self, decision: Decision) -> None:
        if len(self.attempts) == MAX_ATTEMPTS:
            self._skipped_until = self.attempts.pop(1).ended or decision.at
        self.attempts.append(Attempt(decision))
        self.waits.begin(Awaited.TURN, decision.gen_server, decision.at)

    def on_note(self, note: m.Note, worker: str, clock: WorkerClock) -> None:
        attempt = self.attempts[-1]
        if isinstance(note, m.Drafted):
            self.draft_tokens += note.tokens
            self.accepted_draft_tokens += note.accepted
        elif isinstance(note, m.Pulled):
            attempt.transfer = note.times and (clock.ours(note.times[0]), clock.ours(note.times[1]))
            self.transfer_bytes += note.bytes
            self.transfer_seconds += note.seconds
            if not note.has_kv:
                self.recomputes += 1
            self.waits.begin(Awaited.TURN, worker, max(attempt.prefill_ended or 0.0, *attempt.transfer or [0.0]))
        elif isinstance(note, m.Stalled):
            self.stalled_seconds += note.seconds
        elif isinstance(note, m.Waiting):
            self._on_waiting(note.awaits, worker, clock.ours(note.at))
        else:
            self._on_began(note, worker, clock)

    def _on_waiting(self, awaits: Awaited | None, worker: str, at: float) -> None:
        if awaits:
            self.waits.begin(awaits, worker, at)
        elif self.waits.current and self.waits.current.worker == worker:
            self.waits.end(at)
            attempt = self.attempts[-1]
            if attempt.prefill_began is None and worker == (attempt.context or attempt.generation):
                attempt.prefill_began = at  # `Began` says it better, but only once the first step has ended

    def _on_began(self, note: m.Began, worker: str, clock: WorkerClock) -> None:
        attempt = self.attempts[-1]
        if self.waits.current and self.waits.current.awaits is Awaited.TURN:
            self._on_waiting(None, worker, clock.ours(note.at))
        if worker == (attempt.context or attempt.generation):
            attempt.prefill_began = clock.ours(note.at)
            if note.loads:
                attempt.load = clock.ours(note.loads[0].began), clock.ours(note.loads[-1].ended)
            if self.first_token_at is None:
                self.cached_tokens = note.cached_tokens
                self.cached_tokens_by_tier = tokens_by_source(note.cached_tokens, note.loads)
        else:
            attempt.decode_began = clock.ours(note.at)

    def spans(self, now: float) -> list[TimelineSpan]:
        spans, since = [], self.origin.arrived
        for attempt in self.attempts:
            spans += attempt.spans(since, now)
            since = now if attempt.ended is None else max(attempt.ended, self._skipped_until)
        return [*spans, TimelineSpan("queued", None, since, now)] if since < now else spans


class TokenLatencies:
    """Histograms of the time to first token and of the gaps between tokens, over all requests."""

    def __init__(self) -> None:
        self.first_tokens = Histogram()
        self.token_gaps = Histogram()
        self.recent_gaps: deque[float] = deque(maxlen=RECENT_GAPS)  # buckets are too coarse for a percentile

    def on_token(self, timeline: Timeline, choice: int, is_beam: bool, now: float) -> None:
        if (before := timeline.token_times.get(choice)) is not None:
            self.token_gaps.add(gap := now - before)
            self.recent_gaps.append(gap)
            if gap >= timeline.longest_gap:
                timeline.longest_gap, timeline.longest_gap_ended = gap, now
        elif timeline.first_token_at is None:
            timeline.first_token_at = now
            self.first_tokens.add(now - timeline.origin.arrived)
        if not is_beam:  # a beam search's tokens all come at its end
            timeline.token_times[choice] = now
        timeline.last_token_at = now
        timeline.output_tokens += 1
