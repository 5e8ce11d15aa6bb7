"""Helpers for the long-running coroutines of a launcher, a router or a Ray actor."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Collection
from typing import Any

_log = logging.getLogger(__name__)
_FIRST_BACKOFF_SECONDS, _LONGEST_BACKOFF_SECONDS = 0.5, 30.0


class BackgroundTasks:
    """Coroutines that run until they are stopped. Unlike a TaskGroup, they are tied to no block or parent task."""

    def __init__(self) -> None:
        self._tasks: list[asyncio.Future[Any]] = []

    def start(self, *coroutines: Awaitable[Any]) -> None:
        self._tasks += map(asyncio.ensure_future, coroutines)

    def check(self) -> None:
        """Raises the error of a task that has failed."""
        for task in self._tasks:
            if task.done() and not task.cancelled():
                task.result()

    async def run_until(self, *awaited: Awaitable[Any]) -> None:
        """Starts these too, waits until any task ends, and raises its error. The others run on until `stop`."""
        self.start(*awaited)
        await asyncio.wait(self._tasks, return_when=asyncio.FIRST_COMPLETED)
        self.check()

    async def stop(self) -> None:
        await cancel_all(self._tasks)


async def cancel_all(tasks: Collection[asyncio.Future[Any]]) -> None:
    """Cancels the tasks, and waits until they have cleaned up."""
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


async def run_together(*coroutines: Awaitable[Any]) -> None:
    """Runs the coroutines until one of them ends or the caller is cancelled, and then cancels the rest."""
    tasks = BackgroundTasks()
    try:
        await tasks.run_until(*coroutines)
    finally:
        await tasks.stop()


class RestartBackoff:
    """The pause before a process is restarted. It doubles for as long as the process keeps failing soon."""

    def __init__(self, report: Callable[[str], None] = _log.warning) -> None:
        self._report = report
        self._seconds, self._started_at = _FIRST_BACKOFF_SECONDS, time.monotonic()

    async def wait(self, problem: str, has_failed: bool = True) -> None:
        if not has_failed or time.monotonic() - self._started_at > 2 * _LONGEST_BACKOFF_SECONDS:
            self._seconds = _FIRST_BACKOFF_SECONDS
        self._report(f"{problem}; starting it again in {self._seconds:g} s")
        await asyncio.sleep(self._seconds)
        self._seconds, self._started_at = min(2 * self._seconds, _LONGEST_BACKOFF_SECONDS), time.monotonic()
