"""Statistics of a workload's timings, in the structs that are the format of `results.json`."""

import bisect
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import msgspec
import numpy as np
from msgspec import Struct

from baton.errors import SetupError, first_line
from baton.evals.client import OVERLOADED
from baton.evals.load.driver import PlayedWorkload
from baton.evals.load.goodput import Goodput
from baton.evals.load.stream import Timing
from baton.evals.load.workloads import REQUESTS, STREAMS
from baton.evals.output import RESULTS_FILE
from baton.files import read_json_object

VERSION = 1
REJECTED = f"HTTP {OVERLOADED}"


class Percentiles(Struct):
    mean: float
    p50: float
    p90: float
    p99: float
    max: float

    @staticmethod
    def in_ms(seconds: Sequence[float] | np.ndarray) -> "Percentiles | None":
        if not len(seconds):
            return None
        values = 1000 * np.asarray(seconds)
        return Percentiles(*(round(float(x), 3) for x in (values.mean(), *np.percentile(values, [50, 90, 99, 100]))))


class SLO(Struct):
    """What a request must meet to count as good."""

    ttft_ms: float
    itl_ms: float
    itl_statistic: Literal["mean", "p99", "max"] = "mean"  # of the request's own gaps

    def are_met(self, timing: Timing) -> bool:
        if timing.failure or 1000 * (timing.arrivals[0] - timing.due) > self.ttft_ms:
            return False
        gaps = Percentiles.in_ms(np.diff(timing.arrivals))
        return not gaps or getattr(gaps, self.itl_statistic) <= self.itl_ms


class GroupStats(Struct):
    """Statistics of a trial's requests, or of its steady streams. Latencies and tokens count successes only."""

    requests: int
    failed: int  # the rejected ones too
    rejected: int  # with a 429
    failures: dict[str, int]  # by kind
    first_failure: str | None
    ttft_ms: Percentiles | None
    itl_ms: Percentiles | None  # over all gaps
    tpot_ms: Percentiles | None  # over each request's mean gap
    latency_ms: Percentiles | None
    prompt_tokens: int
    cached_tokens: int | None  # where the server tells
    output_tokens: int
    requests_per_second: float
    prompt_tokens_per_second: float
    output_tokens_per_second: float


class RequestResult(Struct):
    group: str
    due_seconds: float
    prompt_tokens: int
    output_tokens: int
    ttft_ms: float | None
    latency_ms: float
    failure: str | None


class Trial(Struct):
    """One workload, played once against one target."""

    load: str
    rate: float | None  # offered, in requests a second
    concurrency: int | None
    seconds: float
    groups: dict[str, GroupStats]
    good_share: float  # of the requests that were due, those that met the limits
    never_begun: int  # a goodput trial stops once it is lost
    client_cpu_share: float  # of one core
    send_lag_ms: Percentiles | None
    requests: list[RequestResult]

    @property
    def good_percent(self) -> str:
        """The share of good requests, rounded down so that a trial that missed 90% or 100% never shows it."""
        return f"{int(100 * self.good_share + 1e-9)}%"


class Measured(Struct):
    """One target's trials."""

    name: str
    model: str
    trials: list[Trial] = []
    goodput: Goodput | None = None


class Results(Struct):
    version: int
    baton: str
    settings: dict[str, Any]
    targets: list[Measured]


def read_results(path: Path) -> Results:
    """Reads earlier results from their file, or from its folder."""
    path = path / RESULTS_FILE if path.is_dir() else path
    if (fields := read_json_object(path)).get("version") != VERSION:
        raise SetupError(f"{path} has version {fields.get('version')!r}, not {VERSION}")
    try:
        return msgspec.convert(fields, Results)
    except msgspec.ValidationError as error:
        raise SetupError(f"{path} is not a result of baton bench: {first_line(error)}") from None


def summarize(
    played: PlayedWorkload, limits: SLO, load: str, rate: float | None, concurrency: int | None, planned: int
) -> Trial:
    timings = sorted(played.timings, key=lambda timing: timing.due)
    groups = {name: own for name in (REQUESTS, STREAMS) if (own := [each for each in timings if each.group == name])}
    sessions, seconds = groups[REQUESTS], played.end - played.start
    return Trial(
        load,
        rate,
        concurrency,
        seconds,
        {name: _group(own, played) for name, own in groups.items()},
        sum(map(limits.are_met, sessions)) / len(sessions),
        planned - len(sessions),
        played.client_cpu_seconds / seconds,
        Percentiles.in_ms([timing.sent - timing.due for timing in sessions]),
        [_request(timing, played.start) for timing in timings],
    )


def _group(timings: list[Timing], played: PlayedWorkload) -> GroupStats:
    failures = [timing.failure for timing in timings if timing.failure]
    kinds = Counter(failure.kind for failure in failures)
    done = [timing for timing in timings if not timing.failure]
    # Streams begin before the first session. Only their gaps that end after it count.
    firsts = [bisect.bisect_left(each.arrivals, played.start) if each.group == STREAMS else 0 for each in done]
    gaps = [np.diff(each.arrivals[max(0, first - 1) :]) for each, first in zip(done, firsts, strict=True)]
    output = sum(bisect.bisect_right(each.arrivals, played.end) for each in done) - sum(firsts)
    prompt = sum(timing.prompt_tokens or timing.call.prompt_tokens for timing in done)
    cached = [timing.cached_tokens for timing in done if timing.cached_tokens is not None]
    seconds = played.end - played.start
    return GroupStats(
        requests=len(timings),
        failed=len(failures),
        rejected=kinds[REJECTED],
        failures=dict(kinds),
        first_failure=str(failures[0]) if failures else None,
        ttft_ms=Percentiles.in_ms([timing.arrivals[0] - timing.due for timing in done]),
        itl_ms=Percentiles.in_ms(np.concatenate(gaps) if gaps else []),
        tpot_ms=Percentiles.in_ms([own.mean() for own in gaps if len(own)]),
        latency_ms=Percentiles.in_ms([timing.arrivals[-1] - timing.due for timing in done]),
        prompt_tokens=prompt,
        cached_tokens=sum(cached) if cached else None,
        output_tokens=output,
        requests_per_second=len(done) / seconds,
        prompt_tokens_per_second=prompt / seconds,
        output_tokens_per_second=output / seconds,
    )


def _request(timing: Timing, start: float) -> RequestResult:
    return RequestResult(
        timing.group,
        round(timing.due - start, 6),
        timing.prompt_tokens or timing.call.prompt_tokens,
        len(timing.arrivals),
        round(1000 * (timing.arrivals[0] - timing.due), 3) if timing.arrivals else None,
        round(1000 * (timing.ended - timing.due), 3),
        timing.failure.kind if timing.failure else None,
    )
