"""`baton check`."""

from pathlib import Path

import click

from baton.cli import common
from baton.cluster.host import this_host
from baton.cluster.plan import make_plan
from baton.cluster.summary import describe_plan
from baton.models.locate import locate_model
from baton.router.intake import Intake


@click.command()
@common.config_option
@common.model_option
def check(path: Path, model: str | None) -> None:
    """Validate a cluster's file and print the resolved plan. Starts nothing, and fetches no weights."""
    no_effect: set[str] = set()
    config = common.read_cluster_file(path, no_effect, model=model)
    assert config.model
    plan = make_plan(config, locate_model(config.model, with_weights=False), this_host(), no_effect)
    Intake(plan.model_name, plan.model_folder)  # reads the tokenizer and the chat template
    print(describe_plan(plan))
