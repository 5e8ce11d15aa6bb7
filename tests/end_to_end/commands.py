"""Runs a `baton` command to its end."""

import contextlib
import io
import os
import subprocess
from unittest import mock

from baton.cli import main
from tests.support.servers import BATON


def run(*args, env=None):
    return subprocess.run([*BATON, *map(str, args)], capture_output=True, text=True, env={**os.environ, **(env or {})})


def run_here(*args):
    """Runs a command that starts no server in this process, which saves the imports."""
    argv, out, err, code = ["baton", *map(str, args)], io.StringIO(), io.StringIO(), 0
    with mock.patch("sys.argv", argv), contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            main.run()
        except SystemExit as ending:
            code = ending.code
    return subprocess.CompletedProcess(argv, code, out.getvalue(), err.getvalue())


def assert_one_line(done, named):
    assert done.returncode != 0
    (line,) = done.stderr.splitlines()
    assert line.startswith("baton: error: ") and named in line
