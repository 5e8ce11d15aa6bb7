"""The flags and the steps that `baton eval` and `baton bench` share."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from baton.cli import common
from baton.evals.targets import AGGREGATED, AS_WRITTEN, Target, split_names, split_target, url_target

_ORIGINAL = "original"


class Finite(click.FloatRange):
    """A range of floats that refuses NaN, which click's own lets through."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if math.isnan(number := super().convert(value, param, ctx)):
            self.fail(f"{value} is not a number.", param, ctx)
        return number


target_options = common.together(
    common.config_option(help="A cluster's YAML file."),
    common.set_option,
    click.option(
        "--splits",
        multiple=True,
        metavar="LIST",
        help="Layouts of that cluster to start in turn, such as agg,1x1,2x1:zmq,1x2:max_num_tokens=64.  "
        "[default: file, the layout as written]",
    ),
    click.option("--url", "urls", multiple=True, metavar="[NAME=]URL", help="A running server. May be repeated."),
    click.option("--model", help="In place of the file's; without a file, the name to ask each server for."),
    click.option("--api_key", envvar="OPENAI_API_KEY", help="For each --url.  [default: $OPENAI_API_KEY]"),
    click.option("--out", type=Path, metavar="DIR", help="For the results.  [default: a new folder]"),
    click.option("--seed", type=click.IntRange(0, 2**31 - 1), default=0),
    click.option("--timeout", type=Finite(0, 86400, min_open=True), default=1800, help="Seconds for a request."),
)


def cluster_settings(flags: dict[str, Any]) -> dict[str, Any]:
    """The keys of the `-c` file, validated here so that an error names the file and not a split."""
    common.read_cluster_file(flags["path"], set(), flags["assignments"], model=flags["model"])
    return common.file_settings(flags["path"], flags["assignments"], model=flags["model"])


def targets_of(flags: dict[str, Any], with_baseline: bool = False) -> list[Target]:
    """The targets that the flags name: the splits, then the URLs. `with_baseline` puts one plain worker first."""
    path, targets, names = flags["path"], [], split_names(",".join(flags["splits"]))
    if path:
        settings = cluster_settings(flags)
        names = names or [AS_WRITTEN]
        if with_baseline:
            names = [AGGREGATED, *(name for name in names if name != AGGREGATED)]
        targets = [split_target(name, settings) for name in names]
    elif names:
        raise click.UsageError("--splits needs a cluster's file; give -c FILE")
    elif flags["assignments"]:
        raise click.UsageError("--set needs a cluster's file; give -c FILE")
    api_key = (flags["api_key"] or "").strip()
    targets += [url_target(url, None if path else flags["model"], api_key) for url in flags["urls"]]
    for number, target in enumerate(targets):
        if target.name in [other.name for other in targets[:number]]:
            raise click.UsageError(f"two targets are named {target.name}; a server can be named with --url NAME=URL")
    return targets


def beside_original(flags: dict[str, Any]) -> list[Target]:
    """The original model on one worker, and then the targets that the flags name. `--model` alone is one worker."""
    targets, settings = targets_of(flags, with_baseline=True), {}
    if flags["path"]:
        settings = {key: value for key, value in cluster_settings(flags).items() if key != "revision"}
    elif not targets:
        if not (flags["model"] or flags["quantization"]):
            raise click.UsageError(
                "--original needs the quantized model too: give --model, --quantization, -c or --url"
            )
        keys = {"model": flags["model"] or flags["original"], "quantization": flags["quantization"] or "auto"}
        targets = [replace(split_target(AGGREGATED, keys), name="quantized")]
    if any(target.name == _ORIGINAL for target in targets):
        raise click.UsageError(f"two targets are named {_ORIGINAL}")
    original = split_target(f"{AGGREGATED}:quantization=auto", settings | {"model": flags["original"]})
    return [replace(original, name=_ORIGINAL), *targets]
