"""The metrics of a router and its workers, read at each scrape from the counts that are kept anyway."""

import itertools
from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily as Counter
from prometheus_client.core import GaugeMetricFamily as Gauge
from prometheus_client.core import HistogramMetricFamily as Buckets
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from baton.observe.observer import Observer
from baton.protocol.histogram import BOUNDS_SECONDS
from baton.router.admission import RequestSlots
from baton.router.connections import WorkerConnections
from baton.router.settings import ROLE_NAMES, role_name

MAX_EXPERT_SERIES = 1 << 15  # about 4 MB of a scrape
_OUTCOMES = ("stop", "length", "cancelled", "timeout", "error")
_BOUNDS = [*map(str, BOUNDS_SECONDS), "+Inf"]
# By metric name: the field of `Load`, and the help text.
_WORKER_GAUGES = {
    "num_requests_waiting": ("queued_requests", "Requests that wait for a batch slot or for KV blocks."),
    "num_requests_active": ("active_requests", "Requests that are waiting, running or under lease."),
    "kv_cache_used_blocks": ("used_blocks", "KV blocks that live requests have reserved."),
    "kv_cache_cached_blocks": ("cached_blocks", "KV blocks in the prefix cache."),
    "kv_cache_max_blocks": ("total_blocks", "The size of the KV pool."),
}
_WORKER_COUNTERS = {
    "prompt_tokens": ("prompt_tokens_computed", "Prompt tokens computed."),
    "generation_tokens": ("tokens_generated", "Tokens generated."),
    "prefix_cache_queries": ("prefix_cache_queries", "Tokens looked up in the prefix cache."),
    "prefix_cache_hits": ("prefix_cache_hits", "Tokens found in the prefix cache."),
    "kv_transfer_bytes": ("bytes_received", "Bytes of KV received from other workers."),
    "recomputes": ("recomputed_requests", "Handoffs that failed, and were computed again."),
    "preemptions": ("pauses", "Requests preempted for want of KV blocks."),
    "spec_decode_num_draft_tokens": ("draft_tokens", "Draft tokens verified."),
    "spec_decode_num_accepted_tokens": ("accepted_draft_tokens", "Draft tokens accepted."),
    "image_crops_encoded": ("crops_encoded", "Crops of images that the worker's own vision tower has encoded."),
    "image_crops_received": ("crops_received", "Crops of images whose embeddings came from an encoder worker."),
    "image_crop_cache_hits": ("crop_cache_hits", "Crops of images whose embeddings were at hand, or under way."),
    "image_pixel_bytes": ("pixel_bytes_received", "Bytes of pixels received from routers."),
    "lora_loads": ("adapter_loads", "LoRA adapters loaded into a slot."),
    "bad_frames": ("bad_frames", "Frames dropped."),
}
# By the field of `SourceLoad`: the metric's kind, and the help text.
_TIER_METRICS = {
    "hit_tokens": (Counter, "Cached tokens, by where they were found."),
    "loaded_bytes": (Counter, "Bytes of cached KV loaded into the pool."),
    "saved_blocks": (Counter, "Blocks saved in a tier."),
    "skipped_blocks": (Counter, "Blocks that were evicted, or met a fault, before they were saved."),
    "used_bytes": (Gauge, "Bytes of a tier that this worker can load."),
    "max_bytes": (Gauge, "The size of a tier."),
}
_WORKER_RATIOS = {
    "kv_cache_utilization": ("used_blocks", "total_blocks", "The share of the KV pool that is reserved."),
    "kv_cache_hit_rate": ("prefix_cache_hits", "prefix_cache_queries", "Hits over queries, since the start."),
    "spec_decode_acceptance_rate": ("accepted_draft_tokens", "draft_tokens", "Accepted over drafted, since the start."),
}
# By metric name: the field of `Timings`, and the help text.
_WORKER_HISTOGRAMS = {
    "time_to_first_token_seconds": ("first_token", "From a prompt's arrival at the worker to its first token."),
    "queue_time_seconds": ("queue", "From a prompt's arrival at the worker to its first step."),
    "iteration_seconds": ("iteration", "The length of a step, which is the gap between a stream's tokens."),
    "kv_transfer_seconds": ("transfer", "The time for which a handoff had reads under way."),
}


def _expert_tokens(loads: dict[str, dict[int, list[int]]]) -> Iterator[tuple[tuple[str, str, str], int]]:
    """Yields the labels and the count of each series. Where there would be too many, the layers are added up."""
    is_by_layer = sum(len(counts) for load in loads.values() for counts in load.values()) <= MAX_EXPERT_SERIES
    for worker, load in loads.items():
        rows = load.items() if is_by_layer else [("all", list(map(sum, zip(*load.values(), strict=True))))]
        for layer, counts in rows:
            yield from (((worker, str(layer), str(expert)), count) for expert, count in enumerate(counts))


class MetricsSnapshot(Collector):
    """The metrics at one moment. Make it on the router's loop; `collect`, the slow part, may run on another thread."""

    def __init__(
        self, connections: WorkerConnections, observer: Observer, slots: RequestSlots, model_name: str, is_paused: bool
    ) -> None:
        self._model_name, self._is_paused = model_name, is_paused
        sessions = sorted(connections.registry.sessions.values(), key=lambda session: session.name)
        self._loads = {(each.name,): each.load for each in sessions}
        self._timings = {(each.name,): each.timings for each in sessions if each.timings}
        self._expert_loads = {each.name: each.expert_load for each in sessions}
        self._own = [*self._request_metrics(connections, observer), *self._router_metrics(connections, observer, slots)]
        info = {(s.name, role_name(s.worker.roles), str(s.worker.is_draining).lower()): 1 for s in sessions}
        self._own.append(self._family(Gauge, "worker_info", "Always 1.", ["worker", "role", "is_draining"], info))

    def collect(self) -> Iterator[Metric]:
        yield from self._own
        for kind, table in (Gauge, _WORKER_GAUGES), (Counter, _WORKER_COUNTERS):
            for name, (key, meaning) in table.items():
                values = {worker: getattr(load, key) for worker, load in self._loads.items()}
                yield self._family(kind, f"worker_{name}", meaning, ["worker"], values)
        for name, (part, whole, meaning) in _WORKER_RATIOS.items():
            ratios = {key: getattr(load, part) / max(1, getattr(load, whole)) for key, load in self._loads.items()}
            yield self._family(Gauge, f"worker_{name}", meaning, ["worker"], ratios)
        for name, (key, meaning) in _WORKER_HISTOGRAMS.items():
            histograms = {worker: getattr(timings, key) for worker, timings in self._timings.items()}
            yield self._family(Buckets, f"worker_{name}", meaning, ["worker"], histograms)
        yield from self._tier_metrics()

        tokens = dict(_expert_tokens(self._expert_loads))
        meaning = "Tokens that were routed to an expert."
        yield self._family(Counter, "worker_expert_tokens", meaning, ["worker", "layer", "expert"], tokens)

    def _tier_metrics(self) -> Iterator[Metric]:
        tiers = {(*key, tier): each for key, load in self._loads.items() for tier, each in load.cache_tiers.items()}
        for name, (kind, meaning) in _TIER_METRICS.items():
            values = {labels: getattr(each, name) for labels, each in tiers.items()}
            yield self._family(kind, f"worker_cache_tier_{name}", meaning, ["worker", "tier"], values)
        faults = {(*labels, kind): count for labels, each in tiers.items() for kind, count in each.faults.items()}
        meaning = "Blocks and operations that failed, and count as misses."
        yield self._family(Counter, "worker_cache_tier_faults", meaning, ["worker", "tier", "kind"], faults)

    def _request_metrics(self, connections: WorkerConnections, observer: Observer) -> Iterator[Metric]:
        latencies = connections.lifecycle.latencies
        for name, meaning, histogram in (
            ("time_to_first_token", "From a request's arrival to its first token.", latencies.first_tokens),
            ("inter_token_latency", "Between a choice's tokens, as they reach the router.", latencies.token_gaps),
            ("request_queue_time", "From a request's arrival to its first step.", observer.queue_times),
            ("e2e_request_latency", "From arrival to the last token, of requests that finish.", observer.latencies),
        ):
            yield self._family(Buckets, f"{name}_seconds", meaning, [], {(): histogram})
        outcomes = {(outcome,): observer.outcomes[outcome] for outcome in _OUTCOMES}
        yield self._family(Counter, "requests", "Prompts that have ended.", ["finished_reason"], outcomes)
        refusals = {(str(status),): observer.refusals[status] for status in sorted({429, 503, *observer.refusals})}
        yield self._family(Counter, "refusals", "Answers with an error status.", ["status"], refusals)

    def _router_metrics(
        self, connections: WorkerConnections, observer: Observer, slots: RequestSlots
    ) -> Iterator[Metric]:
        lifecycle, failed_links = connections.lifecycle, connections.registry.links.failed
        for name, meaning, value in (
            ("num_requests_open", "Prompts that the router holds.", slots.taken),
            ("num_requests_waiting", "Prompts that await their first token.", lifecycle.queued),
            ("num_requests_paused", "Prompts whose clients have stopped reading.", len(lifecycle.paused)),
            ("failed_links", "Links over which a worker cannot read another's KV.", len(failed_links)),
            ("is_paused", "1 while an operator has paused the cluster.", int(self._is_paused)),
            ("sleep_level", "How deeply the workers sleep, from 0 to 2.", lifecycle.versions.sleep_level),
        ):
            yield self._family(Gauge, name, meaning, [], {(): value})
        lost_lines = observer.request_log.lost_lines if observer.request_log else 0
        for name, meaning, value in (
            ("prompt_tokens", "Prompt tokens of requests that have ended.", observer.prompt_tokens),
            ("cached_prompt_tokens", "Cached prompt tokens of requests that have ended.", observer.cached_tokens),
            ("generation_tokens", "Output tokens of requests that have ended.", observer.output_tokens),
            ("failovers", "Requests that lost a worker, and went on elsewhere.", lifecycle.failovers),
            ("moves", "Requests moved for a drain, a loan or a change of role.", lifecycle.moves),
            ("lost_workers", "Times that a worker was taken for lost.", connections.registry.losses),
            ("role_changes", "Times that a worker changed role.", lifecycle.role_changes),
            ("weight_swaps", "Times that the weights were swapped.", lifecycle.versions.swaps),
            ("request_log_lost_lines", "Lines of the request log that could not be written.", lost_lines),
        ):
            yield self._family(Counter, name, meaning, [], {(): value})
        roles = [role_name(worker.roles) for worker in lifecycle.open_workers]
        counts = {(role,): roles.count(role) for role in ROLE_NAMES}
        yield self._family(Gauge, "workers", "Workers that take requests.", ["role"], counts)

    def _family(self, kind: type, name: str, meaning: str, labels: list[str], values: dict) -> Metric:
        """Returns a metric with one series for each entry of `values`, whose keys are tuples of label values."""
        family = kind(f"baton_{name}", meaning, labels=["model_name", *labels])
        for own, value in values.items():
            if kind is Buckets:
                buckets = list(zip(_BOUNDS, itertools.accumulate(value.counts), strict=True))
                family.add_metric([self._model_name, *own], buckets, value.total_seconds)
            else:
                family.add_metric([self._model_name, *own], value)
        return family


class MergedMetrics(Collector):
    """Several models' snapshots. A scrape may declare each metric only once, so their series are put together."""

    def __init__(self, snapshots: list[MetricsSnapshot], is_ready: dict[str, bool]) -> None:
        self._snapshots, self._is_ready = snapshots, is_ready

    def collect(self) -> Iterator[Metric]:
        ready = Gauge("baton_model_ready", "1 while the model takes requests.", labels=["model_name"])
        for name, is_ready in self._is_ready.items():
            ready.add_metric([name], is_ready)
        families: dict[str, Metric] = {ready.name: ready}
        for family in itertools.chain.from_iterable(each.collect() for each in self._snapshots):
            merged = families.setdefault(family.name, Metric(family.name, family.documentation, family.type))
            merged.samples += family.samples
        yield from families.values()
