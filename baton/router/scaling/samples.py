"""What the autoscaler is told of a router's load. No I/O, no clock."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from baton.protocol.histogram import Histogram
from baton.router.flight import Stage
from baton.router.roster import Roster

_SUMMED = (
    "prefilling",
    "decoding",
    "seatless",
    "searching",
    "first_tokens",
    "first_token_seconds",
    "gaps",
    "gap_seconds",
)


@dataclass
class Sample:
    """The counts are of requests, by worker."""

    seats: dict[str, int] = field(default_factory=dict)  # of each worker that takes requests
    prefilling: Counter[str] = field(default_factory=Counter)  # queued there, or being computed
    decoding: Counter[str] = field(default_factory=Counter)
    seatless: Counter[str] = field(default_factory=Counter)  # kept out of it by those that are decoding
    searching: int = 0  # of those decoding, the beam searches, whose tokens all come at their end
    longest_wait: float = 0.0  # of a request that has no token yet
    # Since the last sample.
    first_tokens: int = 0
    first_token_seconds: float = 0.0
    gaps: int = 0
    gap_seconds: float = 0.0


def merged(samples: Iterable[Sample]) -> Sample:
    """Of several routers."""
    whole = Sample()
    for sample in samples:
        whole.seats |= sample.seats
        whole.longest_wait = max(whole.longest_wait, sample.longest_wait)
        for key in _SUMMED:
            setattr(whole, key, getattr(whole, key) + getattr(sample, key))
    return whole


class _Increase:
    def __init__(self, histogram: Histogram) -> None:
        self._histogram, self._count, self._seconds = histogram, 0, 0.0

    def take(self) -> tuple[int, float]:
        count, seconds = self._count, self._seconds
        self._count, self._seconds = sum(self._histogram.counts), self._histogram.total_seconds
        return self._count - count, self._seconds - seconds


class Sampler:
    def __init__(self, roster: Roster) -> None:
        self._sessions, meters = roster.sessions, roster.lifecycle.meters
        self._first_tokens, self._gaps = _Increase(meters.first_tokens), _Increase(meters.token_gaps)

    def take(self, now: float) -> Sample:
        sample = Sample()
        sample.first_tokens, sample.first_token_seconds = self._first_tokens.take()
        sample.gaps, sample.gap_seconds = self._gaps.take()
        for session in self._sessions.values():
            name, worker = session.name, session.worker
            if worker.is_draining:
                continue
            sample.seats[name] = seats = worker.limits.max_batch_size
            stages = Counter(flight.stage for flight in worker.streams)
            sample.decoding[name] = decoding = stages[Stage.DECODING]
            sample.searching += sum(f.stage is Stage.DECODING for f in worker.streams if f.request.params.beam_width)
            sample.prefilling[name] = sum(flight.stage is not Stage.RESERVING for flight in worker.prompts)
            # Seats are also held by prompts that wait for a context worker. More seats would not help then.
            if decoding > stages[Stage.PREFILLING]:
                sample.seatless[name] = stages[Stage.RESERVING] + stages[Stage.STARTING] * (decoding >= seats)
            waits = (now - flight.timeline.origin.arrived for flight in worker.prompts if not flight.has_tokens)
            sample.longest_wait = max(sample.longest_wait, max(waits, default=0.0))
        return sample
