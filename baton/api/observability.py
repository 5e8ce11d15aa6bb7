"""The routes that show what a router and its workers are doing."""

import asyncio
import re
import time
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice
from typing import Any

import msgspec
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.routing import Route

from baton.api.adapters import load_adapters
from baton.api.dashboard import page_routes
from baton.errors import RequestError
from baton.observe.prometheus import MetricsSnapshot
from baton.observe.records import RequestRecord, record_of
from baton.observe.search import FILTERS, Query, find_requests
from baton.observe.status import ClusterView
from baton.protocol import messages as m
from baton.router.timeline import WorkerClock

METRICS_PATHS = "/metrics", "/prometheus/metrics"  # the second is TensorRT-LLM's
MAX_ROWS = 10_000  # of one answer, which the router's loop has to make
MAX_MATCHES = 1000
_USUAL_ITERATIONS, _USUAL_REQUESTS, _USUAL_MATCHES = 100, 1000, 20


def _limit(http: HttpRequest, default: int, most: int = MAX_ROWS) -> int:
    text = http.query_params.get("limit", str(default))
    if not (re.fullmatch(r"[0-9]{1,5}", text) and 0 < int(text) <= most):
        raise RequestError(f"limit must be a whole number from 1 to {most}", "limit")
    return int(text)


def _as_json(value: Any) -> Response:
    return Response(msgspec.json.encode(value), media_type="application/json")


def _spellings(request_id: str) -> set[str]:
    """An answer's `id` is its request's id after a prefix, and users look for either."""
    return {request_id, *(request_id.removeprefix(adapter.id_prefix) for adapter in load_adapters().values())}


@dataclass(eq=False)
class ObservingRoutes:
    view: ClusterView

    def routes(self) -> list[Route]:
        return [
            *(Route(path, self._metrics) for path in METRICS_PATHS),
            Route("/requests", self._requests),
            Route("/perf_metrics", self._perf_metrics),
            Route("/request_stats", self._request_stats),
            Route("/iteration_stats", self._iteration_stats),
            *page_routes(),
        ]

    async def snapshot(self) -> MetricsSnapshot:
        view = self.view
        await view.connections.refresh_loads()
        return MetricsSnapshot(view.connections, view.observer, view.slots, view.model_name, view.serving.is_paused)

    async def _metrics(self, _: HttpRequest) -> Response:
        snapshot = await self.snapshot()
        return Response(await asyncio.to_thread(generate_latest, snapshot), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    async def _requests(self, http: HttpRequest) -> Response:
        if (show := http.query_params.get("show", "all")) not in FILTERS:
            raise RequestError(f"show must be one of {', '.join(FILTERS)}", "show")
        text = http.query_params.get("search", "").strip().lower()
        texts = frozenset(filter(None, _spellings(text))) or frozenset([""])
        query = Query(texts, show, http.query_params.get("key"), _limit(http, _USUAL_MATCHES, MAX_MATCHES))
        return _as_json(find_requests(self.view.connections.lifecycle, self.view.observer, query))

    async def _perf_metrics(self, http: HttpRequest) -> Response:
        records: Iterable[RequestRecord] = reversed(self.view.observer.recent)
        if wanted := http.query_params.get("request_id"):
            names = _spellings(wanted)
            records = (each for each in records if each.request_id in names or each.client_request_id == wanted)
        return _as_json(list(islice(records, _limit(http, MAX_ROWS)))[::-1])

    async def _request_stats(self, http: HttpRequest) -> Response:
        lifecycle, now, unix_now = self.view.connections.lifecycle, time.monotonic(), time.time()
        by_age = sorted(lifecycle.live_requests(), key=lambda routed: routed.timeline.origin.arrived)
        oldest = by_age[: _limit(http, _USUAL_REQUESTS)]
        return _as_json([record_of(routed, now, unix_now, lifecycle.targets) for routed in oldest])

    async def _iteration_stats(self, http: HttpRequest) -> Response:
        count = _limit(http, _USUAL_ITERATIONS)
        count = min(count, m.MAX_ITERATIONS, max(1, MAX_ROWS // max(1, len(self.view.connections.registry.sessions))))
        await self.view.connections.refresh_loads(count)
        to_unix = time.time() - time.monotonic()

        def shown(step: m.Iteration, clock: WorkerClock) -> dict[str, Any]:
            return msgspec.structs.asdict(step) | {"timestamp": clock.ours(step.timestamp) + to_unix}

        return _as_json({s.name: [shown(step, s.clock) for step in s.iterations[-count:]] for s in self.view.sessions})
