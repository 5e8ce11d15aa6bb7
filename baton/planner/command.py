"""Answers `baton plan`: from a cluster's file, step costs and a question to a report and its files."""

import copy
import os
import sys
from collections.abc import Iterable
from pathlib import Path

import yaml

from baton.errors import SetupError, printable
from baton.evals.output import progress, write_json
from baton.host import Host
from baton.models.config import read_model_config
from baton.models.locate import locate_model
from baton.planner import roofline
from baton.planner.costs import Costs
from baton.planner.deployment import GROUPS, Deployment, Settings, config_of, normalized, outline, stable_name, without
from baton.planner.predictions import Predictor
from baton.planner.report import PlanReport, as_data, in_words, plot
from baton.planner.sizing import LayoutChoice, MachineNeeds, Sizer, needs_of, preferred

FILES = PLAN_FILE, PLOT_FILE, CLUSTER_FILE = "plan.json", "plan.png", "cluster.yaml"
_SECRETS = {"api_key", "admin_key", "otlp_config"}


def open_deployment(file_settings: Settings, source: Costs | str, workers_per_machine: int | None = None) -> Deployment:
    """Returns the deployment to plan for, and fetches no weights. `source` is measured costs, or a GPU's name."""
    settings = normalized(file_settings)
    if not settings.get("model"):
        if isinstance(source, str):
            raise SetupError("an estimate needs a model; give --model, or a cluster's file with -c")
        settings["model"] = source.model
    config = config_of(settings)
    assert config.model
    folder = locate_model(config.model, False, config.revision, not config.tokenizer)
    name = stable_name(config.model)
    settings, model = settings | {"model": name}, read_model_config(folder)
    if getattr(model, "kind", "decoder") != "decoder":
        raise SetupError(f"{name} has an encoder, whose steps are not modelled")
    if isinstance(source, str):
        one_each = settings | {group: settings[group] | {"num_instances": 1} for group in GROUPS.values()}
        engine = outline(one_each, folder, Host(1, sys.maxsize), True).launched[-1].settings.engine
        source = roofline.estimate(
            source, name, model, engine.dtype, engine.kv_dtype, engine.parallel.tensor, engine.quantization
        )
    elif source.model_id != model.identity:
        raise SetupError(f"the step costs are for {source.model}, and {name} has another config; measure it too")
    elif source.stored_weights != model.weights_name(""):
        raise SetupError(f"the step costs are for {source.model}, and {name} is quantized otherwise; measure it too")
    elif source.kv_dtype != source.dtype:
        settings["kv_cache_config"] = {"dtype": source.kv_dtype} | (settings.get("kv_cache_config") or {})
    return Deployment(source, model, folder, settings, workers_per_machine or source.usual_workers_per_machine)


def answer(
    predictor: Predictor, rate: float | None, workers: int | None, splits: Iterable[str] = (), most_simulated: int = 8
) -> PlanReport:
    """Finds the best of `splits`, the best layout of `workers`, or else the fewest workers for `rate`."""
    deployment = predictor.deployment
    named = [deployment.split(name) for name in splits]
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
            best = preferred(options, rate or 0, predictor.precision)
            choice = LayoutChoice(best.layout, best.goodput, best)
        else:
            sizer = Sizer(predictor, most_simulated)
            choice = sizer.for_workers(workers, rate or 0) if workers else sizer.for_rate(rate or 0)
            options = sorted(sizer.options.values(), key=lambda o: (o.layout.workers, *o.layout.counts.values()))
        at_rate = []
        if rate and choice.goodput:
            share = rate * choice.simulated.goodput / choice.goodput
            at_rate = [(layout, predictor.at_rate(layout, share)) for layout in named or [choice.simulated.layout]]
    needs = needs_of(deployment, choice, min(rate or choice.goodput, choice.goodput)) if choice.goodput else None
    return PlanReport(deployment, predictor.demand.limits, rate, options, choice, at_rate, needs)


def write_files(folder: Path, report: PlanReport) -> None:
    write_json(folder / PLAN_FILE, as_data(report))
    if report.needs:
        _write_cluster_file(folder / CLUSTER_FILE, report, report.needs)
    plot(folder / PLOT_FILE, report)


def _write_cluster_file(path: Path, report: PlanReport, needs: MachineNeeds) -> None:
    """Writes the chosen layout as a file for `baton disaggregated -c`."""
    choice, settings = report.choice, _planned_settings(report.choice, needs)
    comments = [
        f"From baton plan: {in_words(choice.layout)}, for a goodput of {choice.goodput:.4g} requests/s.",
        f"Step costs: {report.deployment.costs.origin}.",
    ]
    if not report.is_enough:
        comments.append(f"That is short of the {report.rate:.4g} requests/s that were asked for.")
    if needs.clusters > 1:
        comments.append(f"This is one of {needs.clusters} clusters that share those workers and requests.")
    mode = 0o600 if settings.keys() & _SECRETS else 0o666
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "w", encoding="utf-8") as file:
        file.writelines(f"# {printable(comment)}\n" for comment in comments)
        yaml.safe_dump(settings, file, sort_keys=False)


def _planned_settings(choice: LayoutChoice, needs: MachineNeeds) -> Settings:
    """Returns the planned file's settings. They use Ray if there are several machines or several routers."""
    settings, routers = copy.deepcopy(choice.layout.settings), needs.routers
    for role, group in GROUPS.items():
        settings[group]["num_instances"] = -(-choice.layout.counts[role] // needs.clusters)
    if settings.get("autoscaling"):
        settings["autoscaling"] = _fitting_autoscaling(settings)
    if settings["tensor_parallel_size"] == 1:
        del settings["tensor_parallel_size"]
    if needs.machines > 1 or routers > 1:
        ray = dict(settings.get("ray") or {})
        if needs.machines > 1 and ray.get("address", "local") == "local":
            ray["address"] = "auto"
        if routers > 1:
            ray["router_replicas"] = routers
        settings = without(settings, "gpus", "advertised_address") | {"launcher": "ray", "ray": ray}
    config_of(settings, "the planned file")
    groups = {group: settings.pop(group) for group in GROUPS.values()}
    return settings | groups


def _fitting_autoscaling(settings: Settings) -> Settings:
    """Returns `autoscaling` without the limits that exclude the planned counts, which would stop a start."""
    keys = config_of(settings, "the planned file").autoscaling
    assert keys
    counts = {role: settings[group]["num_instances"] for role, group in GROUPS.items()}
    unfit = {key for role, count in counts.items() if getattr(keys, key := f"min_{role}_instances") > count}
    if (keys.max_instances or 0) < sum(counts.values()):
        unfit.add("max_instances")
    return keys.model_dump(exclude_unset=True, exclude=unfit)
