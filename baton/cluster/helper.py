"""A child process for work that may hang, swell or crash. It answers one question at a time.

Limits are on the child's CPU time and memory, never on the clock, so a busy machine changes no answer. A child that is
killed or frozen says nothing about its question, which goes to a fresh one.
"""

import asyncio
import contextlib
import logging
import math
from dataclasses import dataclass, field
from typing import Any

import psutil

from baton.cluster.child import ChildDied, ChildProcess, child_process
from baton.errors import RequestError, SetupError

MAX_HELPER_BYTES = 2 << 30
MAX_ATTEMPTS = 3
FROZEN_SECONDS = 5.0  # with a question, and no CPU time used
_WATCH_SECONDS = 0.1
_ABANDONED_CPU_SECONDS = 1.0  # for a client that has left; less is cheaper to finish than a new child is to start

_log = logging.getLogger(__name__)
Json = dict[str, Any]


class TooCostly(Exception):
    """The question itself is at fault. The message goes on from "it", as in "takes more than 2 GiB of memory"."""


class _Frozen(Exception):
    pass


@dataclass
class _Question:
    fields: Json
    answer: asyncio.Future[Json] = field(default_factory=asyncio.Future)
    attempts: int = 0


class HelperProcess:
    def __init__(self, name: str, module: str, greeting: Json, max_cpu_seconds: float) -> None:
        self.started = asyncio.Event()
        self._name = name
        self._module = module
        self._greeting = greeting
        self._max_cpu_seconds = max_cpu_seconds
        self._queue: asyncio.Queue[_Question] = asyncio.Queue()

    async def ask(self, **fields: Any) -> Json:
        """Raises `TooCostly`, or a RequestError with status 503 if child after child is lost."""
        self._queue.put_nowait(question := _Question(fields))
        return await question.answer

    async def run(self, on_demand: bool = False) -> None:
        """Keeps one child, or starts one when it is needed. Several runs share the questions."""
        while True:
            first = await self._queue.get() if on_demand else None
            async with child_process(self._module) as child:
                try:
                    await self._watch(child, _Question(self._greeting), math.inf)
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

    async def _serve(self, child: ChildProcess, question: _Question) -> bool:
        """Returns whether the child can take another."""
        if question.answer.done():  # its client has hung up
            return True
        if not child.is_alive:  # through no fault of this question
            self._retry(None, str(await child.death()))
            self._queue.put_nowait(question)
            return False
        try:
            answer = await self._watch(child, question, self._max_cpu_seconds)
        except TooCostly as error:
            _log.warning("%s gave up on a request: it %s", self._name, error)
            _fail(question, error)
        except _Frozen as freeze:
            self._retry(question, str(freeze))
        except ChildDied as death:
            self._retry(question, str(death), has_crashed=not death.was_killed)
        else:
            if answer is not None and not question.answer.done():
                question.answer.set_result(answer)
            return answer is not None
        return False

    def _retry(self, question: _Question | None, problem: str, has_crashed: bool = False) -> None:
        _log.warning("%s %s; starting another", self._name, problem)
        if question is None:
            return
        question.attempts += 1
        if question.attempts < MAX_ATTEMPTS:
            self._queue.put_nowait(question)
        elif has_crashed:
            _fail(question, TooCostly(f"crashes {self._name}"))
        else:
            _fail(question, RequestError(f"{self._name} was lost {MAX_ATTEMPTS} times; try again", status=503))

    async def _watch(self, child: ChildProcess, question: _Question, max_cpu_seconds: float) -> Json | None:
        """Returns the answer, or None if the work was dropped because no one waits for it."""
        answer = asyncio.ensure_future(child.ask(**question.fields))
        began, _ = _usage(child)
        last, idle_turns = began, 0
        try:
            while not (await asyncio.wait([answer], timeout=_WATCH_SECONDS))[0]:
                cpu_seconds, memory_bytes = _usage(child)
                # Turns are counted, so that a router that was itself stopped blames no child.
                idle_turns, last = (0 if cpu_seconds > last else idle_turns + 1), cpu_seconds
                if question.answer.done() and cpu_seconds - began > _ABANDONED_CPU_SECONDS:
                    return None
                if memory_bytes > MAX_HELPER_BYTES:
                    raise TooCostly(f"takes more than {MAX_HELPER_BYTES >> 30} GiB of memory")
                if cpu_seconds - began > max_cpu_seconds:
                    raise TooCostly(f"takes more than {max_cpu_seconds:g} s of CPU time")
                if idle_turns * _WATCH_SECONDS > FROZEN_SECONDS:
                    raise _Frozen(f"used no CPU for {FROZEN_SECONDS:g} s")
            return answer.result()
        finally:
            answer.cancel()


async def run_together(*runs: Any) -> None:
    """Until one of these coroutines fails, or the caller is cancelled."""
    tasks = [asyncio.ensure_future(run) for run in runs]
    try:
        ended, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        ended.pop().result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)


def _fail(question: _Question, error: Exception) -> None:
    if not question.answer.done():
        question.answer.set_exception(error)


def _usage(child: ChildProcess) -> tuple[float, int]:
    """CPU seconds and resident bytes; zeros once it has died."""
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(child.pid)
        return sum(process.cpu_times()[:2]), process.memory_info().rss
    return 0.0, 0
