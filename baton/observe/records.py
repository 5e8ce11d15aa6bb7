"""A request's statistics, as `/perf_metrics` and `/request_stats` give them."""

from itertools import takewhile

from msgspec import Struct, structs

from baton.router.state import RequestStage, RoutedRequest
from baton.router.timeline import Decision, TimelineSpan


class RequestRecord(Struct, gc=False):
    request_id: str
    state: str  # its stage, or how it ended
    error: str | None
    arrival_time: float  # Unix time, by the router's clock
    ctx_server: str | None  # the worker that last prefilled it
    gen_server: str | None
    prompt_tokens: int
    cached_tokens: int
    cached_tokens_by_tier: dict[str, int]  # pool, host, disk or peer
    output_tokens: int
    draft_tokens: int
    accepted_draft_tokens: int
    time_to_first_token: float | None
    time_per_output_token: float | None
    latency: float
    transfer_bytes: int
    transfer_seconds: float
    attempts: int
    failovers: int
    recomputes: int
    spans: list[TimelineSpan]  # in seconds after the request's arrival
    decisions: list[Decision]  # likewise

    @property
    def queue_time(self) -> float:
        """The seconds from its arrival to its first step, which include any load of a cached prefix."""
        waits = takewhile(lambda span: span.name in ("queued", "load"), self.spans)
        return max((span.end for span in waits), default=0.0)


def record_of(routed: RoutedRequest, now: float, unix_now: float) -> RequestRecord:
    timeline, request = routed.timeline, routed.request
    arrived, first = timeline.origin.arrived, timeline.first_token_at
    last = timeline.attempts[-1] if timeline.attempts else None
    gaps = 0 if request.params.beam_width else timeline.output_tokens / request.params.n - 1
    return RequestRecord(
        request_id=timeline.origin.request_id or request.id,
        state=timeline.outcome if routed.stage is RequestStage.ENDED else routed.stage.name.lower(),
        error=timeline.error,
        arrival_time=unix_now - (now - arrived),
        ctx_server=(last.context or last.generation) if last else None,
        gen_server=last.generation if last else None,
        prompt_tokens=request.source_tokens or len(request.prompt),
        cached_tokens=timeline.cached_tokens,
        cached_tokens_by_tier=timeline.cached_tokens_by_tier,
        output_tokens=timeline.output_tokens,
        draft_tokens=timeline.draft_tokens,
        accepted_draft_tokens=timeline.accepted_draft_tokens,
        time_to_first_token=None if first is None else first - arrived,
        time_per_output_token=(timeline.last_token_at - first) / gaps if first is not None and gaps > 0 else None,
        latency=now - arrived,
        transfer_bytes=timeline.transfer_bytes,
        transfer_seconds=timeline.transfer_seconds,
        attempts=routed.attempt,
        failovers=timeline.failovers,
        recomputes=timeline.recomputes,
        spans=[TimelineSpan(s.name, s.worker, s.start - arrived, s.end - arrived) for s in timeline.spans(now)],
        decisions=[structs.replace(each.decision, at=each.dispatched - arrived) for each in timeline.attempts],
    )
