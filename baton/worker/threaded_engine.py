"""A loaded model and its engine in real time, as a worker and the Python API run them."""

import math
import time
from collections.abc import Callable
from functools import partial

from baton.distributed.leader import open_instance
from baton.distributed.tiers import InstanceTiers
from baton.engine.engine import Engine
from baton.engine.executor import StepExecutor
from baton.engine.loop import EngineLoop, LoopCore
from baton.engine.step_times import StepTimes
from baton.engine.threads import GrammarThreads, ModelThread
from baton.grammars.compiler import GrammarCompiler
from baton.kv_cache.memory_watch import MemoryWatch
from baton.protocol.awake import AwakeTime
from baton.runner.settings import EngineSettings
from baton.text.tokenizer import Tokenizer
from baton.worker.model_loader import ThreadedLoader
from baton.worker.step_pacer import StepPacer

LONGEST_WAIT_SECONDS = 0.5  # for an event while a step runs, so that a hang is noticed
_CHECK_SECONDS = 0.05
_SAVING_SECONDS = 5.0  # that an engine which ends waits for its disk tier


class Watchdog:
    """Tells a model that hangs from one that is only taking a long step."""

    def __init__(self, patience_seconds: float) -> None:
        self._patience_seconds = patience_seconds
        self._stalled_seconds = 0.0
        self._progress: int | None = None
        self._awake = AwakeTime()

    def is_hung(self, progress: int | None, now: float) -> bool:
        """Returns whether `progress`, a count that rises during a step and is None between steps, has stalled."""
        elapsed = self._awake.since_last_look(now)
        if progress is None or progress != self._progress:
            self._stalled_seconds = 0.0
        else:
            self._stalled_seconds += elapsed
        self._progress = progress
        return self._stalled_seconds > self._patience_seconds


class ThreadedEngine:
    """An engine whose steps and grammars run on other threads. `call_soon` hands results to the thread in `run`."""

    def __init__(
        self,
        settings: EngineSettings,
        threads: int,
        tokenizer: Tokenizer,
        grammars: GrammarCompiler,
        call_soon: Callable[..., None],
        open_pacer: Callable[[StepExecutor], StepPacer] = lambda _: StepPacer(),
    ) -> None:
        vocabulary = len(tokenizer.token_bytes), tokenizer.stop_tokens, tokenizer.encode_plain
        self.executor = StepExecutor(settings, partial(open_instance, settings, threads), *vocabulary)
        self.executor.warm_up()
        self.pacer = open_pacer(self.executor)
        grammar_threads = GrammarThreads(grammars, lambda _: call_soon(lambda: None))
        self.engine = engine = Engine(settings, self.executor, grammar_threads.compile, self.pacer.pacing)
        with self.executor.runner.closed_on_error():
            self._tiers = self._open_tiers(settings, call_soon) if settings.tiers.has_stores else None
        self._saving_ends: float | None = None
        is_on_host = settings.device.gpu is None
        self._memory = [MemoryWatch(pool, engine.layout.block_bytes, is_on_host) for pool in engine.kv.pools]
        self._model = ModelThread(engine, self.executor, settings.parallel.pipeline, self.pacer)
        self._call_soon = call_soon
        self.loader = ThreadedLoader(self.executor, settings, call_soon)

    def _open_tiers(self, settings: EngineSettings, call_soon: Callable[..., None]) -> InstanceTiers:
        if not (self.pacer.pacing or settings.tiers.always_loads) and (costs := self.executor.measure_costs()):
            self.engine.loader.times = StepTimes(costs)  # the Python API times no steps otherwise
        tiers = InstanceTiers(self.executor, self.engine.kv, settings, call_soon)
        self.engine.expect_loads()
        return tiers

    def run(
        self, core: LoopCore, wait: Callable[[], bool], hang_seconds: float, on_error: Callable[[Exception], None]
    ) -> bool:
        """Turns the loop until `wait`, which handles the next events, returns false. Returns false if the model hangs.

        `on_error` is called on the model's thread.
        """
        loop, watchdog = EngineLoop(core, self._model.feed, time.monotonic), Watchdog(hang_seconds)
        self._model.start(partial(self._call_soon, loop.apply), on_error)
        next_check = -math.inf
        while wait():
            if (now := time.monotonic()) >= next_check:
                if watchdog.is_hung(self.executor.progress if self.engine.is_stepping else None, now):
                    return False
                for watch in self._memory:
                    watch.look()
                if self.engine.is_stepping:
                    self.pacer.renew(self.executor.progress)
                next_check = now + _CHECK_SECONDS
            loop.turn()
        return True

    def has_saved(self) -> bool:
        """Whether the engine may end: its tiers have what they should, or have had their time since the first call."""
        self._saving_ends = self._saving_ends or time.monotonic() + _SAVING_SECONDS
        return time.monotonic() > self._saving_ends or not any(tier.is_saving for tier in self.engine.kv.tiers)

    def close(self) -> None:
        if self._tiers:
            self._tiers.close()
        self.executor.runner.close()  # first, since the model's thread may be waiting for another rank
        self._model.close()
        self.loader.close()
