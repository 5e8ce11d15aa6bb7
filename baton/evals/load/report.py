"""The targets side by side, as a table and a plot."""

import math
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

from baton.errors import printable
from baton.evals.load.goodput import GOOD_PERCENT
from baton.evals.load.metrics import SLO, GroupStats, Measured, Percentiles, Trial
from baton.evals.load.workloads import REQUESTS, STREAMS
from baton.evals.output import figure, table

PLOT_FILE = "bench.png"
_BUSY_CLIENT_SHARE = 0.25
_GROWN_WAIT_SHARE = 0.25  # of the limit
_MOST_LEVEL_LABELS = 6  # more bars' labels are turned upright

Reading = Callable[[Trial], float | None]


def describe(targets: list[Measured], limits: SLO) -> str:
    header = "target,load,n,failed,429,TTFT mean,p50,p99,ITL mean,p50,p99,req/s,in tok/s,out tok/s,cached,good"
    rows, notes = [header.split(",")], []
    for target in targets:
        for trial in target.trials:
            for name, group in trial.groups.items():
                load, good = (trial.load, trial.good_percent) if name == REQUESTS else ("  its streams", "-")
                rows.append([target.name, f"{load}*" if trial.never_begun else load, *_cells(group), good])
                if group.failed:
                    kinds = ", ".join(f"{count} {kind}" for kind, count in group.failures.items())
                    notes.append(f"{target.name}, {trial.load}: failed {name}: {kinds}. First, {group.first_failure}")
            if trial.client_cpu_share > _BUSY_CLIENT_SHARE:
                notes.append(f"{target.name}, {trial.load}: this client used {trial.client_cpu_share:.0%} of a core.")
    if any(trial.never_begun for target in targets for trial in target.trials):
        notes.append("* Stopped early: too many requests had already missed the limits.")
    notes.append(
        f"Times are in ms. A good request has a TTFT of at most {limits.ttft_ms:g} "
        f"and a {limits.itl_statistic} ITL of at most {limits.itl_ms:g}."
    )
    for target in targets:
        if target.goodput:
            notes.append(f"Goodput of {target.name}: {target.goodput.describe()}")
            notes += _if_falling_behind(target.trials, target.goodput.passed_rate, limits)
    return "\n".join([table(rows, numeric=range(2, len(rows[0]))), "", *map(printable, notes)])


def _if_falling_behind(trials: list[Trial], rate: float, limits: SLO) -> list[str]:
    """A warning if TTFT grew during the trial at `rate`: a short trial can pass while its queue grows."""
    at_rate = [trial for trial in trials if trial.rate and math.isclose(trial.rate, rate, rel_tol=1e-6)]
    own = [each for trial in at_rate for each in trial.requests]
    waits = [each.ttft_ms for each in own if each.group == REQUESTS and each.ttft_ms is not None]
    if not (third := len(waits) // 3):
        return []
    first, last = statistics.median(waits[:third]), statistics.median(waits[-third:])
    if last - first < _GROWN_WAIT_SHARE * limits.ttft_ms:
        return []
    return [f"  Its TTFT grew from {first:.0f} to {last:.0f} in that trial, so it may not last; give more --requests."]


def _cells(group: GroupStats) -> list[str]:
    def times(spread: Percentiles | None, digits: int) -> list[str]:
        return [f"{value:.{digits}f}" for value in (spread.mean, spread.p50, spread.p99)] if spread else ["-"] * 3

    return [
        *map(str, (group.requests, group.failed, group.rejected)),
        *times(group.ttft_ms, 0),
        *times(group.itl_ms, 1),
        f"{group.requests_per_second:.2f}",
        f"{group.prompt_tokens_per_second:.0f}",
        f"{group.output_tokens_per_second:.1f}",
        "-" if group.cached_tokens is None else f"{group.cached_tokens / group.prompt_tokens:.0%}",
    ]


def plot(path: Path, targets: list[Measured], limits: SLO) -> None:
    """Plots the targets as lines over the rate or the concurrency where that varies, and otherwise as bars."""
    trials = [trial for target in targets for trial in target.trials]
    gaps = STREAMS if all(STREAMS in trial.groups for trial in trials) else REQUESTS

    def latency(group: str, kind: str, statistic: str) -> Reading:
        return lambda trial: getattr(getattr(trial.groups[group], kind), statistic, None)

    of_gaps = "Gaps of the steady streams" if gaps == STREAMS else "Inter-token latency"
    panels: dict[str, Reading] = {
        "Time to first token, p50 (ms)": latency(REQUESTS, "ttft_ms", "p50"),
        f"{of_gaps}, p50 (ms)": latency(gaps, "itl_ms", "p50"),
        "Output tokens a second": lambda trial: sum(each.output_tokens_per_second for each in trial.groups.values()),
        "Time to first token, p99 (ms)": latency(REQUESTS, "ttft_ms", "p99"),
        f"{of_gaps}, p99 (ms)": latency(gaps, "itl_ms", "p99"),
        f"Within {limits.ttft_ms:g} ms and {limits.itl_ms:g} ms a token (%)": lambda trial: 100 * trial.good_share,
    }
    values = {key: {getattr(trial, key) for trial in trials} for key in ("rate", "concurrency")}
    varied = next((key for key in values if len(values[key]) > 1 and None not in values[key]), None)
    with figure(path, ", ".join(dict.fromkeys(target.model for target in targets)), 11, 6.5) as drawing:
        for number, (title, reading) in enumerate(panels.items(), 1):
            axes = drawing.add_subplot(2, 3, number, title=title)
            if varied:
                _lines(axes, targets, reading, varied)
            else:
                _bars(axes, targets, reading)
            axes.set_ylim(0, 1.12 * axes.get_ylim()[1])
        axes.set_ylim(0, 110)
        labels = [
            printable(target.name) + (f": goodput {target.goodput.passed_rate:.4g}/s" if target.goodput else "")
            for target in targets
        ]
        handles = [axes.plot([], [], color=_colour(number), linewidth=6)[0] for number in range(len(targets))]
        drawing.legend(handles, labels, loc="outside lower center", ncols=min(4, len(labels)), frameon=False)
        axes.axhline(GOOD_PERCENT, color="black", linestyle="--", linewidth=0.8)


def _colour(number: int) -> tuple[str, float]:
    """A target's colour and opacity. The ten colours repeat, paler each time."""
    return f"C{number}", 0.5 ** (number // 10)


def _lines(axes: Any, targets: list[Measured], reading: Reading, key: str) -> None:
    for number, target in enumerate(targets):
        trials = sorted(target.trials, key=lambda trial: getattr(trial, key))
        axes.plot([getattr(trial, key) for trial in trials], list(map(reading, trials)), "o-", color=_colour(number))
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_xlabel("requests offered a second" if key == "rate" else "requests at a time")


def _bars(axes: Any, targets: list[Measured], reading: Reading) -> None:
    loads = list(dict.fromkeys(trial.load for target in targets for trial in target.trials))
    width, turn = 0.8 / len(targets), 90 if len(targets) * len(loads) > _MOST_LEVEL_LABELS else 0
    for number, target in enumerate(targets):
        for trial in target.trials:
            if (value := reading(trial)) is not None:
                place = loads.index(trial.load) - 0.4 + (number + 0.5) * width
                bars = axes.bar(place, value, 0.9 * width, color=_colour(number))
                axes.bar_label(bars, [f"{value:,.0f}" if value >= 100 else f"{value:.3g}"], rotation=turn)
    axes.set_xticks(range(len(loads)), loads)
    axes.set_xlim(-0.7, len(loads) - 0.3)
    axes.grid(False, axis="x")
