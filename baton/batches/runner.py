"""Sends a job's pending lines to a server, a bounded number at a time, and writes each result as it comes."""

import asyncio
import math
from collections import Counter, deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import msgspec

from baton.api.bodies import BATCH_OPENING
from baton.api.model_facts import ModelFacts
from baton.batches.lines import Line
from baton.batches.models import (
    RETRY_SECONDS,
    Pins,
    Server,
    Unavailable,
    check_unchanged,
    is_pinned,
    pins_of,
    wait_until_ready,
)
from baton.batches.results import Result, ResultWriter, result_of

_OPEN_IN_BATCHES = 2  # so that a worker always has the next request at hand
_MOST_OPEN_PROMPTS, _MOST_OPEN_BYTES = 4096, 64 << 20
_MOST_AT_ONCE = 16  # lines that start together, after which a router's live streams get a turn
# How often a line may get each status before that is its result. The server is seen to be well between two tries.
# A 502 blames a line for its workers' deaths. It may only have been near them, but each try may cost more workers.
_MOST_TRIES = {429: math.inf, 503: 100, 502: 4, 401: 2, 404: 2}
_WATCH_SECONDS = 10.0


class _Problem(msgspec.Struct):
    message: str
    code: Any = None
    type: str = "error"


class _Answer(msgspec.Struct):
    system_fingerprint: str = ""
    error: _Problem | None = None


def window_for(facts: dict[str, ModelFacts]) -> int:
    """Returns how many prompts a job on these models keeps open."""
    slots = max((each.batch_slots for each in facts.values()), default=_MOST_AT_ONCE)
    return max(1, min(_OPEN_IN_BATCHES * slots, _MOST_OPEN_PROMPTS))


@dataclass(eq=False)
class JobRunner:
    """`run` returns once every line has a result. It raises `Unavailable`, `ModelChanged` or an OSError."""

    server: Server
    pins: Pins
    pending: Iterator[tuple[int, Line]]  # read on another thread
    writer: ResultWriter
    patience_seconds: float  # for a server that does not answer
    on_wait: Callable[[str], None] = lambda cause: None

    def __post_init__(self) -> None:
        self._results: deque[Result] = deque()
        self._open: dict[asyncio.Task[None], Line] = {}
        self._open_prompts = self._open_bytes = self._window = 0
        self._has_more, self._has_changed = True, asyncio.Event()
        self._failure: BaseException | None = None
        self._recheck: asyncio.Task[None] | None = None

    async def run(self) -> None:
        await self._check_server()
        watch = asyncio.create_task(self._watch_server())
        watch.add_done_callback(self._on_end)
        with ThreadPoolExecutor(1, "batch") as thread:
            try:
                while self._has_more or self._open or self._results or self._failure:
                    self._has_changed.clear()
                    room = self._window - self._open_prompts, _MOST_OPEN_BYTES - self._open_bytes
                    taken = await asyncio.wrap_future(thread.submit(self._write_and_take, *room))
                    for index, line in taken:
                        self._start(index, line)
                    if self._failure:
                        raise self._failure
                    if self._open and len(taken) < _MOST_AT_ONCE:
                        await self._has_changed.wait()
            finally:
                for task in filter(None, [*self._open, self._recheck, watch]):
                    task.cancel()
                thread.submit(self._write_and_take, 0, 0)

    def _write_and_take(self, prompts: int, size: int) -> list[tuple[int, Line]]:
        while self._results:
            self.writer.add(self._results.popleft())
        taken: list[tuple[int, Line]] = []
        while self._has_more and prompts > 0 and size > 0 and len(taken) < _MOST_AT_ONCE:
            if item := next(self.pending, None):
                taken.append(item)
                prompts, size = prompts - item[1].prompts, size - len(item[1].body)
            else:
                self._has_more = False
        return taken

    def _start(self, index: int, line: Line) -> None:
        task = asyncio.create_task(self._add_result(index, line))
        task.add_done_callback(self._on_end)
        self._open[task] = line
        self._open_prompts, self._open_bytes = self._open_prompts + line.prompts, self._open_bytes + len(line.body)

    def _on_end(self, task: asyncio.Task[None]) -> None:
        if line := self._open.pop(task, None):
            self._open_prompts, self._open_bytes = self._open_prompts - line.prompts, self._open_bytes - len(line.body)
        if not task.cancelled():
            self._failure = task.exception() or self._failure
        self._has_changed.set()

    async def _add_result(self, index: int, line: Line) -> None:
        self._results.append(await self._result_of(index, line))

    async def _result_of(self, index: int, line: Line) -> Result:
        if line.problem:
            return result_of(index, line, problem=line.problem)
        if line.model and line.model not in self.pins:
            return result_of(index, line, problem=f"the model {line.model!r} is not served", code="model_not_found")
        own = [BATCH_OPENING, b'"model":' + msgspec.json.encode(line.model), line.body[1:-1]]
        body, tries = b",".join(filter(None, own)) + b"}", Counter[int]()
        while True:
            status, text, answer = await self._post(line.url, body)
            tries[status] += 1
            if not answer.error:
                return result_of(index, line, status, text)
            if tries[status] >= _MOST_TRIES.get(status, 1):
                code = str(answer.error.code or answer.error.type)
                return result_of(index, line, status if text else 0, text, answer.error.message, code)
            if not self._recheck or self._recheck.done():
                self._recheck = asyncio.create_task(self._check_server(RETRY_SECONDS))
            await asyncio.shield(self._recheck)

    async def _post(self, url: str, body: bytes) -> tuple[int, bytes, _Answer]:
        """Whatever is not an answer of the job's own model counts as a 503, such as a proxy's page."""
        try:
            status, text = await self.server.call(url, body)
            answer = msgspec.json.decode(text, type=_Answer)
            if answer.error or (status == 200 and is_pinned(answer.system_fingerprint, self.pins)):
                return status, text, answer
            cause = f"the server answers with HTTP {status}, and not from the job's model"
        except Unavailable as error:
            cause = str(error)
        except ValueError:
            cause = f"the server answers with HTTP {status}, and not in JSON"
        return 503, b"", _Answer(error=_Problem(cause, "server_error"))

    async def _watch_server(self) -> None:
        """A line may take any time, so only another question tells a frozen server from a busy one."""
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            if not self._recheck or self._recheck.done():
                await wait_until_ready(self.server, (), self.patience_seconds, self.on_wait)

    async def _check_server(self, after_seconds: float = 0.0) -> None:
        """Waits until the job's models are ready, and checks that they are the same."""
        await asyncio.sleep(after_seconds)
        facts = await wait_until_ready(self.server, self.pins, self.patience_seconds, self.on_wait)
        check_unchanged(self.pins, pins_of(facts))
        self._window = window_for(facts)
