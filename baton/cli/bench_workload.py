"""The flags that describe a workload and its limits, and the workloads that they ask for. `baton plan` has most."""

import math
from functools import partial
from pathlib import Path
from typing import Any

import click

from baton.cli import common
from baton.cli.measuring import Finite
from baton.errors import SetupError
from baton.evals.load import workloads
from baton.evals.load.conversations import read_conversations
from baton.evals.load.traces import read_trace
from baton.evals.load.workloads import MAX_REQUESTS, MAX_TOKENS, UserSession, Workload
from baton.files import expand_home

_TOKENS, _SCALE = click.IntRange(1, MAX_TOKENS), Finite(1e-6, 1000)
_MILLISECONDS = Finite(0, 1e9, min_open=True)
_MOST_AT_ONCE = 1 << 16
_DEFAULT_REQUESTS = 100
_SYNTHETIC = ("input_tokens", "output_tokens", "prefix_tokens", "prefixes", "turns", "think_seconds")
_NEEDS = {
    **dict.fromkeys(["skip", "time_scale", "length_scale", "output_scale"], "trace"),
    **dict.fromkeys(["max_input_tokens", "max_output_tokens"], "trace"),
    **dict.fromkeys(["stream_input_tokens", "stream_output_tokens"], "streams"),
    "prefixes": "prefix_tokens",
    "precision": "goodput",
    "rounds": "step_costs",
}
_EXCLUDES = {
    "trace": _SYNTHETIC,
    "conversations": ("trace", "input_tokens", "prefix_tokens", "prefixes", "turns", "prompts"),
    "all_at_once": ("rate", "concurrency", "goodput", "arrivals", "time_scale"),
    "concurrency": ("rate", "goodput", "arrivals", "time_scale"),
    "time_scale": ("rate", "goodput", "arrivals"),
}


class _Several(click.ParamType):
    name = "list"

    def __init__(self, each: click.ParamType) -> None:
        self._each = each

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return [self._each.convert(item.strip(), param, ctx) for item in value.split(",")]


shape_options = common.together(
    click.option("--input_tokens", type=_TOKENS, default=256, help="New ones in each prompt."),
    click.option("--output_tokens", type=_TOKENS, default=128),
    click.option("--prefix_tokens", type=click.IntRange(0, MAX_TOKENS), default=0, help="Shared, before the new ones."),
    click.option("--prefixes", type=click.IntRange(1, MAX_REQUESTS), default=1, help="How many different ones."),
    click.option("--turns", type=click.IntRange(1, 1000), default=1, help="Requests in each conversation."),
    click.option("--think_seconds", type=Finite(0, 3600), default=0, help="Between an answer and the next turn."),
    click.option("--trace", type=Path, metavar="FILE", help="Replay Mooncake's JSONL or Azure's CSV."),
    click.option("--skip", type=click.IntRange(min=0), default=0, help="Requests to leave out at the trace's start."),
    click.option("--time_scale", type=_SCALE, default=1, help="Multiplies the trace's times: 2 is half the rate."),
    click.option("--length_scale", type=_SCALE, default=1, help="Multiplies the trace's lengths."),
    click.option("--output_scale", type=_SCALE, help="For its outputs alone.  [default: --length_scale]"),
    click.option("--max_input_tokens", type=_TOKENS, default=MAX_TOKENS, help="Cuts its scaled prompts."),
    click.option("--max_output_tokens", type=_TOKENS, default=MAX_TOKENS, help="Cuts its scaled outputs."),
)
pattern_options = common.together(
    click.option(
        "--arrivals",
        type=click.Choice(["poisson", "bursty", "even"], case_sensitive=False),
        help="Their pattern.  [default: poisson, or the trace's]",
    ),
    click.option("--burstiness", type=Finite(1, 10), default=3, help="Bursty gaps' deviation over their mean."),
)
limit_options = common.together(
    click.option("--ttft_ms", type=_MILLISECONDS, default=2000, help="The limit on a request's time to first token."),
    click.option("--itl_ms", type=_MILLISECONDS, default=100, help="The limit on its inter-token latency."),
    click.option(
        "--itl_statistic",
        type=click.Choice(["mean", "p99", "max"], case_sensitive=False),
        default="mean",
        help="Of a request's gaps, the one that must meet that limit.",
    ),
)
options = common.together(
    click.option(
        "--requests", type=click.IntRange(1, MAX_REQUESTS), help="In a trial.  [default: 100, or a whole file]"
    ),
    shape_options,
    click.option(
        "--conversations", type=Path, metavar="FILE", help="Replay JSONL of `messages` and `tools`, by turns."
    ),
    click.option(
        "--streams", type=click.IntRange(0, _MOST_AT_ONCE), default=0, help="Steady ones, beside the requests."
    ),
    click.option("--stream_input_tokens", type=_TOKENS, default=32),
    click.option("--stream_output_tokens", type=click.IntRange(2, MAX_TOKENS), default=512, help="Then it is renewed."),
    click.option("--rate", type=_Several(Finite(1e-4, 1e6)), help="Open loop: requests a second, such as 0.5,1,2."),
    pattern_options,
    click.option("--concurrency", type=_Several(click.IntRange(1, _MOST_AT_ONCE)), help="Closed loop, such as 1,8,32."),
    click.option("--all_at_once", is_flag=True, help="The default, but for a trace."),
)


def workloads_of(flags: dict[str, Any]) -> list[Workload]:
    """A workload for each rate or concurrency. A goodput search gets one, at its first rate."""
    refuse_clashes(flags)
    if flags["arrivals"] and not (flags["rate"] or flags["goodput"]):
        raise click.UsageError("--arrivals needs --rate or --goodput")
    if flags["goodput"] and len(flags["rate"] or []) > 1:
        raise click.UsageError("--goodput takes one --rate, the first to try")
    source = "trace" if flags["trace"] else "file" if flags["conversations"] else None
    sessions = sessions_of(flags, flags["requests"] or (MAX_REQUESTS if source else _DEFAULT_REQUESTS))
    if (found := Workload(sessions).requests) < (flags["requests"] or 0):
        click.echo(f"Warning: the {source} has only {found} of the {flags['requests']} --requests", err=True)
    streams = workloads.steady_streams(flags["streams"], flags["stream_input_tokens"], flags["stream_output_tokens"])
    workload = partial(Workload, think_seconds=flags["think_seconds"], streams=streams)
    if flags["concurrency"]:
        return [workload(sessions, each) for each in flags["concurrency"]]
    if not (flags["rate"] or flags["goodput"]):
        return [workload(workloads.time_scaled(sessions, 0 if flags["all_at_once"] else flags["time_scale"]))]
    sessions = patterned(flags, sessions)
    return [workload(workloads.at_rate(sessions, rate)) for rate in flags["rate"] or [1.0]]


def sessions_of(flags: dict[str, Any], requests: int) -> tuple[UserSession, ...]:
    """The sessions that the flags describe, with `requests` requests in all, or fewer if a trace ends."""
    if path := flags.get("conversations"):
        return read_conversations(expand_home(path), flags["output_tokens"], requests)
    if flags["trace"]:
        every = read_trace(expand_home(flags["trace"]))
        if not (sessions := every[flags["skip"] :][:requests]):
            raise SetupError(f"{flags['trace']} has only {len(every)} requests, and --skip leaves none")
        scales = flags["length_scale"], flags["output_scale"] or flags["length_scale"]
        return workloads.length_scaled(sessions, *scales, flags["max_input_tokens"], flags["max_output_tokens"])
    shape = [flags[key] for key in ("input_tokens", "output_tokens", "prefix_tokens", "prefixes", "turns")]
    if flags["prefix_tokens"] + flags["turns"] * (flags["input_tokens"] + flags["output_tokens"]) > 2 * MAX_TOKENS:
        raise click.UsageError(f"a conversation would be longer than the limit of {2 * MAX_TOKENS:,} tokens")
    return workloads.synthetic(requests, *shape)


def patterned(flags: dict[str, Any], sessions: tuple[UserSession, ...]) -> tuple[UserSession, ...]:
    """The sessions with their pattern of arrival times, which can then be scaled to any rate."""
    if flags["arrivals"] or not flags["trace"]:
        variation = {"even": 0, "bursty": flags["burstiness"]}.get(flags["arrivals"], 1)
        sessions = workloads.arriving(sessions, 1, variation, flags["seed"])
    if math.isinf(workloads.mean_rate(sessions)):
        raise click.UsageError(
            "these requests would all begin at one moment, and so have no rate; give more --requests"
        )
    return sessions


def given_flags(flags: dict[str, Any]) -> set[str]:
    source = click.get_current_context().get_parameter_source
    return {name for name in flags if source(name) is click.core.ParameterSource.COMMANDLINE}


def refuse_clashes(flags: dict[str, Any]) -> None:
    """Refuses a flag that the others would leave without effect, since that would give a wrong figure."""
    given = given_flags(flags)
    for name in sorted(given):
        if name in _NEEDS and _NEEDS[name] in flags.keys() - given:
            raise click.UsageError(f"--{name} needs --{_NEEDS[name]}")
        if clashes := given.intersection(_EXCLUDES.get(name, ())):
            raise click.UsageError(f"give --{name} or --{min(clashes)}, not both")
    if "think_seconds" in given and flags["turns"] == 1 and "conversations" not in given:
        raise click.UsageError("--think_seconds needs --turns of 2 or more")
    if "burstiness" in given and flags["arrivals"] != "bursty":
        raise click.UsageError("--burstiness needs --arrivals bursty")
