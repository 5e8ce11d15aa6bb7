"""Says in one sentence what limits a cluster that is serving."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from baton.observe.explanation import counted
from baton.observe.observer import Observer
from baton.protocol.request import Awaited
from baton.router.lifecycle import Lifecycle
from baton.router.state import RequestStage

_NOTICED_SECONDS = 0.1  # any request waits a moment for something
_OVERLOAD_SECONDS = 5.0
_SATURATED = 0.8  # of a worker's time
_NAMED_WORKERS = 3
_HANDOFF = "handoff"
_LIMITS: dict[str, str] = {
    Awaited.PREPARATION: "The router limits the cluster: it is still reading or tokenizing {requests}",
    Awaited.GRAMMAR: "Compiling grammars limits the cluster, with {requests} waiting for that{where}",
    Awaited.BATCH_SLOT: "Batch slots limit the cluster, with {requests} waiting for one{where} (max_batch_size)",
    Awaited.KV_BLOCKS: "KV memory limits the cluster, with {requests} waiting for blocks{where} (kv_cache_config)",
    Awaited.ADAPTER: "Adapters limit the cluster, with {requests} waiting for one to load{where} (max_loras)",
    Awaited.IMAGES: "Encoding images limits the cluster, with {requests} waiting for that{where}",
    Awaited.TURN: "Prefill limits the cluster, with {requests} waiting behind other prompts{where}",
    Awaited.WORKER: "A lack of workers limits the cluster: none can take {requests}",
    Awaited.CLIENT: "Slow clients limit the cluster, with {requests} paused until they read",
    Awaited.OPERATOR: "An operator's pause holds {requests}",
    _HANDOFF: "Moving KV limits the cluster, with {requests} waiting for a handoff{where}",
}


def what_limits(
    lifecycle: Lifecycle, observer: Observer, workers: list[dict[str, Any]], is_degraded: bool, now: float
) -> str:
    """`workers` are the rows of `/status`."""
    said = _held_by_silence(lifecycle, workers) or _commonest_wait(lifecycle, observer, now)
    said = said or _busiest_worker(lifecycle, workers)
    overload = observer.last_overload
    refusing = overload[1] if overload and now - overload[0] < _OVERLOAD_SECONDS else None
    if refusing:
        return (
            f"{said}; new requests are refused: {refusing}." if said else f"Admission limits the cluster: {refusing}."
        )
    if said:
        return f"{said}."
    count = len(observer.preparing) + sum(1 for _ in lifecycle.live_requests())
    load = f"it has {counted(count, 'open request')}, and no queue" if count else "it is idle"
    if not count and lifecycle.routed_requests:
        load = "only batch jobs are running, and they give way to live requests"
    return f"The cluster is degraded, but {load}." if is_degraded else f"Nothing limits the cluster: {load}."


def _held_by_silence(lifecycle: Lifecycle, workers: list[dict[str, Any]]) -> str | None:
    silent = {row["name"] for row in workers if row["state"] == "silent"}
    held = {worker.peer.name: worker.requests for worker in lifecycle.workers.values() if worker.peer.name in silent}
    if not any(held.values()):
        return None
    name = max(held, key=held.__getitem__)
    return f"{name} limits the cluster: it has stopped answering, and holds {counted(held[name], 'request')}"


def _current_waits(lifecycle: Lifecycle, observer: Observer) -> Iterator[tuple[str, str | None, float]]:
    """Yields what each waiting request awaits, where, and since when."""
    for call in observer.preparing:
        if wait := call.waits.current:
            yield wait.awaits, wait.worker, wait.start
    for routed in lifecycle.live_requests():
        if wait := routed.timeline.waits.current:
            yield wait.awaits, wait.worker, wait.start
        elif routed.stage is RequestStage.HANDING_OVER and not routed.route.tail_tokens:
            yield _HANDOFF, routed.route.generation.peer.name, routed.since


def _commonest_wait(lifecycle: Lifecycle, observer: Observer, now: float) -> str | None:
    places = defaultdict[str, Counter[str | None]](Counter)
    for awaits, worker, since in _current_waits(lifecycle, observer):
        if now - since >= _NOTICED_SECONDS:
            places[awaits][worker] += 1
    if not places:
        return None
    awaits = max(places, key=lambda each: places[each].total())
    names = [name for name, _ in places[awaits].most_common() if name]
    more = f" and {len(names) - _NAMED_WORKERS} more" if len(names) > _NAMED_WORKERS else ""
    where = f" on {', '.join(names[:_NAMED_WORKERS])}{more}" if names else ""
    return _LIMITS[awaits].format(requests=counted(places[awaits].total(), "request"), where=where)


def _busiest_worker(lifecycle: Lifecycle, workers: list[dict[str, Any]]) -> str | None:
    loaded = {worker.peer.name: worker for worker in lifecycle.workers.values() if worker.requests}
    row = max((row for row in workers if row["name"] in loaded), key=lambda row: row["busy"], default=None)
    if row is None or row["busy"] < _SATURATED:
        return None
    worker = loaded[row["name"]]
    phase = "Prefill" if worker.prompts else "Decode"
    load = f"is computing {row['busy']:.0%} of the time, for {counted(worker.requests, 'request')}"
    return f"{phase} speed limits the cluster: {row['name']} {load}, and nothing is queued"
