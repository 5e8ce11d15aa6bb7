"""The threads that run an engine's steps and compile its grammars, so that its loop stays free to plan and listen."""

import queue
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Protocol

from baton.engine.engine import Engine
from baton.engine.executor import RunningStep, StepExecutor
from baton.engine.request_state import ChunkOutput, ScheduledChunk
from baton.grammars.compiler import GrammarCompiler
from baton.grammars.interface import Grammar
from baton.protocol.request import GrammarSpec

OnStepEnd = Callable[[list[ScheduledChunk], list[ChunkOutput]], None]
_Step = tuple[list[ScheduledChunk], RunningStep, Any]  # the model's thread only hands the chunks back
_PLANNING_SECONDS = 0.003  # for which the cores are kept between two steps
_GRAMMARS_AT_ONCE = 4  # so that a slow grammar holds up no quick one


class Pacer(Protocol):
    """Decides when each step runs, and on how many cores."""

    def describe(self, chunks: list[ScheduledChunk]) -> Any:
        """Returns what `begin` and `end` need to know of a step. Only this method is called on the engine's thread."""

    def begin(self, step: Any) -> None:
        """Returns once the step may run."""

    def end(self, step: Any, is_typical: bool) -> None:
        """`is_typical` says whether the time since `begin` was that of the step as it was described."""

    def rest(self) -> None:
        """Notes that no step is waiting."""


class ModelThread:
    def __init__(self, engine: Engine, executor: StepExecutor, stages: int, pacer: Pacer) -> None:
        self._pacer = pacer
        self._engine = engine
        self._executor = executor
        self._stages = stages
        # New steps, with how many the engine had applied when it planned them. None ends the thread.
        self._inbox: queue.SimpleQueue[tuple[list[_Step], int] | None] = queue.SimpleQueue()
        self._told_applied = 0

    def start(self, on_step_end: OnStepEnd, on_error: Callable[[Exception], None]) -> None:
        """Starts the thread, which calls both callbacks. Only it refers to them, so closing frees their owners."""
        self._thread = threading.Thread(target=self._run, args=[on_step_end, on_error], name="model", daemon=True)
        self._thread.start()

    def feed(self, planned: Iterator[list[ScheduledChunk]]) -> None:
        """Queues the steps. Call it after applying a step too, even with none: a pipeline waits to hear of that."""
        steps = [(chunks, self._executor.step_of(chunks), self._pacer.describe(chunks)) for chunks in planned]
        applied = self._engine.steps
        if steps or (self._stages > 1 and applied > self._told_applied):
            self._told_applied = applied
            self._inbox.put((steps, applied))

    def close(self) -> None:
        self._inbox.put(None)
        self._thread.join()

    def _run(self, on_step_end: OnStepEnd, on_error: Callable[[Exception], None]) -> None:
        waiting, begun, finished, applied = deque[_Step](), deque[_Step](), 0, 0
        try:
            while True:
                # A pipeline's first stage gets its next step before this thread turns to the one that has arrived.
                while not (waiting or begun) or (self._stages > 1 and applied < finished) or not self._inbox.empty():
                    if (update := self._next_update()) is None:
                        return
                    waiting += update[0]
                    applied = update[1]
                self._finish_one(waiting, begun, on_step_end)
                finished += 1
        except Exception as error:
            on_error(error)

    def _next_update(self) -> tuple[list[_Step], int] | None:
        try:
            return self._inbox.get(timeout=_PLANNING_SECONDS)
        except queue.Empty:
            self._pacer.rest()
            return self._inbox.get()

    def _finish_one(self, waiting: deque[_Step], begun: deque[_Step], on_step_end: OnStepEnd) -> None:
        self._pacer.begin((begun or waiting)[0][2])
        while waiting and len(begun) < self._stages:
            begun.append(waiting.popleft())
            self._executor.begin(begun[-1][1])
        chunks, step, described = begun.popleft()
        outputs = self._executor.finish(step)
        # A pipeline's steps overlap, and a step that was planned ahead skips the sequences that have ended.
        self._pacer.end(described, self._stages == 1 and len(step.chunks) == len(step.plan.chunks))
        on_step_end(chunks, outputs)


class GrammarThreads:
    def __init__(self, compiler: GrammarCompiler, wake_loop: Callable[[object], None]) -> None:
        self._compiler = compiler
        self._wake_loop = wake_loop
        self._threads = ThreadPoolExecutor(_GRAMMARS_AT_ONCE, "grammar")
        self._compiling: dict[GrammarSpec, Future[Grammar]] = {}

    def compile(self, spec: GrammarSpec) -> Future[Grammar]:
        """Starts compiling `spec`, unless that is under way. Only the loop's thread may call it."""
        self._compiling = {other: future for other, future in self._compiling.items() if not future.done()}
        if spec not in self._compiling:
            self._compiling[spec] = self._threads.submit(self._compiler.compile, spec)
            self._compiling[spec].add_done_callback(self._wake_loop)
        return self._compiling[spec]
