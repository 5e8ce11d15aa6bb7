"""`baton bench --step_costs`."""

import sys
from typing import Any, NoReturn

import click
import msgspec

from baton.cli import bench_workload, common, measuring
from baton.errors import SetupError
from baton.evals.output import make_folder, say, write_json

_ITS_FLAGS = {"step_costs", "rounds", "path", "model", "out", "timeout"}

options = common.together(
    click.option("--step_costs", is_flag=True, help="Measure what the file's workers' steps cost, for `baton plan`."),
    click.option("--rounds", type=click.IntRange(1, 100), default=5, help="Of those probes; a cost is their median."),
)


def measure(flags: dict[str, Any]) -> NoReturn:
    from baton.planner.calibration import Calibration, describe_costs
    from baton.planner.costs import COSTS_FILE

    if others := bench_workload.given_flags(flags) - _ITS_FLAGS:
        name = min(others).replace("urls", "url")
        raise click.UsageError(f"--step_costs starts its own cluster and sends its own requests; leave out --{name}")
    if not flags["path"]:
        raise click.UsageError("--step_costs needs a cluster's file; give -c FILE")
    calibration = Calibration(measuring.cluster_settings(flags))
    folder = make_folder(flags["out"], "bench-results")
    if (path := folder / COSTS_FILE).exists():
        raise SetupError(f"{folder} holds earlier step costs; choose another --out")
    costs = measuring.run_or_exit(calibration.measure(folder, flags["timeout"], flags["rounds"]))
    write_json(path, msgspec.to_builtins(costs))
    print(describe_costs(costs))
    say(f"The step costs are in {path}; give that to `baton plan --costs`")
    sys.exit(0)
