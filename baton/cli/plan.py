import math
import shlex
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from baton.cli import bench_workload, common
from baton.cli.measuring import Finite
from baton.config.operator_keys import MAX_MILLISECONDS
from baton.config.overrides import Overrides
from baton.config.schema import MAX_INSTANCES, MAX_RANKS
from baton.config.yaml_file import read_yaml
from baton.errors import SetupError
from baton.evals.load import workloads
from baton.evals.load.workloads import MAX_REQUESTS, UserSession
from baton.evals.output import make_folder, say
from baton.evals.targets import split_names
from baton.files import expand_home

_WORKERS = click.IntRange(1, MAX_INSTANCES)


@click.command(context_settings={"show_default": True})
@click.option("--costs", type=Path, metavar="FILE", help="Step costs from `baton bench --step_costs`, or their folder.")
@click.option("--gpu", metavar="NAME", help="In their place, an estimate from a GPU's data sheet, such as H100.")
@common.config_option(help="A cluster's file to start from.")
@common.set_option
@click.option("--model", help="A hub id or folder.  [default: the file's, or that of the costs]")
@click.option(
    "-tp",
    "--tp_size",
    "--tensor_parallel_size",
    "tp_size",
    type=click.IntRange(1, MAX_RANKS),
    help="GPUs to a worker, in place of the file's.",
)
@click.option("--rate", type=Finite(1e-4, 1e6), help="Requests a second to plan for.  [default: a trace's own]")
@click.option("--workers", type=_WORKERS, help="Find the best layout of this many, and not the fewest for the rate.")
@click.option("--splits", multiple=True, metavar="LIST", help="Compare only these, named as for `baton bench`.")
@bench_workload.limit_options
@click.option(
    "--requests",
    type=click.IntRange(2, MAX_REQUESTS),
    help="Make each trial that of `baton bench`, with this many.  [default: enough to show what can be kept up]",
)
@bench_workload.shape_options
@bench_workload.pattern_options
@click.option("--seed", type=click.IntRange(0, 2**31 - 1), default=0, help="For the arrivals.")
@click.option("--workers_per_machine", type=_WORKERS, help="[default: as many as the measured cores hold, or 8 GPUs]")
@click.option("--network_gbits", type=Finite(1e-3, 1e5), help="Gbit/s of KV for a worker, between machines.")
@click.option("--disk_gbytes", type=Finite(1e-3, 1e4), default=2.0, help="GB/s of a machine's disk tier.")
@click.option("--host_gbytes", type=Finite(1e-3, 1e4), default=20.0, help="GB/s of a worker's host tier.")
@click.option("--with_client", is_flag=True, help="The client shares the router's cores, as in `baton bench -c`.")
@click.option(
    "--simulated_workers", type=click.IntRange(2, MAX_INSTANCES), default=8, help="More are scaled from these."
)
@click.option("--precision", type=Finite(0.01, 1), default=0.05, help="Of each goodput: 0.05 is 5%.")
@click.option(
    "--out", type=Path, metavar="DIR", help="For the plot, the cluster's file and the figures.  [default: new]"
)
def plan(**flags: Any) -> None:
    """Recommend how many workers of each role a workload needs, by simulating the real router and scheduler.

    Exits with 1 if the limits, or the rate, cannot be met.
    """
    from baton.evals.load.metrics import SLO
    from baton.planner.costs import read_costs
    from baton.planner.deployment import config_of, refuse_unmeasured_ranks
    from baton.planner.roofline import card_named

    _refuse_idle_flags(flags)
    source = read_costs(expand_home(flags["costs"])) if flags["costs"] else card_named(flags["gpu"])
    settings = read_yaml(expand_home(flags["path"])) if flags["path"] else {}
    settings, name = settings | common.given(model=flags["model"]), str(flags["path"])
    overrides = Overrides.of(common.given(tensor_parallel_size=flags["tp_size"]), flags["assignments"])
    targets = common.cluster_config(settings, name, overrides, set()).targets.model_dump(exclude_none=True)
    settings = overrides.over(settings, name)
    # The file's targets are the default limits, and the limits are the cluster's targets where it has none.
    flags |= {key: value for key, value in targets.items() if key not in bench_workload.given_flags(flags)}
    slo = {key: min(flags[key], MAX_MILLISECONDS) for key in ("ttft_ms", "itl_ms")} | targets
    settings = {key: value for key, value in settings.items() if str(key).lower() != "slo"} | {"slo": slo}
    whole_trace = bench_workload.sessions_of(flags, flags["requests"] or MAX_REQUESTS) if flags["trace"] else None

    def sessions(requests: int) -> tuple[UserSession, ...]:
        own = whole_trace[:requests] if whole_trace else bench_workload.sessions_of(flags, requests)
        return bench_workload.patterned(flags, own)

    rate, splits = _rate_of(flags, whole_trace), split_names(",".join(flags["splits"]))
    if not (rate or flags["workers"] or splits):
        raise click.UsageError("give the --rate to plan for, or the --workers that you have")

    # Imported this late, since the engine loads torch.
    from baton.planner import command
    from baton.planner.predictions import LoadDemand, Predictor
    from baton.planner.report import describe

    deployment = command.open_deployment(settings, source, flags["workers_per_machine"])
    if flags["tp_size"] and flags["costs"]:  # here, since a split would replace the flag's value
        refuse_unmeasured_ranks(config_of(deployment.settings), deployment.model, deployment.costs, "--tp_size")
    network = flags["network_gbits"] and flags["network_gbits"] * 1e9 / 8
    deployment = replace(deployment, has_client=flags["with_client"], network_bytes_per_second=network)
    rates = {f"{tier}_bytes_per_second": 1e9 * flags[f"{tier}_gbytes"] for tier in ("host", "disk")}
    deployment = replace(deployment, **rates)
    limits = SLO(flags["ttft_ms"], flags["itl_ms"], flags["itl_statistic"])
    demand = LoadDemand(sessions, limits, flags["think_seconds"], flags["requests"], not flags["requests"])
    folder = make_folder(flags["out"], "plan-results") if flags["out"] else None
    if folder and any((folder / name).exists() for name in command.FILES):
        raise SetupError(f"{folder} holds an earlier plan, or a file of the same name; choose another --out")
    predictor = Predictor(deployment, demand, flags["precision"])
    report = command.answer(predictor, rate, flags["workers"], dict.fromkeys(splits), flags["simulated_workers"])
    print(describe(report))
    command.write_files(folder := folder or make_folder(None, "plan-results"), report)
    say(f"The plan is in {folder}")
    if report.is_enough:
        say(f"Start it with: baton disaggregated -c {shlex.quote(str(folder / command.CLUSTER_FILE))}")
    sys.exit(0 if report.is_enough else 1)


def _rate_of(flags: dict[str, Any], trace: tuple[UserSession, ...] | None) -> float | None:
    """The rate to plan for: `--rate`, or else the trace's own if it was scaled or the question needs a rate."""
    is_wanted = not (flags["workers"] or flags["splits"]) or "time_scale" in bench_workload.given_flags(flags)
    if flags["rate"] or not (trace and is_wanted) or math.isinf(own := workloads.mean_rate(trace)):
        return flags["rate"]
    return own / flags["time_scale"]


def _refuse_idle_flags(flags: dict[str, Any]) -> None:
    if bool(flags["costs"]) == bool(flags["gpu"]):
        raise click.UsageError(
            "give either --costs FILE, which `baton bench -c FILE --step_costs` measures, or --gpu NAME for an estimate"
        )
    bench_workload.refuse_clashes(flags)
    given = bench_workload.given_flags(flags)
    if "splits" in given and (others := given & {"workers", "simulated_workers"}):
        raise click.UsageError(f"give --splits or --{min(others)}, not both")
    if flags["gpu"] and flags["with_client"]:
        raise click.UsageError("--with_client needs --costs; a GPU's steps do not wait for cores")
