"""A request's statistics, as `/perf_metrics`, `/request_stats` and `/requests` give them."""

from itertools import groupby, takewhile

from msgspec import Struct, field, structs

from baton.protocol.request import Targets
from baton.router.state import RequestStage, RoutedRequest
from baton.router.timeline import Decision, Move, Origin, TimelineSpan
from baton.router.waits import Wait

_STALL_IN_GAPS = 10  # one gap may pass its target by a machine's noise, but not by this factor


class RequestRecord(Struct, gc=False, kw_only=True):
    key: str  # unique in this router, since requests may share an id
    request_id: str
    client_request_id: str | None
    state: str  # its stage, or how it ended
    status: int | None = None  # of its HTTP answer, once that is over
    error: str | None = None
    arrival_time: float  # Unix time, by the router's clock
    ctx_server: str | None = None  # the worker that last prefilled it
    gen_server: str | None = None
    workers: list[str] = field(default_factory=list)  # of all its attempts, in order
    prompt_tokens: int = 0
    cached_tokens: int = 0
    cached_tokens_by_tier: dict[str, int] = field(default_factory=dict)  # pool, host, disk or peer
    output_tokens: int = 0
    draft_tokens: int = 0
    accepted_draft_tokens: int = 0
    time_to_first_token: float | None = None
    time_per_output_token: float | None = None
    longest_gap: float | None = None
    longest_gap_ended: float | None = None
    stalled_seconds: float = 0.0  # of its decoding, in steps with other requests' prompts
    latency: float
    missed_targets: dict[str, float] = field(default_factory=dict)
    transfer_bytes: int = 0
    transfer_seconds: float = 0.0
    attempts: int = 0
    failovers: int = 0
    recomputes: int = 0
    spans: list[TimelineSpan]  # all times from here on are in seconds after the request's arrival
    waits: list[Wait]
    moves: list[Move] = field(default_factory=list)
    decisions: list[Decision] = field(default_factory=list)

    @property
    def queue_time(self) -> float:
        """The seconds from its arrival to its first step, which include any load of a cached prefix."""
        waits = takewhile(lambda span: span.name in ("queued", "load"), self.spans)
        return max((span.end for span in waits), default=0.0)


def key_of(origin: Origin, index: int = 0) -> str:
    return f"{origin.serial}-{index}"


def missed_targets(routed: RoutedRequest, targets: Targets | None, now: float) -> dict[str, float]:
    """Returns the seconds of each target, `ttft` or `itl`, that a request has missed. With any, it is slow."""
    timeline, missed = routed.timeline, dict[str, float]()
    if targets and (timeline.first_token_at or now) - timeline.origin.arrived > targets.ttft_seconds:
        missed["ttft"] = targets.ttft_seconds
    if targets and max(_mean_gap(routed) or 0.0, _longest_gap(routed, now) / _STALL_IN_GAPS) > targets.itl_seconds:
        missed["itl"] = targets.itl_seconds
    return missed


def record_of(routed: RoutedRequest, now: float, unix_now: float, targets: Targets | None = None) -> RequestRecord:
    timeline, request, origin = routed.timeline, routed.request, routed.timeline.origin
    arrived, first = origin.arrived, timeline.first_token_at
    last = timeline.attempts[-1] if timeline.attempts else None
    names = (name for each in timeline.attempts for name in (each.context, each.generation) if name)
    waits, longest_gap = _since(arrived, timeline.waits.until(now)), _longest_gap(routed, now)
    gap_ended = now if longest_gap > timeline.longest_gap else timeline.longest_gap_ended
    spans = [TimelineSpan(s.name, s.worker, s.start - arrived, s.end - arrived) for s in timeline.spans(now)]
    return RequestRecord(
        key=key_of(origin, timeline.index),
        request_id=origin.request_id or request.id,
        client_request_id=origin.client_request_id,
        state=timeline.outcome if routed.stage is RequestStage.ENDED else routed.stage.name.lower(),
        error=timeline.error,
        arrival_time=unix_now - (now - arrived),
        ctx_server=(last.context or last.generation) if last else None,
        gen_server=last.generation if last else None,
        workers=[name for name, _ in groupby(names)],
        prompt_tokens=request.source_tokens or len(request.prompt),
        cached_tokens=timeline.cached_tokens,
        cached_tokens_by_tier=timeline.cached_tokens_by_tier,
        output_tokens=timeline.output_tokens,
        draft_tokens=timeline.draft_tokens,
        accepted_draft_tokens=timeline.accepted_draft_tokens,
        time_to_first_token=None if first is None else first - arrived,
        time_per_output_token=_mean_gap(routed),
        longest_gap=None if gap_ended is None else longest_gap,
        longest_gap_ended=None if gap_ended is None else gap_ended - arrived,
        stalled_seconds=timeline.stalled_seconds,
        latency=now - arrived,
        missed_targets=missed_targets(routed, targets, now),
        transfer_bytes=timeline.transfer_bytes,
        transfer_seconds=timeline.transfer_seconds,
        attempts=routed.attempt,
        failovers=timeline.failovers,
        recomputes=timeline.recomputes,
        spans=_with_causes(spans, waits),
        waits=waits,
        moves=[Move(move.at - arrived, move.worker, move.cause) for move in timeline.moves],
        decisions=[structs.replace(each.decision, at=each.dispatched - arrived) for each in timeline.attempts],
    )


def unplaced_record(origin: Origin, state: str, now: float, unix_now: float, targets: Targets | None) -> RequestRecord:
    """Returns the record of a request that is still being prepared, or that ended before any worker got it."""
    latency, waits = now - origin.arrived, _since(origin.arrived, origin.waits.until(now))
    return RequestRecord(
        key=key_of(origin),
        request_id=origin.request_id,
        client_request_id=origin.client_request_id,
        state=state,
        arrival_time=unix_now - latency,
        latency=latency,
        missed_targets={"ttft": targets.ttft_seconds} if targets and latency > targets.ttft_seconds else {},
        spans=_with_causes([TimelineSpan("queued", None, 0.0, latency)], waits),
        waits=waits,
    )


def _mean_gap(routed: RoutedRequest) -> float | None:
    timeline, params = routed.timeline, routed.request.params
    gaps = 0 if params.beam_width else timeline.output_tokens / params.n - 1
    if timeline.first_token_at is None or gaps <= 0:
        return None
    return (timeline.last_token_at - timeline.first_token_at) / gaps


def _longest_gap(routed: RoutedRequest, now: float) -> float:
    """Counts a gap that is still growing too, so that a stream that hangs is seen while it does."""
    timeline = routed.timeline
    return max(timeline.longest_gap, now - timeline.last_token_at if timeline.token_times else 0.0)


def _since(arrived: float, waits: list[Wait]) -> list[Wait]:
    return [Wait(wait.awaits, wait.worker, wait.start - arrived, wait.end - arrived) for wait in waits]


def overlap(span: TimelineSpan, wait: Wait) -> float:
    return max(0.0, min(span.end, wait.end) - max(span.start, wait.start))


def _with_causes(spans: list[TimelineSpan], waits: list[Wait]) -> list[TimelineSpan]:
    for span in spans:
        if span.name == "queued":
            within = [(seconds, wait.awaits) for wait in waits if (seconds := overlap(span, wait))]
            span.awaits = max(within)[1] if within else None
    return spans
