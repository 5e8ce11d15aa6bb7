"""Says in one sentence what limits a cluster that is serving."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from baton.observe.explanation import counted
from baton.observe.observer import Observer
from baton.protocol.request import Awaited
from baton.router.lifecycle import Lifecycle
from baton.router.registry import Session, WorkerRegistry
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


def what_limits(registry: WorkerRegistry, observer: Observer, is_degraded: bool, now: float) -> str:
    said = _held_by_silence(registry) or _commonest_wait(registry, observer, now) or _busiest_worker(registry, now)
    if observer.last_overload and (ago := now - observer.last_overload[0]) < _OVERLOAD_SECONDS:
        refused = f'refused a request {ago:.0f} s ago, saying "{observer.last_overload[1]}"'
        return f"{said}; the router {refused}." if said else f"Admission limited the cluster: it {refused}."
    if said:
        return f"{said}."
    own = len(observer.preparing) + sum(1 for _ in registry.lifecycle.live_requests())
    if count := own + sum(map(_of_other_routers, registry.sessions.values())):
        load = f"it has {counted(count, 'open request')}, and no queue"
    elif registry.lifecycle.routed_requests:
        load = "only batch jobs are running, and they give way to live requests"
    else:
        load = "it is idle"
    if is_degraded:
        return f"The cluster is degraded, but that holds up no request: {load}."
    return f"Nothing limits the cluster: {load}."


def _of_other_routers(session: Session) -> int:
    return 0 if session.is_silent else session.other_requests


def _held_by_silence(registry: WorkerRegistry) -> str | None:
    waits = (routed.timeline.waits.current for routed in registry.lifecycle.live_requests())
    held = Counter(wait.worker for wait in waits if wait and wait.awaits is Awaited.SILENT_WORKER)
    if not held:
        return None
    ((name, count),) = held.most_common(1)
    return f"{name} limits the cluster: it has stopped answering, and holds up {counted(count, 'request')}"


def _current_waits(lifecycle: Lifecycle, observer: Observer) -> Iterator[tuple[str, str | None, float]]:
    """Yields what each waiting request awaits, where, and since when."""
    for call in observer.preparing:
        if wait := call.waits.current:
            yield wait.awaits, wait.worker, wait.start
    for routed in lifecycle.live_requests():
        wait, is_prefilled = routed.timeline.waits.current, routed.stage is RequestStage.HANDING_OVER
        if wait and not (is_prefilled and wait.awaits is Awaited.TURN):  # that is only the rest of a step
            yield wait.awaits, wait.worker, wait.start
        elif is_prefilled and not (wait or routed.route.tail_tokens):
            yield _HANDOFF, routed.route.generation.peer.name, routed.since


def _commonest_wait(registry: WorkerRegistry, observer: Observer, now: float) -> str | None:
    places = defaultdict[str, Counter[str | None]](Counter)
    for awaits, worker, since in _current_waits(registry.lifecycle, observer):
        if now - since >= _NOTICED_SECONDS:
            places[awaits][worker] += 1
    for session in filter(_of_other_routers, registry.sessions.values()):
        for awaits, count in session.live_requests.items():
            if awaits and (awaits != Awaited.TURN or count > 1):  # a lone one may have only just come
                places[awaits][session.name] = count
    if not places:
        return None
    awaits = max(places, key=lambda each: places[each].total())
    names = [name for name, _ in places[awaits].most_common() if name]
    more = f" and {len(names) - _NAMED_WORKERS} more" if len(names) > _NAMED_WORKERS else ""
    where = f" on {', '.join(names[:_NAMED_WORKERS])}{more}" if names else ""
    return _LIMITS[awaits].format(requests=counted(places[awaits].total(), "request"), where=where)


def _busiest_worker(registry: WorkerRegistry, now: float) -> str | None:
    counts = {each.name: each.worker.requests + _of_other_routers(each) for each in registry.sessions.values()}
    rates = {name: registry.history.rates(name, now) for name, count in counts.items() if count}
    name = max(rates, key=lambda each: rates[each].busy, default=None)
    if name is None or rates[name].busy < _SATURATED:
        return None
    prompt_rate, output_rate, busy = rates[name]
    work = f"{prompt_rate:,.0f} prompt and {output_rate:,.0f} output tokens/s for {counted(counts[name], 'request')}"
    return f"The speed of {name} limits the cluster: it computes {busy:.0%} of the time, at {work}"
