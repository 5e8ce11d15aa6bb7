"""A plan as text, as a plot and as data."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from baton import __version__
from baton.errors import printable
from baton.evals.load.goodput import GOOD_PERCENT
from baton.evals.load.metrics import SLO
from baton.evals.output import figure, table
from baton.planner.deployment import GROUPS, ClusterLayout, Deployment
from baton.planner.predictions import MOST_LOAD, Option, Prediction
from baton.planner.sizing import LayoutChoice, MachineNeeds
from baton.router.settings import Role

VERSION = 1


@dataclass(frozen=True)
class PlanReport:
    deployment: Deployment
    limits: SLO
    rate: float | None  # that was asked for
    options: list[Option]
    choice: LayoutChoice
    at_rate: list[tuple[ClusterLayout, Prediction]]  # at that rate, or at a smaller layout's share of it
    needs: MachineNeeds | None  # None if nothing meets the limits

    @property
    def is_enough(self) -> bool:
        return self.choice.goodput > 0 and self.choice.goodput >= (self.rate or 0)

    @property
    def title(self) -> str:
        return f"{self.deployment.costs.model}. Step costs: {self.deployment.costs.origin}"


def describe(report: PlanReport) -> str:
    limits, latencies = report.limits, ["TTFT p50", "p99", "ITL p50", "p99", "cached", "load", "nearest limit"]
    rows = [["layout", "workers", "goodput", "a worker", *latencies]]
    for option in report.options:
        workers, goodput = option.layout.workers, option.goodput
        rows.append(
            [option.layout.name, str(workers), f"{goodput:.4g}", f"{goodput / workers:.3g}", *_cells(option.best)]
        )
    parts = [printable(report.title), table(rows, numeric=range(1, len(rows[0]) - 1))]
    if report.at_rate:
        rows = [["layout", "at rate", "good", *latencies]]
        for layout, each in report.at_rate:
            rows.append([layout.name, f"{each.rate:.4g}", each.trial.good_percent, *_cells(each)])
        parts.append(table(rows, numeric=range(1, len(rows[0]) - 1)))
    parts.append(
        f"Times are in ms. Goodput is the requests a second at which {GOOD_PERCENT}% have a TTFT of at most "
        f"{limits.ttft_ms:g} and a {limits.itl_statistic} ITL of at most {limits.itl_ms:g}."
    )
    parts.append("\n".join(map(printable, _verdict(report))))
    if report.needs:
        parts.append("\n".join(_needs(report.needs, report.choice.layout)))
    if notes := [f"Note: {printable(note)}" for note in _notes(report)]:
        parts.append("\n".join(notes))
    return "\n\n".join(parts)


def in_words(layout: ClusterLayout) -> str:
    context, generation = layout.counts[Role.CONTEXT], layout.counts[Role.GENERATION]
    plural = "s" if generation > 1 else ""
    if not context:
        return f"{generation:,} aggregated worker{plural}"
    common = math.gcd(context, generation)
    ratio = context // common, generation // common
    ratio_text = "{}:{}".format(*ratio) if max(ratio) < 16 else f"about {context / generation:.2f}:1"
    return f"{context:,} context and {generation:,} generation worker{plural} ({ratio_text})"


def _verdict(report: PlanReport) -> Iterator[str]:
    choice, simulated = report.choice, report.choice.simulated
    if not choice.goodput:
        assert simulated.failed
        group = simulated.failed.stats
        yield "None of these layouts meets the limits at any rate. Loosen them, or use faster workers."
        if group.ttft_ms:
            gaps = f", and a median ITL of {group.itl_ms.p50:.3g} ms" if group.itl_ms else ""
            yield f"Nearly idle, {simulated.layout.name} had a p90 TTFT of {group.ttft_ms.p90:.0f} ms{gaps}."
        return
    estimated = "an estimated" if report.deployment.costs.source == "estimate" else "a"
    goodput = f"{estimated} goodput of {choice.goodput:.4g} requests/s"
    if report.is_enough:
        yield f"Recommended: {in_words(choice.layout)}, for {goodput}."
    else:
        yield f"None of these layouts reaches {report.rate:.4g} requests/s."
        yield f"The best of them is {in_words(choice.layout)}, with {goodput}."
    if (ranks := report.deployment.costs.hardware.ranks) > 1:
        yield f"Each worker has {ranks} ranks{'' if report.deployment.costs.is_on_cpu else ', and a GPU for each'}."
    if choice.layout.workers != simulated.layout.workers:
        yield f"That is {simulated.layout.name} scaled up; --simulated_workers sets how many are simulated."
    rivals = [
        option
        for option in report.options
        if option.layout.workers == simulated.layout.workers and option.layout.is_split != choice.layout.is_split
    ]
    if rivals:
        rival = max(rivals, key=lambda option: option.goodput)
        kind = "A split is better" if choice.layout.is_split else "Aggregated is better"
        kind = kind if rival.goodput < simulated.goodput else "Aggregated is as good, and simpler"
        yield f"{kind}: {rival.layout.name} reaches {rival.goodput / simulated.goodput:.0%} of its goodput."
    if report.rate and report.is_enough:
        yield f"It has {choice.goodput / report.rate - 1:.0%} to spare at {report.rate:.4g} requests/s."
    elif report.rate:
        yield "Without --workers or --splits, the plan finds how many workers that rate needs."


def _needs(needs: MachineNeeds, layout: ClusterLayout) -> Iterator[str]:
    yield f"At {needs.rate:.4g} requests/s, as one cluster on {needs.machines:,} machine(s):"
    yield f"  Router CPU    about {needs.router_cores:,.2f} cores for requests and tokens"
    yield (
        f"  Cache events  {needs.cache_events_per_second:,.0f} a second to each router, "
        f"or about {needs.cache_event_cores:.0%} of its core"
    )
    yield (
        f"  Connections   {layout.workers:,} from each router; {needs.worker_pairs:,} tried between workers, "
        f"of which handoffs use {needs.handoff_pairs:,}"
    )
    worker = "a worker of the smaller group" if layout.is_split else "a worker"
    yield (
        f"  Network       {8e-9 * needs.kv_bytes_per_second:,.2f} Gbit/s of KV in all, "
        f"and {8e-9 * needs.busiest_link_bytes_per_second:,.2f} for {worker}"
        if needs.kv_bytes_per_second
        else "  Network       no KV moves"
    )
    if shares := needs.cache_hit_shares:
        sources = ", ".join(f"{share:.0%} from {source}" for source, share in shares.items())
        yield f"  Cache hits    {sum(shares.values()):.0%} of the prompts' tokens: {sources}"
    if needs.clusters > 1:
        yield (
            f"Routers cannot keep up with that, however many there are. Divide the workers into {needs.clusters} "
            f"clusters with {needs.routers} router(s) each; the file is for one of them."
        )
    elif needs.routers > 1:
        yield f"That takes {needs.routers} routers."


def _notes(report: PlanReport) -> Iterator[str]:
    deployment, needs, simulated = report.deployment, report.needs, report.choice.simulated
    if not (needs and simulated.best):
        return
    settings, costs, layout = report.choice.layout.settings, deployment.costs, report.choice.layout
    if simulated.best.load > MOST_LOAD:
        yield "the trial is so short that it passes at a rate which could not be kept up; leave out --requests"
    if simulated.best.traffic.recomputes:
        yield "some handoffs timed out and were computed again; the network is too slow for this split"
    if any(keys.get("speculative_config") for keys in (settings, *(settings[group] for group in GROUPS.values()))):
        yield "drafts are not simulated, so the figures are those without speculative_config"
    if needs.machines > 1:
        each = deployment.workers_per_machine
        yield f"with {each} worker(s) to a machine, the file joins a Ray cluster that you start"
        if layout.is_split and costs.source == "measured" and not deployment.network_bytes_per_second:
            yield "KV is taken to move between machines as fast as within one; give --network_gbits"
    if costs.is_on_cpu and simulated.layout.workers < min(layout.workers, deployment.workers_per_machine):
        yield "a full machine's workers slow each other more than those simulated; raise --simulated_workers"
    if needs.routers > 1:
        yield "the simulation has one router; several see only their own requests, and so place them less well"


def _cells(prediction: Prediction | None) -> list[str]:
    if not prediction:
        return ["-"] * 7
    group = prediction.stats
    return [
        *(f"{getattr(group.ttft_ms, key):.0f}" if group.ttft_ms else "-" for key in ("p50", "p99")),
        *(f"{getattr(group.itl_ms, key):.1f}" if group.itl_ms else "-" for key in ("p50", "p99")),
        f"{(group.cached_tokens or 0) / max(1, group.prompt_tokens):.0%}",
        f"{prediction.load:.0%}",
        prediction.fullest,
    ]


def plot(path: Path, report: PlanReport) -> None:
    options, limits = report.options, report.limits
    places, names = range(len(options)), [printable(option.layout.name) for option in options]
    chosen, legend = (
        ("C2", "green: recommended") if report.is_enough else ("C3", "red: the best, but short of the rate")
    )
    colors = [
        chosen if o is report.choice.simulated and o.best else "C0" if o.layout.is_split else "C7" for o in options
    ]
    with figure(path, report.title, 11, min(30, 2.2 + 0.4 * len(options))) as drawing:
        goodput, *others = drawing.subplots(1, 3, sharey=True)
        goodput.set_title("Goodput (requests/s)")
        goodput.bar_label(goodput.barh(places, [o.goodput for o in options], color=colors), fmt="{:.4g}", padding=2)
        goodput.set_xlabel(f"{legend}; grey: aggregated")
        goodput.set_yticks(places, names)
        goodput.invert_yaxis()
        goodput.margins(x=0.15)
        if report.rate and report.choice.layout.workers == report.choice.simulated.layout.workers:
            goodput.axvline(report.rate, color="black", linestyle="--", linewidth=0.8)
        titles = {"ttft_ms": "Time to first token", "itl_ms": "Inter-token latency"}
        for axes, (key, title) in zip(others, titles.items(), strict=True):
            spreads = [o.best and getattr(o.best.stats, key) for o in options]
            axes.set_title(f"{title} at that goodput (ms)")
            axes.barh(places, [each.p99 if each else 0 for each in spreads], color=colors, alpha=0.3)
            bars = axes.barh(places, [each.p50 if each else 0 for each in spreads], color=colors)
            axes.bar_label(bars, fmt="{:,.0f}" if key == "ttft_ms" else "{:.3g}", padding=2)
            axes.set_xlabel("solid: median; pale: p99; dashed: the limit")
            if getattr(limits, key) < 5 * axes.get_xlim()[1]:
                axes.axvline(getattr(limits, key), color="black", linestyle="--", linewidth=0.8)
        for axes in (goodput, *others):
            axes.grid(False, axis="y")
            axes.set_xlim(left=0)


def as_data(report: PlanReport) -> dict[str, Any]:
    def layout(layout: ClusterLayout) -> dict[str, Any]:
        return {"name": layout.name, **{str(role): count for role, count in layout.counts.items()}}

    def prediction(each: Prediction | None) -> dict[str, Any] | None:
        if not each:
            return None
        figures = {"rate": each.rate, "good_share": each.trial.good_share, "load": each.load, "fullest": each.fullest}
        return figures | msgspec.structs.asdict(each.stats)

    choice = report.choice
    data = {
        "version": VERSION,
        "baton": __version__,
        "costs": report.deployment.costs,
        "limits": report.limits,
        "rate": report.rate,
        "recommended": layout(choice.layout) | {"goodput": choice.goodput} if choice.goodput else None,
        "needs": report.needs,
        "layouts": [
            layout(o.layout) | {"goodput": o.goodput, "at_goodput": prediction(o.best)} for o in report.options
        ],
        "at_rate": [layout(own) | (prediction(each) or {}) for own, each in report.at_rate],
        "notes": list(_notes(report)),
    }
    return msgspec.to_builtins(data)
