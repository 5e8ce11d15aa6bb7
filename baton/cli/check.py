"""`baton check`."""

from pathlib import Path
from typing import Any

import click

from baton.cli import common
from baton.cluster.plan import plan_only
from baton.cluster.summary import describe_plan


@click.command()
@common.cluster_options
def check(path: Path, **flags: Any) -> None:
    """Validate a cluster's file and print the resolved plan. Starts nothing, and fetches no weights."""
    no_effect: set[str] = set()
    plan, _ = plan_only(common.read_cluster_file(path, no_effect, **flags), no_effect)
    print(describe_plan(plan))
