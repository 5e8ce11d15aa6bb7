"""A child process for work that may hang, swell or crash. It handles one call at a time.

Limits are on the child's CPU time and memory, never on the clock, so a busy machine changes no answer. If a child is
killed or frozen, its call is not at fault, and is retried on a fresh child.
"""

import asyncio
import contextlib
import logging
import math
from dataclasses import dataclass, field
from typing import Any

import psutil

from baton.errors import RequestError, SetupError
from baton.processes import ChildDied, ChildProcess, child_process

MAX_HELPER_BYTES = 2 << 30
MAX_ATTEMPTS = 3
FROZEN_SECONDS = 5.0  # a child with a call that uses no CPU time for this long is frozen
_WATCH_SECONDS = 0.1
_ABANDONED_CPU_SECONDS = 1.0  # an abandoned call may finish within this, which is cheaper than starting a new child

_log = logging.getLogger(__name__)
Json = dict[str, Any]


class TooCostly(Exception):
    """The call itself exceeds a limit. The message follows "it", as in "takes more than 2 GiB of memory"."""


class _Frozen(Exception):
    pass


@dataclass
class _Call:
    fields: Json
    answer: asyncio.Future[Json] = field(default_factory=asyncio.Future)
    attempts: int = 0


class HelperProcess:
    def __init__(self, name: str, module: str, setup: Json, max_cpu_seconds: float) -> None:
        self.started = asyncio.Event()
        self._name = name
        self._module = module
        self._setup = setup
        self._max_cpu_seconds = max_cpu_seconds
        self._queue: asyncio.Queue[_Call] = asyncio.Queue()

    async def ask(self, **fields: Any) -> Json:
        """Returns the child's answer. Raises `TooCostly`, or a 503 RequestError if every attempt loses its child."""
        self._queue.put_nowait(call := _Call(fields))
        return await call.answer

    async def run(self, on_demand: bool = False) -> None:
        """Keeps one child running, from the first call on if `on_demand`. Concurrent runs share the queue of calls."""
        while True:
            first = await self._queue.get() if on_demand else None
            async with child_process(self._module) as child:
                try:
                    await self._watch(child, _Call(self._setup), math.inf)
                except (ChildDied, _Frozen, TooCostly) as problem:
                    if not (on_demand or self.started.is_set() or isinstance(problem, _Frozen)):
                        raise SetupError(f"{self._module} {problem} while starting") from None
                    if not (first or self._queue.empty()):
                        first = self._queue.get_nowait()
                    self._retry(first, f"{problem} while starting")
                    await asyncio.sleep(1)
                    continue
                self.started.set()
                while await self._serve(child, first or await self._queue.get()):
                    first = None

    async def _serve(self, child: ChildProcess, call: _Call) -> bool:
        """Gives one call to the child, and returns whether the child can take another."""
        if call.answer.done():  # its client has hung up
            return True
        if not child.is_alive:  # through no fault of this call
            self._retry(None, str(await child.death()))
            self._queue.put_nowait(call)
            return False
        try:
            answer = await self._watch(child, call, self._max_cpu_seconds)
        except TooCostly as error:
            _log.warning("%s gave up on a request: it %s", self._name, error)
            _fail(call, error)
        except _Frozen as freeze:
            self._retry(call, str(freeze))
        except ChildDied as death:
            self._retry(call, str(death), has_crashed=not death.was_killed)
        else:
            if answer is not None and not call.answer.done():
                call.answer.set_result(answer)
            return answer is not None
        return False

    def _retry(self, call: _Call | None, problem: str, has_crashed: bool = False) -> None:
        _log.warning("%s %s; starting another", self._name, problem)
        if call is None:
            return
        call.attempts += 1
        if call.attempts < MAX_ATTEMPTS:
            self._queue.put_nowait(call)
        elif has_crashed:
            _fail(call, TooCostly(f"crashes {self._name}"))
        else:
            _fail(call, RequestError(f"{self._name} was lost {MAX_ATTEMPTS} times; try again", status=503))

    async def _watch(self, child: ChildProcess, call: _Call, max_cpu_seconds: float) -> Json | None:
        """Returns the answer, or None if the work was dropped because no one waits for it."""
        answer = asyncio.ensure_future(child.ask(**call.fields))
        began, _ = _usage(child)
        last, idle_polls = began, 0
        try:
            while not (await asyncio.wait([answer], timeout=_WATCH_SECONDS))[0]:
                cpu_seconds, memory_bytes = _usage(child)
                # Polls are counted instead of seconds, so that a router that was itself stopped blames no child.
                idle_polls, last = (0 if cpu_seconds > last else idle_polls + 1), cpu_seconds
                if call.answer.done() and cpu_seconds - began > _ABANDONED_CPU_SECONDS:
                    return None
                if memory_bytes > MAX_HELPER_BYTES:
                    raise TooCostly(f"takes more than {MAX_HELPER_BYTES >> 30} GiB of memory")
                if cpu_seconds - began > max_cpu_seconds:
                    raise TooCostly(f"takes more than {max_cpu_seconds:g} s of CPU time")
                if idle_polls * _WATCH_SECONDS > FROZEN_SECONDS:
                    raise _Frozen(f"used no CPU for {FROZEN_SECONDS:g} s")
            return answer.result()
        finally:
            answer.cancel()


def _fail(call: _Call, error: Exception) -> None:
    if not call.answer.done():
        call.answer.set_exception(error)


def _usage(child: ChildProcess) -> tuple[float, int]:
    """Returns the child's CPU seconds and resident bytes, or zeros once it has died."""
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(child.pid)
        return sum(process.cpu_times()[:2]), process.memory_info().rss
    return 0.0, 0
