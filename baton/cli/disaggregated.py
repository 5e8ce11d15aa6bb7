"""`baton disaggregated`."""

from pathlib import Path
from typing import Any

import click

from baton.cli import common


@click.command()
@common.cluster_options
@click.option(
    "-t",
    "--server_start_timeout",
    type=click.IntRange(1, 86400),
    default=common.START_TIMEOUT_SECONDS,
    show_default=True,
    help="Seconds to wait for every worker.",
)
def disaggregated(path: Path, server_start_timeout: int, **flags: Any) -> None:
    """Start the router and its context and generation workers."""
    no_effect: set[str] = set()
    common.launch(common.read_cluster_file(path, no_effect, **flags), no_effect, server_start_timeout)
