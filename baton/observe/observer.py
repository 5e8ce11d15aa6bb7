"""Records each request that ends, for the statistics, the dashboard and the tracer."""

import contextlib
import time
from collections import Counter, deque
from collections.abc import Iterator
from typing import TYPE_CHECKING

from baton.observe.calls import CLIENT_CLOSED, HttpCall
from baton.observe.records import RequestRecord, record_of, unplaced_record
from baton.observe.request_log import RequestLog
from baton.protocol.histogram import Histogram
from baton.protocol.request import Awaited
from baton.router.lifecycle import Lifecycle, LifecycleListener
from baton.router.settings import Observing
from baton.router.state import RoutedRequest

if TYPE_CHECKING:
    from baton.observe.tracing import Tracer


class Observer(LifecycleListener):
    def __init__(self, settings: Observing, model_name: str, lifecycle: Lifecycle) -> None:
        self.recent: deque[RequestRecord] = deque(maxlen=settings.recent_requests)
        self.unplaced: deque[RequestRecord] = deque(maxlen=settings.recent_requests)  # so a flood pushes out no other
        self.outcomes: Counter[str] = Counter()
        self.refusals: Counter[int] = Counter()  # by HTTP status
        self.last_overload: tuple[float, str] | None = None  # when a request last got a 429, and why
        self.latencies, self.queue_times = Histogram(), Histogram()
        self.prompt_tokens = self.cached_tokens = self.output_tokens = 0
        self.request_log = RequestLog(settings.request_log) if settings.request_log else None
        self._lifecycle = lifecycle
        self._open_calls: dict[HttpCall, None] = {}
        self._tracer: Tracer | None = None
        if settings.traces_endpoint:
            from baton.observe import tracing  # the SDK takes time to load

            self._tracer = tracing.Tracer(settings.traces_endpoint, settings.traces_protocol, model_name)

    @property
    def preparing(self) -> list[HttpCall]:
        """The live requests that the router has read, and not yet submitted."""
        return [call for call in self._open_calls if not (call.prompts or call.is_batch)]

    @contextlib.contextmanager
    def answering(self, call: HttpCall) -> Iterator[None]:
        call.arrived, self._open_calls[call] = time.monotonic(), None
        call.waits.begin(Awaited.PREPARATION, None, call.arrived)
        try:
            yield
        finally:
            del self._open_calls[call]

    def on_end(self, routed: RoutedRequest, now: float) -> None:
        record, origin = record_of(routed, now, time.time(), self._lifecycle.targets), routed.timeline.origin
        self.outcomes[record.state] += 1
        self.output_tokens += record.output_tokens
        if record.output_tokens:
            self.prompt_tokens += record.prompt_tokens
            self.cached_tokens += record.cached_tokens
        if not routed.request.is_batch:  # a job would bury the live requests, whose latencies are what matters
            self._note_latencies(record)
        if self._tracer:
            self._tracer.add(record, routed.request.params, origin.trace_headers)
        if isinstance(origin, HttpCall):
            origin.records.append(record)

    def on_answered(self, call: HttpCall) -> None:
        """Gives a request's records its HTTP status, which is known only after they have ended."""
        records, now = call.records, time.monotonic()
        if not (call.prompts or call.is_batch):
            records = [unplaced_record(call, call.outcome, now, time.time(), self._lifecycle.targets)]
            self.unplaced += records
        for record in records:
            record.status = call.status
            if call.status != CLIENT_CLOSED:
                record.error = record.error or call.cause
        if call.status == 429 and call.cause and not call.is_batch:
            self.last_overload = now, call.cause

    def _note_latencies(self, record: RequestRecord) -> None:
        self.recent.append(record)
        if record.output_tokens:
            self.queue_times.add(record.queue_time)
        if record.state in ("stop", "length"):
            self.latencies.add(record.latency)

    def close(self) -> None:
        """Flushes the request log and the traces, blocking for a few seconds at most."""
        for part in (self.request_log, self._tracer):
            if part:
                part.close()
