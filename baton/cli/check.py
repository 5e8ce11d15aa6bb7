"""`baton check`."""

from pathlib import Path
from typing import Any

import click

from baton.cli import common
from baton.cluster.http import refuse_open_access
from baton.cluster.plan import plan_only
from baton.cluster.secret import cluster_secret
from baton.cluster.summary import describe_plan


@click.command()
@common.cluster_options
def check(path: Path, **flags: Any) -> None:
    """Validate a cluster's file and print the resolved plan. Starts nothing, and fetches no weights."""
    no_effect: set[str] = set()
    config = common.read_cluster_file(path, no_effect, **flags)
    refuse_open_access(config)
    if config.cluster_secret_file:
        cluster_secret(True, config.cluster_secret_file)
    plan, _ = plan_only(config, no_effect)
    print(describe_plan(plan))
