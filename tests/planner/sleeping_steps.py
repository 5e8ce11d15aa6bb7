"""A worker that loads `processor` sleeps through each step for a known time, whatever else its machine is doing."""

import time

from baton.engine.executor import StepExecutor

STEP_SECONDS, ROW_SECONDS, DRAW_SECONDS, PAIR_SECONDS, KEY_SECONDS = 12e-3, 0.6e-3, 0.5e-3, 0.3e-6, 2e-6


def _seconds(chunk):
    rows, draws = chunk.end - chunk.start, len(chunk.samplers)
    attention = KEY_SECONDS * chunk.end if rows == 1 else PAIR_SECONDS * rows * (chunk.start + chunk.end + 1) / 2
    return ROW_SECONDS * rows + DRAW_SECONDS * draws + attention


def _sleep_through_steps():
    begin, finish = StepExecutor.begin, StepExecutor.finish

    def timed_begin(runner, step):
        runner.began = time.monotonic()
        begin(runner, step)

    def late_finish(runner, step):
        results = finish(runner, step)
        time.sleep(max(0, runner.began + STEP_SECONDS + sum(map(_seconds, step.live)) - time.monotonic()))
        return results

    StepExecutor.begin, StepExecutor.finish = timed_begin, late_finish


def __getattr__(name):
    if name != "processor":
        raise AttributeError(name)
    _sleep_through_steps()
    return lambda request_id, logits, tokens: None
