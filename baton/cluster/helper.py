"""A child process for work that may hang, swell or crash. It answers one question at a time."""

import asyncio
import contextlib
from typing import Any

import psutil

from baton.cluster.child import Child, ChildDied, child_process
from baton.errors import SetupError

MAX_HELPER_BYTES = 2 << 30
_WATCH_SECONDS = 0.1

Json = dict[str, Any]


class Helper:
    def __init__(self, module: str, greeting: Json, max_seconds: float) -> None:
        self.started = asyncio.Event()
        self._module = module
        self._greeting = greeting
        self._max_seconds = max_seconds
        self._queue: asyncio.Queue[tuple[Json, asyncio.Future[Json]]] = asyncio.Queue()

    async def ask(self, **question: Any) -> Json:
        """The child's answer, or `{"gave_up": why}`."""
        answer: asyncio.Future[Json] = asyncio.Future()
        self._queue.put_nowait((question, answer))
        return await answer

    async def run(self) -> None:
        """Keeps one child. Run it several times over for several, which share the questions."""
        while True:
            async with child_process(self._module) as child:
                try:
                    await child.ask(**self._greeting)
                except ChildDied as death:
                    if not self.started.is_set():
                        raise SetupError(f"{self._module} {death} while starting") from None
                    await asyncio.sleep(1)
                    continue
                self.started.set()
                await self._serve(child)

    async def _serve(self, child: Child) -> None:
        """Returns when the child has to be replaced."""
        while True:
            question, answer = await self._queue.get()
            if answer.done():  # its client has hung up
                continue
            if not child.is_alive:  # through no fault of this question
                self._queue.put_nowait((question, answer))
                return
            result = await self._try(child, question)
            if not answer.done():
                answer.set_result(result)
            if "gave_up" in result:
                return

    async def _try(self, child: Child, question: Json) -> Json:
        answer = asyncio.ensure_future(child.ask(**question))
        try:
            async with asyncio.timeout(self._max_seconds):
                while not (await asyncio.wait([answer], timeout=_WATCH_SECONDS))[0]:
                    with contextlib.suppress(psutil.Error):
                        if psutil.Process(child.pid).memory_info().rss > MAX_HELPER_BYTES:
                            return {"gave_up": f"takes more than {MAX_HELPER_BYTES >> 30} GiB of memory"}
            return answer.result()
        except TimeoutError:
            return {"gave_up": f"takes more than {self._max_seconds:g} s"}
        except ChildDied:
            return {"gave_up": "crashes the compiler"}
        finally:
            answer.cancel()
