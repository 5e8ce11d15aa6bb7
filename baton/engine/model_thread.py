"""Runs an engine's steps on a thread of their own, so that its loop stays free to plan, send and listen."""

import queue
import threading
from collections import deque
from collections.abc import Callable, Iterator

from baton.engine.chunk import ChunkOutput, ScheduledChunk
from baton.engine.engine import Engine
from baton.engine.executor import RunningStep, StepExecutor

OnStepEnd = Callable[[list[ScheduledChunk], list[ChunkOutput]], None]
_Step = tuple[list[ScheduledChunk], RunningStep]  # the model's thread only hands the chunks back


class ModelThread:
    def __init__(self, engine: Engine, executor: StepExecutor, stages: int) -> None:
        self._engine = engine
        self._executor = executor
        self._stages = stages
        # New steps, with how many the engine had applied when it planned them. None ends the thread.
        self._inbox: queue.SimpleQueue[tuple[list[_Step], int] | None] = queue.SimpleQueue()
        self._told_applied = 0

    def start(self, on_step_end: OnStepEnd, on_error: Callable[[Exception], None]) -> None:
        """Both callbacks run on the model's thread. Only that thread holds them, so its end leaves no cycle."""
        self._thread = threading.Thread(target=self._run, args=[on_step_end, on_error], name="model", daemon=True)
        self._thread.start()

    def feed(self, planned: Iterator[list[ScheduledChunk]]) -> None:
        """Queues the steps. Call it after applying a step too, even with none: a pipeline waits to hear of that."""
        steps, applied = [(chunks, self._executor.step_of(chunks)) for chunks in planned], self._engine.steps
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
                    if (update := self._inbox.get()) is None:
                        return
                    waiting += update[0]
                    applied = update[1]
                while waiting and len(begun) < self._stages:
                    begun.append(waiting.popleft())
                    self._executor.begin(begun[-1][1])
                self._finish(*begun.popleft(), on_step_end)
                finished += 1
        except Exception as error:
            on_error(error)

    def _finish(self, chunks: list[ScheduledChunk], step: RunningStep, on_step_end: OnStepEnd) -> None:
        on_step_end(chunks, self._executor.finish(step))
