"""What a chosen layout needs beside its workers: machines, routers, connections and network."""

import math

from msgspec import Struct

from baton.config.launch_keys import MAX_ROUTERS
from baton.planner.deployment import Deployment
from baton.planner.sizing import LayoutChoice
from baton.router.settings import Role

_MOST_ROUTER_LOAD, _MOST_EVENT_LOAD = 0.7, 0.5  # of its one core
# Router CPU for a cache event, and for each worker that a placement compares, from `benchmarks/plan_at_scale.py`.
_CACHE_EVENT_SECONDS, _COMPARISON_SECONDS = 1e-6, 0.5e-6


class Needs(Struct):
    rate: float
    machines: int
    router_cores: float  # for requests and tokens, which routers share out
    cache_events_per_second: float  # each router gets all of them
    cache_event_cores: float
    clusters: int  # that the workers are divided into, so that routers have time for more than those events
    routers: int  # of each
    worker_pairs: int  # that try a link at the start
    handoff_pairs: int
    kv_bytes_per_second: float
    busiest_link_bytes_per_second: float


def needs_of(deployment: Deployment, choice: LayoutChoice, rate: float) -> Needs:
    """Scales the simulated layout's traffic to the chosen layout at this rate."""
    layout, prediction = choice.layout, choice.simulated.best
    assert prediction
    traffic, times = prediction.traffic, rate / len(prediction.trial.requests)
    cores = times * traffic.router_seconds + rate * layout.workers * _COMPARISON_SECONDS
    event_cores = (events := times * traffic.cache_events) * _CACHE_EVENT_SECONDS
    clusters = max(1, math.ceil(event_cores / _MOST_EVENT_LOAD), math.ceil(cores / MAX_ROUTERS / _MOST_EVENT_LOAD))
    clusters = min(clusters, *filter(None, layout.counts.values()))
    spare = _MOST_ROUTER_LOAD - min(_MOST_EVENT_LOAD, event_cores / clusters)
    context, generation = layout.counts[Role.CONTEXT], layout.counts[Role.GENERATION]
    pulled = times * sum(usage.pulled_bytes for usage in traffic.usage.values())
    return Needs(
        rate=rate,
        machines=-(-layout.workers // deployment.workers_per_machine),
        router_cores=cores,
        cache_events_per_second=events,
        cache_event_cores=event_cores,
        clusters=clusters,
        routers=min(MAX_ROUTERS, max(1, math.ceil(cores / clusters / spare))),
        worker_pairs=layout.workers * (layout.workers - 1),
        handoff_pairs=context * generation,
        kv_bytes_per_second=pulled,
        busiest_link_bytes_per_second=pulled / max(1, min(context, generation)),
    )
