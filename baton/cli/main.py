"""The `baton` command group. A mistake of the operator's is printed as one line, without a traceback."""

import io
import logging
import os
import sys

import click

from baton import __version__
from baton.cli.bench import bench
from baton.cli.check import check
from baton.cli.check_gpu import check_gpu
from baton.cli.disaggregated import disaggregated
from baton.cli.eval import evaluate
from baton.cli.generate import generate
from baton.cli.group import CommandGroup
from baton.cli.plan import plan
from baton.cli.schema import schema
from baton.cli.serve import serve
from baton.cli.status import status
from baton.errors import SetupError, printable

_SETTINGS = {"help_option_names": ["-h", "--help"], "token_normalize_func": lambda token: token.replace("-", "_")}


@click.group(
    cls=CommandGroup,
    commands=[disaggregated, serve, status, check, check_gpu, generate, evaluate, bench, plan, schema],
    context_settings=_SETTINGS,
)
@click.version_option(__version__, prog_name="baton")
def baton() -> None:
    """Serve a language model from a cluster whose answers do not depend on the cluster."""


def run() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name that the terminal cannot show must not end the run
    logging.basicConfig(format="baton: %(message)s")
    try:
        try:
            baton(prog_name="baton", standalone_mode=False)
        finally:
            if sys.stdout:
                sys.stdout.flush()
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(2)
    except OSError as error:  # such as a full disk under standard output
        print(f"baton: error: {printable(str(error))}", file=sys.stderr, flush=True)
        os._exit(1)  # or Python would try that output again, and report it again
    except (click.ClickException, SetupError) as error:
        message = error.format_message() if isinstance(error, click.ClickException) else str(error)
        print("baton: error:", printable(message), file=sys.stderr)
        sys.exit(getattr(error, "exit_code", 1))
