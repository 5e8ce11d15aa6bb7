"""The routes that show what a router and its workers are doing."""

import asyncio
import base64
import hashlib
import re
import time
from dataclasses import dataclass
from importlib import resources
from itertools import chain, islice
from typing import Any

import msgspec
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.requests import Request as HttpRequest
from starlette.responses import HTMLResponse, Response
from starlette.routing import Route

from baton.api.adapters import load_adapters
from baton.errors import RequestError
from baton.observe.observer import Observer
from baton.observe.prometheus import MetricsSnapshot
from baton.observe.records import record_of
from baton.protocol import messages as m
from baton.router.admission import RequestSlots
from baton.router.connections import WorkerConnections
from baton.router.serving import ServingControl
from baton.router.timeline import WorkerClock

PAGE_PATHS = "/", "/dashboard"  # the page holds no data, and asks for the API key itself
METRICS_PATHS = "/metrics", "/prometheus/metrics"  # the second is TensorRT-LLM's
MAX_ROWS = 10_000  # of one answer, which the router's loop has to make
_USUAL_ITERATIONS, _USUAL_REQUESTS = 100, 1000


def _limit(http: HttpRequest, default: int) -> int:
    text = http.query_params.get("limit", str(default))
    if not (re.fullmatch(r"[0-9]{1,5}", text) and 0 < int(text) <= MAX_ROWS):
        raise RequestError(f"limit must be a whole number from 1 to {MAX_ROWS}", "limit")
    return int(text)


def _as_json(value: Any) -> Response:
    return Response(msgspec.json.encode(value), media_type="application/json")


def _dashboard() -> tuple[str, dict[str, str]]:
    """Returns the page, with its style and script inlined, and headers that let nothing else in it run or load."""
    folder, hashes = resources.files("baton.observe") / "dashboard", {}
    page = (folder / "page.html").read_text("utf-8")
    for tag, name in (("style", "page.css"), ("script", "page.js")):
        text = (folder / name).read_text("utf-8")
        page = page.replace(f"<{tag}></{tag}>", f"<{tag}>{text}</{tag}>")
        hashes[tag] = f"{tag}-src 'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
    rest = "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    return page, {"Content-Security-Policy": f"default-src 'none'; {'; '.join(hashes.values())}; {rest}"}


def page_routes(has_several_models: bool = False) -> list[Route]:
    page, headers = _dashboard()
    if has_several_models:
        page = page.replace("<body>", "<body data-several-models>")
    return [Route(path, lambda _: HTMLResponse(page, headers=headers)) for path in PAGE_PATHS]


@dataclass(eq=False)
class ObservingRoutes:
    connections: WorkerConnections
    observer: Observer
    slots: RequestSlots
    model_name: str
    serving: ServingControl

    def routes(self) -> list[Route]:
        return [
            *(Route(path, self._metrics) for path in METRICS_PATHS),
            Route("/perf_metrics", self._perf_metrics),
            Route("/request_stats", self._request_stats),
            Route("/iteration_stats", self._iteration_stats),
            *page_routes(),
        ]

    async def snapshot(self) -> MetricsSnapshot:
        await self.connections.refresh_loads()
        return MetricsSnapshot(self.connections, self.observer, self.slots, self.model_name, self.serving.is_paused)

    async def _metrics(self, _: HttpRequest) -> Response:
        snapshot = await self.snapshot()
        return Response(await asyncio.to_thread(generate_latest, snapshot), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    async def _perf_metrics(self, http: HttpRequest) -> Response:
        wanted = http.query_params.get("request_id")
        names = wanted and {wanted, *(wanted.removeprefix(adapter.id_prefix) for adapter in load_adapters().values())}
        records = (record for record in reversed(self.observer.recent) if not names or record.request_id in names)
        return _as_json(list(islice(records, _limit(http, MAX_ROWS)))[::-1])

    async def _request_stats(self, http: HttpRequest) -> Response:
        lifecycle, now, unix_now = self.connections.lifecycle, time.monotonic(), time.time()
        routed_requests = chain(lifecycle.routed_requests.values(), lifecycle.waiting, lifecycle.paused)
        live = (routed for routed in routed_requests if not routed.request.is_batch)
        by_age = sorted(live, key=lambda routed: routed.timeline.origin.arrived)
        return _as_json([record_of(routed, now, unix_now) for routed in by_age[: _limit(http, _USUAL_REQUESTS)]])

    async def _iteration_stats(self, http: HttpRequest) -> Response:
        count = _limit(http, _USUAL_ITERATIONS)
        count = min(count, m.MAX_ITERATIONS, max(1, MAX_ROWS // max(1, len(self.connections.registry.sessions))))
        await self.connections.refresh_loads(count)
        sessions = sorted(self.connections.registry.sessions.values(), key=lambda session: session.name)
        to_unix = time.time() - time.monotonic()

        def shown(step: m.Iteration, clock: WorkerClock) -> dict[str, Any]:
            return msgspec.structs.asdict(step) | {"timestamp": clock.ours(step.timestamp) + to_unix}

        return _as_json({s.name: [shown(step, s.clock) for step in s.iterations[-count:]] for s in sessions})
