"""Samples a router's load for the autoscaler. No I/O, no clock."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, fields

from baton.protocol.histogram import Histogram
from baton.router.registry import WorkerRegistry
from baton.router.state import RequestStage


@dataclass
class LoadSample:
    """A router's load at one moment. The counters hold numbers of requests, by worker."""

    batch_slots: dict[str, int] = field(default_factory=dict)  # of each worker that takes requests
    prefilling: Counter[str] = field(default_factory=Counter)  # queued there, or being computed
    decoding: Counter[str] = field(default_factory=Counter)
    awaiting_slot: Counter[str] = field(default_factory=Counter)  # waiting for a batch slot that decoding holds
    searching: int = 0  # of those decoding, the beam searches, whose tokens all come at their end
    longest_wait: float = 0.0  # of a request that has no token yet
    ttft_seconds: float = 0.0  # the router's targets
    itl_seconds: float = 0.0
    # Since the last sample.
    first_tokens: int = 0
    first_token_seconds: float = 0.0
    gaps: int = 0
    gap_seconds: float = 0.0


def merged(samples: Iterable[LoadSample]) -> LoadSample:
    """Returns the sum of several routers' samples."""
    whole = LoadSample()
    for sample in samples:
        whole.batch_slots |= sample.batch_slots
        for key in (highest := {"longest_wait", "ttft_seconds", "itl_seconds"}):
            setattr(whole, key, max(getattr(whole, key), getattr(sample, key)))
        for key in {each.name for each in fields(LoadSample)} - {"batch_slots", *highest}:
            setattr(whole, key, getattr(whole, key) + getattr(sample, key))
    return whole


class _Increase:
    def __init__(self, histogram: Histogram) -> None:
        self._histogram, self._count, self._seconds = histogram, 0, 0.0

    def take(self) -> tuple[int, float]:
        count, seconds = self._count, self._seconds
        self._count, self._seconds = sum(self._histogram.counts), self._histogram.total_seconds
        return self._count - count, self._seconds - seconds


class LoadSampler:
    def __init__(self, registry: WorkerRegistry) -> None:
        self._sessions, latencies = registry.sessions, registry.lifecycle.latencies
        self._lifecycle = registry.lifecycle
        self._first_tokens, self._gaps = _Increase(latencies.first_tokens), _Increase(latencies.token_gaps)

    def take(self, now: float) -> LoadSample:
        sample = LoadSample()
        if targets := self._lifecycle.targets:
            sample.ttft_seconds, sample.itl_seconds = targets.ttft_seconds, targets.itl_seconds
        sample.first_tokens, sample.first_token_seconds = self._first_tokens.take()
        sample.gaps, sample.gap_seconds = self._gaps.take()
        for session in self._sessions.values():
            name, worker = session.name, session.worker
            if worker.is_draining or worker.is_encoder:
                continue
            sample.batch_slots[name] = batch_slots = worker.limits.max_batch_size
            stages = Counter(routed.stage for routed in worker.streams)
            sample.decoding[name] = decoding = stages[RequestStage.DECODING]
            searches = (routed for routed in worker.streams if routed.request.params.beam_width)
            sample.searching += sum(routed.stage is RequestStage.DECODING for routed in searches)
            sample.prefilling[name] = sum(routed.stage is not RequestStage.RESERVING for routed in worker.prompts)
            # Batch slots are also held by prompts that wait for a context worker. More would not help then.
            if decoding > stages[RequestStage.PREFILLING]:
                sample.awaiting_slot[name] = stages[RequestStage.RESERVING]
                if decoding >= batch_slots:
                    sample.awaiting_slot[name] += stages[RequestStage.STARTING]
            waits = (now - routed.timeline.origin.arrived for routed in worker.prompts if not routed.has_tokens)
            sample.longest_wait = max(sample.longest_wait, max(waits, default=0.0))
        return sample
