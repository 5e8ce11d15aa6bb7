"""Describes a cluster's state: `/cluster_info` for programs, and `/status` for the dashboard and `baton status`."""

import time
from dataclasses import dataclass, field
from typing import Any

import msgspec
import numpy as np

from baton.observe.bottleneck import what_limits
from baton.observe.observer import Observer
from baton.router.admission import RequestSlots
from baton.router.connections import WorkerConnections
from baton.router.events import Event
from baton.router.registry import Session
from baton.router.serving import ServingControl
from baton.router.settings import PHASES, Role, role_name

VERSION = 1  # of `/status`
_DEPARTURES = "lost", "left", "exited", "absent"  # kinds of events
_LISTED_LINKS = 100  # there is one for each pair of workers, each way
_LISTED_PROBLEMS = 20
_SHOWN_COUNTS = (
    *("queued_requests", "used_blocks", "cached_blocks", "total_blocks", "prefix_cache_hits", "prefix_cache_queries"),
    *("crops_encoded", "crop_cache_hits"),
)


@dataclass(eq=False)
class ClusterView:
    connections: WorkerConnections
    observer: Observer
    slots: RequestSlots
    model_name: str
    serving: ServingControl
    _started: float = field(default_factory=time.time)

    @property
    def sessions(self) -> list[Session]:
        return sorted(self.connections.registry.sessions.values(), key=lambda session: session.name)

    def info(self) -> dict[str, Any]:
        lifecycle, sessions = self.connections.lifecycle, self.sessions
        weights_id = lifecycle.versions.current.id
        return {
            "router": {
                **self._router_counts(),
                "refusals": self.observer.refusals[429],
                "bad_frames": self.connections.bad_frames,
                "failed_links": self.connections.registry.links.failed,
            },
            "current_workers": {
                f"{role}_servers": [_worker_info(each, weights_id) for each in sessions if role in each.worker.roles]
                for role in (Role if any(each.worker.is_encoder for each in sessions) else PHASES)
            },
        }

    def status(self, is_open: bool) -> dict[str, Any]:
        registry, lifecycle, now = self.connections.registry, self.connections.lifecycle, time.monotonic()
        events, unix_now = lifecycle.events.newest_first(), time.time()
        workers = self._worker_rows(events, is_open, now)
        problems = [row["problem"] for row in workers if row["problem"]]
        problems += [f"{link['reader']} cannot read KV from {link['source']}" for link in registry.links.failed]
        if obstacle := self._obstacle(is_open):
            state, limit = obstacle
        else:
            state = "degraded" if problems else "ready"
            limit = what_limits(registry, self.observer, bool(problems), now)
        return {
            "version": VERSION,
            "model": self.model_name,
            "started": self._started,
            "time": unix_now,
            "state": state,
            "limit": limit,
            "problems": problems[:_LISTED_PROBLEMS],
            **self._router_counts(),
            "lost_workers": registry.losses,
            "refusals": {str(status): count for status, count in sorted(self.observer.refusals.items())},
            "totals": registry.history.totals(),
            "token_gaps": _percentiles(np.array(lifecycle.latencies.recent_gaps)),
            "workers": workers,
            "links": registry.links.slowest(_LISTED_LINKS),
            "events": [_event_row(event, unix_now - now) for event in events],
        }

    def _router_counts(self) -> dict[str, Any]:
        lifecycle, targets = self.connections.lifecycle, self.connections.lifecycle.targets
        return {
            "open_prompts": self.slots.taken,
            "queued_prompts": lifecycle.queued,
            "paused_prompts": len(lifecycle.paused),
            "failovers": lifecycle.failovers,
            "moves": lifecycle.moves,
            "slo": targets and {"ttft_ms": 1000 * targets.ttft_seconds, "itl_ms": 1000 * targets.itl_seconds},
        }

    def _obstacle(self, is_open: bool) -> tuple[str, str] | None:
        """Returns the state and the sentence of a cluster that runs no new request."""
        if self.serving.is_closed:
            return "stopping", "The cluster is stopping, and refuses new requests."
        if not is_open:
            return "starting", "The cluster is starting, and refuses requests until its workers have joined."
        if self.serving.is_paused:
            return "paused", "An operator has paused the cluster, and new requests wait until it is resumed."
        if not self.connections.lifecycle.open_workers:
            return "unavailable", "No worker takes requests, so new ones are refused and open ones wait."
        if problem := self.serving.weights_problem:
            return "unavailable", f"New requests are refused: {problem}."
        return None

    def _worker_rows(self, events: list[Event], is_open: bool, now: float) -> list[dict[str, Any]]:
        registry = self.connections.registry
        rows = {each.name: _live_row(each) | registry.history.rates(each.name, now)._asdict() for each in self.sessions}
        news = {event.worker: event for event in reversed(events) if event.kind in _DEPARTURES}
        for name in self.connections.members.keys() - rows.keys():
            member = self.connections.members[name]
            is_starting = not registry.history.has_seen(name) and (member.is_added or not is_open) and name not in news
            state = "starting" if is_starting else "drained" if member.is_drained else "absent"
            last = f"; {now - news[name].at:.0f} s ago: {news[name].message}" if name in news else ""
            problem = f"{name} is absent{last}" if state == "absent" else None
            rows[name] = {"name": name, "role": role_name(member.roles), "state": state, "problem": problem}
        return [rows[name] for name in sorted(rows)]


def _live_row(session: Session) -> dict[str, Any]:
    worker, load, is_silent = session.worker, session.load, session.is_silent
    state = "active" if not worker.is_draining else "draining" if load.active_requests else "drained"
    return {
        "name": session.name,
        "role": role_name(worker.roles),
        "state": "silent" if is_silent else state,
        "problem": f"{session.name} has not answered for {session.silent_seconds:.0f} s" if is_silent else None,
        "pid": worker.limits.pid,
        "running_requests": load.active_requests - load.queued_requests,
        "max_batch_size": worker.limits.max_batch_size,
        **{name: getattr(load, name) for name in _SHOWN_COUNTS},
    }


def _worker_info(session: Session, weights_id: str) -> dict[str, Any]:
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


def _event_row(event: Event, to_unix: float) -> dict[str, Any]:
    row = {"number": event.number, "time": event.at + to_unix, "kind": event.kind, "worker": event.worker}
    return row | {"message": event.message, "requests": event.requests, "request_ids": list(event.request_ids)}


def _percentiles(gaps: np.ndarray) -> dict[str, float] | None:
    if not len(gaps):
        return None
    median, p99, longest = np.quantile(gaps, [0.5, 0.99, 1], method="inverted_cdf").tolist()
    return {"count": len(gaps), "median": median, "p99": p99, "longest": longest}
