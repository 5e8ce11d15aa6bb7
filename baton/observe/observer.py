"""Records each request that ends, for the statistics, the log and the tracer, and describes the cluster's state."""

import logging
import time
from collections import Counter, deque
from typing import TYPE_CHECKING, Any

import msgspec
from starlette.types import Scope

from baton.errors import printable
from baton.observe.records import RequestRecord, record_of
from baton.observe.request_log import RequestLog
from baton.protocol.histogram import Histogram
from baton.protocol.request import POOL
from baton.router.admission import RequestSlots
from baton.router.connections import WorkerConnections
from baton.router.lifecycle import LifecycleListener
from baton.router.registry import Session
from baton.router.settings import PHASES, Observing, Role
from baton.router.state import RoutedRequest
from baton.router.timeline import Origin

if TYPE_CHECKING:
    from baton.observe.tracing import Tracer

_log = logging.getLogger(__name__)
_TRACE_HEADERS = (b"traceparent", b"tracestate")


class Observer(LifecycleListener):
    def __init__(self, settings: Observing, model_name: str) -> None:
        self.recent: deque[RequestRecord] = deque(maxlen=settings.recent_requests)
        self.outcomes: Counter[str] = Counter()
        self.refusals: Counter[int] = Counter()  # by HTTP status
        self.latencies, self.queue_times = Histogram(), Histogram()
        self.prompt_tokens = self.cached_tokens = self.output_tokens = 0
        self.request_log = RequestLog(settings.request_log) if settings.request_log else None
        self._last_failure: tuple[Origin, str] | None = None
        self._tracer: Tracer | None = None
        if settings.traces_endpoint:
            from baton.observe import tracing  # the SDK takes time to load

            self._tracer = tracing.Tracer(settings.traces_endpoint, settings.traces_protocol, model_name)
        logging.getLogger("baton").setLevel(settings.log_level.upper())

    def origin(self, scope: Scope, arrived: float, request_id: str) -> Origin:
        headers = scope["headers"] if self._tracer else ()
        tracing = {name.decode(): value.decode("latin-1") for name, value in headers if name in _TRACE_HEADERS}
        return Origin(arrived, request_id, tracing)

    def on_end(self, routed: RoutedRequest, now: float) -> None:
        record = record_of(routed, now, time.time())
        self.outcomes[record.state] += 1
        self.output_tokens += record.output_tokens
        if record.output_tokens:
            self.prompt_tokens += record.prompt_tokens
            self.cached_tokens += record.cached_tokens
        if not routed.request.is_batch:  # a job would bury the live requests, whose latencies are what matters
            self._note_latencies(record)
        if self._tracer:
            self._tracer.add(record, routed.request.params, routed.timeline.origin.trace_headers)
        if record.error and not routed.request.is_batch:  # its job tries again, or keeps the error
            # The prompts of one HTTP request share their origin, and fail together.
            if self._last_failure != (failure := (routed.timeline.origin, record.error)):
                _log.warning("request %s failed: %s", printable(record.request_id), printable(record.error))
            self._last_failure = failure
        elif _log.isEnabledFor(logging.INFO):
            _log.info("request %s ended (%s): %s", printable(record.request_id), record.state, _in_words(record))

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


def _in_words(record: RequestRecord) -> str:
    workers = " then ".join(dict.fromkeys(filter(None, (record.ctx_server, record.gen_server)))) or "no worker"
    first = "" if record.time_to_first_token is None else f", the first after {record.time_to_first_token:.3f} s"
    tiers = "".join(f", {count} from {tier}" for tier, count in record.cached_tokens_by_tier.items() if tier != POOL)
    return (
        f"{record.prompt_tokens} prompt tokens ({record.cached_tokens} cached{tiers}), "
        f"{record.output_tokens} output tokens "
        f"in {record.latency:.3f} s{first}, on {workers}"
    )


def cluster_info(connections: WorkerConnections, observer: Observer, slots: RequestSlots) -> dict[str, Any]:
    lifecycle, targets = connections.lifecycle, connections.lifecycle.targets
    weights_id = lifecycle.versions.current.id
    sessions = sorted(connections.registry.sessions.values(), key=lambda session: session.name)
    return {
        "router": {
            "open_prompts": slots.taken,
            "queued_prompts": lifecycle.queued,
            "paused_prompts": len(lifecycle.paused),
            "failovers": lifecycle.failovers,
            "moves": lifecycle.moves,
            "slo": targets and {"ttft_ms": 1000 * targets.ttft_seconds, "itl_ms": 1000 * targets.itl_seconds},
            "refusals": observer.refusals[429],
            "bad_frames": connections.bad_frames,
            "failed_links": connections.registry.links.failed,
        },
        "current_workers": {
            f"{role}_servers": [_worker(each, weights_id) for each in sessions if role in each.worker.roles]
            for role in (Role if any(each.worker.is_encoder for each in sessions) else PHASES)
        },
    }


def _worker(session: Session, weights_id: str) -> dict[str, Any]:
    worker = session.worker
    return {
        "name": session.name,
        "host": worker.peer.host,
        "port": worker.peer.port,
        "pid": worker.limits.pid,
        "transport": worker.limits.transport,
        "numerics_id": worker.limits.numerics_id_for(weights_id),
        "adapters": len(worker.adapters),
        "is_encrypted": worker.peer.is_encrypted,
        "is_draining": worker.is_draining,
        "max_batch_size": worker.limits.max_batch_size,
        **msgspec.to_builtins(session.load),
    }
