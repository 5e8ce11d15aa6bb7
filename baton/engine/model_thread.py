"""Runs an engine's steps on a thread of their own, so that its loop stays free to plan, send and listen."""

import queue
import threading
from collections import deque
from collections.abc import Callable

from baton.engine.chunk import ScheduledChunk
from baton.engine.engine import Engine
from baton.engine.executor import RunningStep, StepExecutor
from baton.protocol.request import Outcome

OnStepEnd = Callable[[list[ScheduledChunk], list[list[Outcome]]], None]


class ModelThread:
    def __init__(
        self, runner: StepExecutor, stages: int, on_step_end: OnStepEnd, on_error: Callable[[Exception], None]
    ) -> None:
        """Both are called on the model's thread. The loop answers each step's end by applying it, and then `feed`."""
        self._runner = runner
        self._stages = stages
        self._on_step_end, self._on_error = on_step_end, on_error
        # New steps, with how many the engine had applied when it planned them. None ends the thread.
        self._inbox: queue.SimpleQueue[tuple[list[RunningStep], int] | None] = queue.SimpleQueue()
        self._told_applied = 0
        self._thread = threading.Thread(target=self._run, name="model", daemon=True)
        self._thread.start()

    def feed(self, engine: Engine) -> None:
        """Hands over all that can be planned now."""
        steps = []
        while chunks := engine.plan():
            steps.append(self._runner.step_of(chunks))
        if steps or (self._stages > 1 and engine.steps > self._told_applied):
            self._told_applied = engine.steps
            self._inbox.put((steps, engine.steps))

    def close(self) -> None:
        self._inbox.put(None)
        self._thread.join()

    def _run(self) -> None:
        waiting, begun, finished, applied = deque[RunningStep](), deque[RunningStep](), 0, 0
        try:
            while True:
                # A pipeline's first stage gets its next step before this thread turns to the one that has arrived.
                while not (waiting or begun) or (self._stages > 1 and applied < finished) or not self._inbox.empty():
                    if (news := self._inbox.get()) is None:
                        return
                    waiting += news[0]
                    applied = news[1]
                while waiting and len(begun) < self._stages:
                    begun.append(waiting.popleft())
                    self._runner.begin(begun[-1])
                self._finish(begun.popleft())
                finished += 1
        except Exception as error:
            self._on_error(error)

    def _finish(self, step: RunningStep) -> None:
        self._on_step_end(step.chunks, self._runner.finish(step))
