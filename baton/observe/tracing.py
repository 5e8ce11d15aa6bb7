"""Sends each request's timeline to an OpenTelemetry collector. Spans are made once it has ended, so no token waits."""

import os
import threading
from urllib.parse import urlsplit

from opentelemetry.context import Context
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace import SpanKind, StatusCode, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from baton import __version__
from baton.observe.records import RequestRecord
from baton.protocol.request import Sampling

_CLOSE_SECONDS = 3.0  # a collector that is down must not hold up the exit


def _exporter(endpoint: str, protocol: str) -> SpanExporter:
    url = urlsplit(endpoint)
    is_secure = url.scheme in ("https", "grpcs")
    if protocol == "grpc":
        os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")  # a launcher forks only to start another program
        from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter as OverGrpc

        return OverGrpc(url.netloc, insecure=not is_secure)
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter as OverHttp

    path = url.path if url.path.strip("/") else "/v1/traces"
    return OverHttp(url._replace(scheme="https" if is_secure else "http", path=path).geturl())


class Tracer:
    def __init__(self, endpoint: str, protocol: str, model_name: str) -> None:
        service = {"service.name": os.environ.get("OTEL_SERVICE_NAME") or "baton", "service.version": __version__}
        self._provider = TracerProvider(resource=Resource.create(service), shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(_exporter(endpoint, protocol)))
        self._tracer = self._provider.get_tracer("baton", __version__)
        self._propagator = TraceContextTextMapPropagator()
        self._model_name = model_name

    def add(self, record: RequestRecord, params: Sampling, headers: dict[str, str]) -> None:
        arrived_ns = int(record.arrival_time * 1e9)

        def at(seconds: float) -> int:
            return arrived_ns + int(seconds * 1e9)

        parent = self._propagator.extract(headers, Context())
        root = self._tracer.start_span("llm_request", parent, SpanKind.SERVER, start_time=arrived_ns)
        if not root.is_recording():
            return
        root.set_attributes(self._attributes(record, params))
        if record.error:
            root.set_status(StatusCode.ERROR, record.error)
        inside = set_span_in_context(root)
        for span in record.spans:
            known = {"baton.worker": span.worker, "baton.awaits": span.awaits}
            attributes = {key: str(value) for key, value in known.items() if value}
            child = self._tracer.start_span(span.name, inside, attributes=attributes, start_time=at(span.start))
            child.end(at(span.end))
        root.end(at(record.latency))

    def close(self) -> None:
        flushing = threading.Thread(target=self._provider.shutdown, daemon=True)
        flushing.start()
        flushing.join(_CLOSE_SECONDS)

    def _attributes(self, record: RequestRecord, params: Sampling) -> dict[str, str | int | float]:
        attributes: dict[str, str | int | float | None] = {
            "gen_ai.request.id": record.request_id,
            "gen_ai.request.max_tokens": params.max_tokens,
            "gen_ai.request.temperature": params.temperature,
            "gen_ai.request.top_p": params.top_p,
            "gen_ai.request.n": params.n,
            "gen_ai.response.model": self._model_name,
            "gen_ai.usage.prompt_tokens": record.prompt_tokens,
            "gen_ai.usage.completion_tokens": record.output_tokens,
            "gen_ai.latency.time_in_queue": record.queue_time if record.spans else None,
            "gen_ai.latency.time_to_first_token": record.time_to_first_token,
            "gen_ai.latency.e2e": record.latency,
            "baton.outcome": record.state,
            "baton.cached_tokens": record.cached_tokens,
            **{f"baton.cached_tokens.{tier}": count for tier, count in record.cached_tokens_by_tier.items()},
            "baton.transfer_bytes": record.transfer_bytes,
            "baton.failovers": record.failovers,
        }
        return {key: value for key, value in attributes.items() if value is not None}
