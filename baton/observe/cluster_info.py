"""A router and its workers, as `/cluster_info` gives them."""

from typing import Any

import msgspec

from baton.observe.observer import Observer
from baton.router.connections import WorkerConnections
from baton.router.registry import Session
from baton.router.request_slots import RequestSlots
from baton.router.settings import Role


def cluster_info(connections: WorkerConnections, observer: Observer, slots: RequestSlots) -> dict[str, Any]:
    lifecycle = connections.lifecycle
    sessions = sorted(connections.registry.sessions.values(), key=lambda session: session.name)
    return {
        "router": {
            "open_prompts": slots.taken,
            "queued_prompts": lifecycle.queued,
            "paused_prompts": len(lifecycle.paused),
            "failovers": lifecycle.failovers,
            "moves": lifecycle.moves,
            "refusals": observer.refusals[429],
            "bad_frames": connections.bad_frames,
            "failed_links": connections.registry.links.failed,
        },
        "current_workers": {
            f"{role}_servers": [_worker(each) for each in sessions if role in each.worker.roles] for role in Role
        },
    }


def _worker(session: Session) -> dict[str, Any]:
    worker = session.worker
    return {
        "name": session.name,
        "host": worker.peer.host,
        "port": worker.peer.port,
        "pid": worker.limits.pid,
        "transport": worker.limits.transport,
        "numerics_id": worker.limits.numerics_id,
        "is_encrypted": worker.peer.is_encrypted,
        "is_draining": worker.is_draining,
        "max_batch_size": worker.limits.max_batch_size,
        **msgspec.structs.asdict(session.load),
    }
