"""The workers' counts over time: their recent rates, and totals that outlive a worker. No I/O, no clock."""

from collections import Counter, deque
from dataclasses import dataclass, field
from typing import NamedTuple

from baton.protocol import messages as m

_SAMPLE_SECONDS, _SAMPLES = 0.9, 4  # just under a heartbeat, so rates are over the last three or four seconds
_TOTALS = (
    *("prompt_tokens_computed", "tokens_generated", "prefix_cache_queries", "prefix_cache_hits", "bytes_received"),
    *("draft_tokens", "accepted_draft_tokens", "recomputed_requests"),
)


class Rates(NamedTuple):
    prompt_tokens_per_second: float = 0.0
    output_tokens_per_second: float = 0.0
    busy: float = 0.0  # the share of the time in which a step ran


class _Sample(NamedTuple):
    at: float
    load: m.Load
    step_seconds: float


@dataclass
class _History:
    worker_id: str
    last: _Sample
    earlier: deque[_Sample] = field(default_factory=lambda: deque(maxlen=_SAMPLES))


def _counts(load: m.Load) -> Counter[str]:
    counts = Counter({name: getattr(load, name) for name in _TOTALS} | {"preemptions": load.pauses})
    for name, tier in load.cache_tiers.items():
        counts.update({f"{name}_hit_tokens": tier.hit_tokens, "cache_faults": sum(tier.faults.values())})
    return counts


class LoadHistory:
    def __init__(self) -> None:
        self._histories: dict[str, _History] = {}  # by name, also of workers that are gone
        self._of_replaced = Counter[str]()

    def add(self, name: str, worker_id: str, status: m.Status, now: float) -> None:
        sample = _Sample(now, status.load, status.timings.iteration.total_seconds if status.timings else 0.0)
        history = self._histories.get(name)
        if history is None or history.worker_id != worker_id:  # a new process counts from 0, and one that rejoins on
            if history:
                self._of_replaced.update(_counts(history.last.load))
            history = self._histories[name] = _History(worker_id, sample)
        history.last = sample
        if not history.earlier or now - history.earlier[-1].at >= _SAMPLE_SECONDS:
            history.earlier.append(sample)

    def has_seen(self, name: str) -> bool:
        return name in self._histories

    def totals(self) -> dict[str, int]:
        totals = _counts(m.Load())
        for counts in self._of_replaced, *(_counts(history.last.load) for history in self._histories.values()):
            totals.update(counts)
        return dict(totals)

    def rates(self, name: str, now: float) -> Rates:
        """Returns a worker's recent rates. They fall while it is silent."""
        if not (history := self._histories.get(name)):
            return Rates()
        first, last = history.earlier[0], history.last
        seconds = max(now - first.at, _SAMPLE_SECONDS)
        return Rates(
            (last.load.prompt_tokens_computed - first.load.prompt_tokens_computed) / seconds,
            (last.load.tokens_generated - first.load.tokens_generated) / seconds,
            min(1.0, (last.step_seconds - first.step_seconds) / seconds),
        )
