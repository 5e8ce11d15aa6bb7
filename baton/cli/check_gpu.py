import sys
from typing import Any

import click

from baton.gpu_check import run
from baton.gpu_check.parts import DTYPES, HELP, REPORT_FILE, SHAPES, Options


@click.command("check-gpu")
@click.option("--gpu", default=0, help=HELP["gpu"])
@click.option("--dtype", type=click.Choice(DTYPES), default=DTYPES[0], help=HELP["dtype"])
@click.option("--shape", type=click.Choice(SHAPES), help=HELP["shape"])
@click.option("--layers", type=int, help=HELP["layers"])
@click.option("--checks_only", is_flag=True, help=HELP["checks_only"])
@click.option("--only", multiple=True, metavar="PART", help=HELP["only"])
@click.option("--budget", type=int, metavar="SECONDS", help=HELP["budget"])
@click.option("--jobs", type=int, help=HELP["jobs"])
@click.option("--report", default=REPORT_FILE, metavar="FILE", help=HELP["report"])
def check_gpu(**flags: Any) -> None:
    """Check and time an NVIDIA card with random weights, within ten minutes, and write a report. Fetches nothing.

    The exit code is 1 if a part failed, and 3 if none did but some were not run.
    """
    sys.exit(run.check_gpu(Options(**flags)))
