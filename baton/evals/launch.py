"""Starts a target's cluster as a user would, and leaves nothing of it behind."""

import asyncio
import contextlib
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator, Coroutine
from pathlib import Path
from typing import Any, TypeVar

import psutil
import uvloop
import yaml

from baton.errors import SetupError
from baton.evals.client import Client, connect
from baton.evals.output import say
from baton.evals.targets import Target
from baton.lifeline import die_with_parent
from baton.processes import start_child, stop_signals

_POLL_SECONDS = 0.05
_STOP_SECONDS = 10

Result = TypeVar("Result")


def run_until_signal(work: Coroutine[Any, Any, Result], if_interrupted: str = "Interrupted.") -> Result:
    """Runs `work`. SIGINT, SIGTERM or SIGHUP cancels it, so that it cleans up, and then ends the process."""
    received: list[int] = []

    async def guarded() -> Result:
        task = asyncio.ensure_future(work)

        def interrupt(number: int) -> None:
            received.append(number)
            task.cancel()

        for number in stop_signals():
            asyncio.get_running_loop().add_signal_handler(number, interrupt, number)
        return await task

    try:
        return uvloop.run(guarded())
    except asyncio.CancelledError:
        say(if_interrupted)
        sys.exit(128 + received[0])
    except ExceptionGroup as group:  # from a task group, whose first failure cancelled the rest
        error: Exception = group
        while isinstance(error, ExceptionGroup):
            error = error.exceptions[0]
        raise error from error.__cause__


async def check_reachable(targets: list[Target]) -> None:
    """Connects to each URL once, so that a mistyped one is reported before any target has run."""
    for target in targets:
        if target.url:
            async with connect(target.url, target.api_key, target.model, 1):
                pass


@contextlib.asynccontextmanager
async def reach(target: Target, log: Path, timeout_seconds: float) -> AsyncIterator[Client]:
    """Yields a client of the target. A target with no URL is started for the block, and its output added to `log`."""
    async with contextlib.AsyncExitStack() as stack:
        url, pid = (target.url, None) if target.url else await stack.enter_async_context(started_cluster(target, log))
        client = await stack.enter_async_context(connect(url, target.api_key, target.model, timeout_seconds))
        client.pid = pid
        yield client


@contextlib.asynccontextmanager
async def started_cluster(target: Target, log: Path) -> AsyncIterator[tuple[str, int]]:
    """Starts a target for the block, and yields its URL and the id of its router's process."""
    say(f"Starting {target.name}; its output goes to {log}")
    # The settings may hold a secret. A file with no name cannot be left behind.
    with tempfile.TemporaryFile("w+") as settings, log.open("a") as output:
        yaml.safe_dump({**(target.settings or {}), "enable_batches": False}, settings)  # stored jobs are a server's
        settings.seek(0)
        print(f"--- {target.name}", file=output, flush=True)
        start = output.tell()
        options: dict[str, Any] = {"stdin": settings, "stdout": output, "stderr": output, "preexec_fn": die_with_parent}
        process = start_child("baton", "disaggregated", "-c", "/dev/stdin", one_thread=False, **options)
    try:
        while True:  # the cluster has a start timeout of its own
            has_failed = process.poll() is not None
            printed = log.read_bytes()[start:].decode(errors="replace")
            if ready := re.search(r"^Ready at (\S+) ", printed, re.MULTILINE):
                break
            if has_failed:
                last_line = printed.strip().rpartition("\n")[2].removeprefix("baton: error: ")
                raise SetupError(f"{target.name} did not start: {last_line or f'exit code {process.returncode}'}")
            await asyncio.sleep(_POLL_SECONDS)
        yield ready[1], process.pid
    finally:
        _stop(process)


def has_ended(pid: int) -> bool:
    """Whether the router of a `started_cluster` has ended. Nothing waits for it until the block does."""
    return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


def _stop(process: subprocess.Popen[bytes]) -> None:
    """Stops the cluster and its descendants. It never awaits, so a second Ctrl-C cannot cut it short."""
    if process.poll() is not None:
        return
    children = psutil.Process(process.pid).children(recursive=True)
    process.send_signal(signal.SIGINT)  # SIGTERM would wait for open requests
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(_STOP_SECONDS)
    process.kill()
    process.wait()
    for child in children:
        with contextlib.suppress(psutil.NoSuchProcess):
            child.kill()
