"""Tries each new grammar in a process that can be killed, before any worker sees it."""

import asyncio
import contextlib
import hashlib
from collections import OrderedDict
from dataclasses import asdict
from pathlib import Path

import psutil

from baton.cluster.child import Child, ChildDied, child_process
from baton.errors import RequestError, SetupError
from baton.protocol.request import GrammarSpec

MAX_COMPILE_SECONDS = 20.0
MAX_COMPILE_BYTES = 2 << 30
_REMEMBERED = 4096
_WATCH_SECONDS = 0.1


class GrammarChecker:
    def __init__(self, folders: tuple[Path, Path], max_seconds: float = MAX_COMPILE_SECONDS) -> None:
        self.started = asyncio.Event()
        self._folders = folders  # the tokenizer's and the model's
        self._max_seconds = max_seconds
        self._problems: OrderedDict[bytes, str | None] = OrderedDict()  # the verdicts on recent grammars
        self._queue: asyncio.Queue[tuple[GrammarSpec, asyncio.Future[str | None]]] = asyncio.Queue()

    async def check(self, spec: GrammarSpec) -> None:
        key = hashlib.sha256(repr(spec).encode()).digest()
        if key not in self._problems:
            verdict: asyncio.Future[str | None] = asyncio.Future()
            self._queue.put_nowait((spec, verdict))
            self._problems[key] = await verdict
            if len(self._problems) > _REMEMBERED:
                self._problems.popitem(last=False)
        self._problems.move_to_end(key)
        if problem := self._problems[key]:
            raise RequestError(f"response_format cannot be enforced: {problem}", "response_format")

    async def run(self) -> None:
        while True:
            async with child_process("baton.worker.grammar_check") as child:
                try:
                    await child.ask(folders=list(map(str, self._folders)))
                except ChildDied as death:
                    if not self.started.is_set():
                        raise SetupError(f"the grammar checker {death} while starting") from None
                    await asyncio.sleep(1)
                    continue
                self.started.set()
                await self._serve(child)

    async def _serve(self, child: Child) -> None:
        """Returns when the child has to be replaced."""
        while True:
            spec, verdict = await self._queue.get()
            if verdict.done():  # its client has hung up
                continue
            if not child.is_alive:  # through no fault of this grammar
                self._queue.put_nowait((spec, verdict))
                return
            problem, child_is_fit = await self._try(child, spec)
            if not verdict.done():
                verdict.set_result(problem)
            if not child_is_fit:
                return

    async def _try(self, child: Child, spec: GrammarSpec) -> tuple[str | None, bool]:
        answer = asyncio.ensure_future(child.ask(**asdict(spec)))
        try:
            async with asyncio.timeout(self._max_seconds):
                while not (await asyncio.wait([answer], timeout=_WATCH_SECONDS))[0]:
                    with contextlib.suppress(psutil.Error):
                        if psutil.Process(child.pid).memory_info().rss > MAX_COMPILE_BYTES:
                            return f"compiling it takes more than {MAX_COMPILE_BYTES >> 30} GiB of memory", False
            return answer.result()["problem"], True
        except TimeoutError:
            return f"compiling it takes more than {self._max_seconds:g} s", False
        except ChildDied:
            return "it crashes the grammar compiler", False
        finally:
            answer.cancel()
