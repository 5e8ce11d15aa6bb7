"""What the subcommands share."""

from pathlib import Path
from typing import Any

import click

from baton.cluster.config import ClusterConfig, validate
from baton.cluster.host import this_host
from baton.cluster.local import open_port, run_cluster
from baton.cluster.plan import make_plan
from baton.cluster.yaml_file import read_yaml
from baton.errors import SetupError
from baton.models.locate import locate_model

START_TIMEOUT_SECONDS = 1800

config_option = click.option(
    "-c", "--config", "--config_file", "path", required=True, type=Path, metavar="FILE", help="The cluster's YAML file."
)
model_option = click.option("--model", help="A hub id or folder, in place of the file's.")
port_option = click.option("--port", type=click.IntRange(0, 65535), help="The HTTP port; 0 picks a free one.")
host_option = click.option("--host", "hostname", help="The address to listen on. Default: localhost.")
name_option = click.option("--served_model_name", help="The model's name in the API. Default: as it was given.")


def given(**flags: Any) -> dict[str, Any]:
    return {key: value for key, value in flags.items() if value is not None}


def read_cluster_file(path: Path, no_effect: set[str], **flags: Any) -> ClusterConfig:
    config = validate(ClusterConfig, {**read_yaml(path), **given(**flags)}, str(path), no_effect)
    if not config.model:
        raise SetupError(f"{path} names no model; add `model:` to it, or pass --model")
    return config


def launch(config: ClusterConfig, no_effect: set[str], start_timeout_seconds: float, joinable: bool = False) -> None:
    assert config.model
    with open_port(config.hostname, config.port) as listener:
        # Planning needs no weights, so a model that cannot fit is refused before they are fetched.
        plan = make_plan(config, locate_model(config.model, with_weights=False), this_host(), no_effect, joinable)
        if plan.launched:
            plan = make_plan(config, locate_model(config.model), this_host(), no_effect, joinable)
        run_cluster(plan, listener, start_timeout_seconds)
