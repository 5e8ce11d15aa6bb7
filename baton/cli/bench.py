import contextlib
import secrets
import sys
from pathlib import Path
from typing import Any, NoReturn

import click
import msgspec

from baton import __version__
from baton.cli import bench_workload, measuring
from baton.errors import SetupError
from baton.evals.output import RESULTS_FILE, make_folder, say, write_json
from baton.files import expand_home
from baton.rows import parse_json

_LIMITS = ("ttft_ms", "itl_ms", "itl_statistic")
# These flags name the targets or the output, so they are not saved as settings of the measurement.
_NOT_SETTINGS = ("path", "splits", "urls", "model", "api_key", "out", "include", "step_costs", "rounds", "assignments")
_STEP_COST_FLAGS = {"step_costs", "rounds", "path", "assignments", "model", "out", "timeout"}
_MAY_DIFFER = ("prompt_seed", "timeout", "rate", "concurrency", "warm_up", "precision")


@click.command(context_settings={"show_default": True})
@measuring.target_options
@bench_workload.options
@click.option("--goodput", is_flag=True, help="Search from --rate for the highest at which 90% meet both limits.")
@click.option("--precision", type=measuring.Finite(0.01, 1), default=0.1, help="Where the search stops: 0.1 is 10%.")
@bench_workload.limit_options
@click.option("--warm_up", type=click.IntRange(0, 4096), default=2, help="Short requests that are not measured.")
@click.option(
    "--prompts",
    type=click.Choice(["ids", "text", "chat", "tools"], case_sensitive=False),
    default="ids",
    help="Token ids, whose count is exact; or words: as text, as a chat, or as an agent's calls and results.",
)
@click.option("--prompt_seed", type=int, help="For the token ids.  [default: new, so that no earlier run's are cached]")
@click.option("--extra_body", default="{}", metavar="JSON", help='More parameters, such as {"temperature": 1}.')
@click.option("--include", multiple=True, type=Path, metavar="DIR", help="Earlier results to show beside these.")
@click.option("--step_costs", is_flag=True, help="Measure what the file's workers' steps cost, for `baton plan`.")
@click.option("--rounds", type=click.IntRange(1, 100), default=5, help="Of those probes; a cost is their median.")
def bench(**flags: Any) -> None:
    """Measure the latency, throughput and goodput of running servers, or of a cluster in several layouts.

    Exits with 1 if a request failed, unless that was in a search for goodput.
    """
    # Imported here, so that a router's process is spared the HTTP client.
    from baton.evals.launch import run_until_signal
    from baton.evals.load import report
    from baton.evals.load.goodput import Goodput
    from baton.evals.load.metrics import SLO, VERSION, Measured, Results, read_results
    from baton.evals.load.runner import Bench

    if flags["step_costs"]:
        _measure_step_costs(flags)
    targets, earlier = measuring.targets_of(flags), [read_results(expand_home(path)) for path in flags["include"]]
    if not (targets or earlier):
        raise click.UsageError("give a cluster's file with -c, or a running server with --url")
    if not isinstance(extra_body := parse_json(flags["extra_body"], "--extra_body"), dict):
        raise click.UsageError("--extra_body should be a JSON object")
    if taken := extra_body.keys() & {"prompt", "messages", "max_tokens", "stream", "n"}:
        raise click.UsageError(f"--extra_body may not set {min(taken)}, which the workload decides")
    if flags["conversations"]:
        flags["prompts"] = "tools"
    loads = bench_workload.workloads_of(flags)
    if flags["prompt_seed"] is None:
        flags["prompt_seed"] = secrets.randbits(32)
    settings = {key: value for key, value in flags.items() if key not in _NOT_SETTINGS}
    names = {key: flags[key] and flags[key].name for key in ("trace", "conversations")}
    settings = settings | names if targets else earlier[0].settings
    judged = settings | {key: flags[key] for key in bench_workload.given_flags(flags).intersection(_LIMITS)}
    for path, results in zip(flags["include"], earlier, strict=True):
        for key in _LIMITS:  # the file holds no token times, so its requests cannot be judged by other limits
            if (theirs := results.settings.get(key)) != judged.get(key):
                raise SetupError(
                    f"{path} was judged with --{key} {theirs}, and cannot be shown under {judged.get(key)}"
                )
        if other := [key for key in settings if key not in _MAY_DIFFER and results.settings.get(key) != settings[key]]:
            say(f"Warning: {path} was measured with another {', '.join(other)}")
    limits = SLO(*(settings.get(key, flags[key]) for key in _LIMITS))
    folder = make_folder(flags["out"], "bench-results")
    if (folder / RESULTS_FILE).exists():
        raise SetupError(f"{folder} holds earlier results; choose another --out, and --include this one if you like")

    search = Goodput((flags["rate"] or [1.0])[0], flags["precision"]) if flags["goodput"] else None
    warm_up, prompt_seed, timeout = flags["warm_up"], flags["prompt_seed"], flags["timeout"]
    run = Bench(loads, search, limits, warm_up, prompt_seed, extra_body, timeout, folder, flags["prompts"])
    measured: list[Measured] = []
    try:
        run_until_signal(run.measure(targets, measured))
    finally:  # what was measured is kept, however the run ends
        if shown := [each for each in [*(t for results in earlier for t in results.targets), *measured] if each.trials]:
            write_json(folder / RESULTS_FILE, msgspec.to_builtins(Results(VERSION, __version__, settings, shown)))
            print(report.describe(shown, limits))
            report.plot(folder / report.PLOT_FILE, shown, limits)
            say(f"The results are in {folder}")
        elif not flags["out"]:
            with contextlib.suppress(OSError):  # a cluster's log stays
                folder.rmdir()
    groups = [group for target in measured for trial in target.trials for group in trial.groups.values()]
    sys.exit(1 if not search and any(group.failed for group in groups) else 0)


def _measure_step_costs(flags: dict[str, Any]) -> NoReturn:
    from baton.evals.launch import run_until_signal
    from baton.planner.calibration import Calibration, describe_costs
    from baton.planner.costs import COSTS_FILE

    if others := bench_workload.given_flags(flags) - _STEP_COST_FLAGS:
        name = min(others).replace("urls", "url")
        raise click.UsageError(f"--step_costs starts its own cluster and sends its own requests; leave out --{name}")
    if not flags["path"]:
        raise click.UsageError("--step_costs needs a cluster's file; give -c FILE")
    calibration = Calibration(measuring.cluster_settings(flags))
    folder = make_folder(flags["out"], "bench-results")
    if (path := folder / COSTS_FILE).exists():
        raise SetupError(f"{folder} holds earlier step costs; choose another --out")
    costs = run_until_signal(calibration.measure(folder, flags["timeout"], flags["rounds"]))
    write_json(path, msgspec.to_builtins(costs))
    print(describe_costs(costs))
    say(f"The step costs are in {path}; give that to `baton plan --costs`")
    sys.exit(0)
