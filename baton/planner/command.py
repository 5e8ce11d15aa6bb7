"""Answers `baton plan`: from a cluster's file, step costs and a question to a report and its files."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from baton.errors import SetupError
from baton.evals.output import progress, write_json
from baton.host import Host
from baton.models.config import read_model_config
from baton.models.locate import locate_model
from baton.planner import report as reports
from baton.planner import roofline
from baton.planner.cluster_file import CLUSTER_FILE, write_cluster_file
from baton.planner.costs import Costs
from baton.planner.deployment import GROUPS, Deployment, Settings, config_of, lasting_name, normalized, outline
from baton.planner.needs import needs_of
from baton.planner.predictions import MOST_LOAD, LoadDemand, Predictor
from baton.planner.report import PlanReport
from baton.planner.sizing import LayoutChoice, Sizer, preferred

FILES = reports.PLAN_FILE, reports.PLOT_FILE, CLUSTER_FILE


@dataclass(frozen=True)
class Question:
    """What to find: the best of `splits`, the best layout of `workers`, or else the fewest workers for `rate`."""

    demand: LoadDemand
    rate: float | None = None
    workers: int | None = None
    splits: tuple[str, ...] = ()
    most_simulated: int = 8
    precision: float = 0.05


def open_deployment(file_settings: Settings, source: Costs | str, workers_per_machine: int | None = None) -> Deployment:
    """Returns the deployment to plan for, and fetches no weights. `source` is measured costs, or a GPU's name."""
    settings = normalized(file_settings)
    if not settings.get("model"):
        if isinstance(source, str):
            raise SetupError("an estimate needs a model; give --model, or a cluster's file with -c")
        settings["model"] = source.model
    config = config_of(settings)
    assert config.model
    folder = locate_model(config.model, False, config.revision)
    name = lasting_name(config.model)
    settings, model = settings | {"model": name}, read_model_config(folder)
    if getattr(model, "kind", "decoder") != "decoder":
        raise SetupError(f"{name} has an encoder, whose steps are not modelled")
    if isinstance(source, str):
        one_each = settings | {group: settings[group] | {"num_instances": 1} for group in GROUPS.values()}
        engine = outline(one_each, folder, Host(1, sys.maxsize), True).launched[-1].settings.engine
        source = roofline.estimate(source, name, model, engine.dtype, engine.kv_dtype, engine.parallel.tensor)
    elif source.model_id != model.identity:
        raise SetupError(f"the step costs are for {source.model}, and {name} has another config; measure it too")
    elif source.kv_dtype != source.dtype:
        settings["kv_cache_config"] = {"dtype": source.kv_dtype} | (settings.get("kv_cache_config") or {})
    return Deployment(source, model, folder, settings, workers_per_machine or source.usual_workers_per_machine)


def answer(deployment: Deployment, question: Question) -> PlanReport:
    predictor, rate = Predictor(deployment, question.demand, question.precision), question.rate
    named = [deployment.split(name) for name in question.splits]
    predictor.sessions_for(named[0] if named else deployment.layout(0, 1))  # raises any error before the bar shows
    with progress("Simulating", 0, " requests") as bar:
        trials = 0

        def on_trial(name: str, requests: int) -> None:
            nonlocal trials
            trials += 1
            bar.set_description(f"Trial {trials}: {name}", refresh=False)
            if sys.stderr.isatty():  # a log gets only a count, now and then
                bar.reset(requests)

        predictor.on_trial, predictor.on_request, bar.leave = on_trial, bar.update, False
        if named:
            options = [predictor.goodput(layout) for layout in named]
            best = preferred(options, rate or 0, question.precision)
            choice = LayoutChoice(best.layout, best.goodput, best)
        else:
            sizer = Sizer(predictor, question.most_simulated)
            choice = sizer.for_workers(question.workers, rate or 0) if question.workers else sizer.for_rate(rate or 0)
            options = sorted(sizer.options.values(), key=lambda o: (o.layout.workers, *o.layout.counts.values()))
        at_rate = []
        if rate and choice.goodput:
            share = rate * choice.simulated.goodput / choice.goodput
            at_rate = [(layout, predictor.at_rate(layout, share)) for layout in named or [choice.simulated.layout]]
    needs = needs_of(deployment, choice, min(rate or choice.goodput, choice.goodput)) if choice.goodput else None
    report = PlanReport(deployment, question.demand.limits, rate, options, choice, at_rate, needs, [])
    return replace(report, notes=list(_notes(report)))


def write_files(folder: Path, report: PlanReport) -> None:
    write_json(folder / reports.PLAN_FILE, reports.as_data(report))
    if report.needs:
        write_cluster_file(folder / CLUSTER_FILE, report)
    reports.plot(folder / reports.PLOT_FILE, report)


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
