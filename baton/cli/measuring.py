"""What `baton eval` and `baton bench` share: the flags that say what to measure."""

import math
from pathlib import Path
from typing import Any

import click

from baton.cli import common
from baton.config.yaml_file import read_yaml
from baton.evals.targets import AGGREGATED, AS_WRITTEN, Target, split_names, split_target, url_target


class Finite(click.FloatRange):
    """click's own range lets NaN through."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if math.isnan(number := super().convert(value, param, ctx)):
            self.fail(f"{value} is not a number.", param, ctx)
        return number


target_options = common.together(
    click.option("-c", "--config", "--config_file", "path", type=Path, metavar="FILE", help="A cluster's YAML file."),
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


def targets_of(flags: dict[str, Any], with_baseline: bool = False) -> list[Target]:
    """The splits, then the URLs. `with_baseline` puts one plain worker before the splits."""
    path, targets = flags["path"], []
    names = [name for given in flags["splits"] for name in split_names(given)]
    if path:
        common.read_cluster_file(path, set(), model=flags["model"])  # so that the file's own faults name the file
        names = names or [AS_WRITTEN]
        if with_baseline:
            names = [AGGREGATED, *(name for name in names if name != AGGREGATED)]
        settings = read_yaml(path) | common.given(model=flags["model"])
        targets = [split_target(name, settings) for name in names]
    elif names:
        raise click.UsageError("--splits needs a cluster's file; give -c FILE")
    api_key = (flags["api_key"] or "").strip()
    targets += [url_target(url, None if path else flags["model"], api_key) for url in flags["urls"]]
    for number, target in enumerate(targets):
        if target.name in [other.name for other in targets[:number]]:
            raise click.UsageError(f"two targets are named {target.name}; a server can be named with --url NAME=URL")
    return targets
