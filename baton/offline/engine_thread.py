"""An engine on a thread of its own, so that a caller's Ctrl-C can never land in the middle of a step."""

import contextlib
import logging
import math
import os
import queue
import threading
import time
import uuid
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from baton.engine.loop import LocalCore
from baton.engine.request_state import CropState
from baton.errors import RequestError, first_line
from baton.frontend.output_processor import violation_error
from baton.grammars.compiler import GrammarCompiler
from baton.grammars.validation import violation
from baton.offline.request import OfflineRequest
from baton.protocol.messages import TRIAL_MARK, Hold, WeightsRef
from baton.protocol.request import Failure, Outcome, PromptOutput, Request, Token
from baton.text.tokenizer import Tokenizer
from baton.worker.settings import WorkerSettings
from baton.worker.threaded_engine import LONGEST_WAIT_SECONDS, ThreadedEngine
from baton.worker.weights_keeper import WeightsKeeper

_log = logging.getLogger(__name__)


class _Swap(NamedTuple):
    trial: str
    source: str
    aborts: bool
    check: Callable[[set[str]], None]
    done: Future[str]


def _raise(error: Exception) -> None:
    raise error


class EngineThread:
    """Runs the Python API's requests. Any thread may call `submit`, `cancel` and `close`."""

    def __init__(self, worker: WorkerSettings, tokenizer: Tokenizer) -> None:
        self._calls = calls = queue.SimpleQueue[Callable[[], None]]()

        # Nothing of the engine refers back to this object, so the model is freed without the cycle collector.
        def call_soon(work: Callable[..., None], *args: object) -> None:
            calls.put(partial(work, *args))

        self._threaded = ThreadedEngine(worker.engine, worker.threads, tokenizer, GrammarCompiler(tokenizer), call_soon)
        self.engine, self.executor = self._threaded.engine, self._threaded.executor
        # A lone rank is the caller's own process, where a stall is a debugger's doing or a slow processor's.
        self._hang_seconds = worker.hang_timeout_seconds if worker.engine.parallel.ranks > 1 else math.inf
        self._pid = os.getpid()
        self._requests: dict[str, OfflineRequest] = {}
        self._weights = WeightsRef(self.executor.model_id)
        self._keeper = WeightsKeeper(self.engine, self._threaded.loader, self._weights.id)
        self._keeper.join(None)
        self._swap: _Swap | None = None
        self._is_closed = False
        self._stopped: RequestError | None = None
        self._stopping = threading.RLock()  # no request may be submitted between the last call and the thread's end
        self._thread = threading.Thread(target=self._loop, name="baton-engine", daemon=True)
        self._thread.start()

    def submit(self, requests: list[OfflineRequest]) -> None:
        """Queues the requests together, in order."""
        self._call_unless_stopped(partial(self._add, requests))

    def _call_unless_stopped(self, work: Callable[[], None]) -> None:
        if os.getpid() != self._pid:
            raise RequestError("an LLM does not survive a fork; make one in each process", status=500)
        with self._stopping:
            if self._stopped:
                raise self._stopped
            self._calls.put(work)

    def swap(self, source: str, aborts: bool, check: Callable[[set[str]], None]) -> str:
        """Loads other weights for the requests after this, and returns their numerics id. One call at a time.

        `check` gets the names of the tensors that were read, and may refuse the weights with a RequestError.
        """
        swap = _Swap(TRIAL_MARK + uuid.uuid4().hex, source, aborts, check, Future())
        self._call_unless_stopped(partial(self._begin_swap, swap))
        return swap.done.result()

    def cancel(self, requests: list[OfflineRequest]) -> None:
        self._calls.put(partial(self._cancel, requests))

    def close(self) -> None:
        """Ends the open requests, and frees the model even while a stream still refers to this object."""
        self._is_closed = True
        self._stop(RequestError("this LLM is closed", status=503))
        if threading.current_thread() is not self._thread and threading.current_thread().name != "model":
            self._thread.join()
        if not self._thread.is_alive():
            self._drop_model()

    def _drop_model(self) -> None:
        for name in ("engine", "executor", "_threaded", "_keeper"):
            vars(self).pop(name, None)

    def _stop(self, reason: RequestError) -> None:
        with self._stopping:
            self._stopped = self._stopped or reason
        self._calls.put(lambda: None)

    def _loop(self) -> None:
        try:
            core, self.engine.adapters.load = LocalCore(self.engine, self._deliver), self._load_adapter
            self.engine.images.on_missing = self._give_pixels
            if not self._threaded.run(core, self._wait, self._hang_seconds, self._on_model_error):
                problem = f"the ranks have made no progress for {self._hang_seconds:g} s (worker_timeout_seconds)"
                self._stop(RequestError(problem, status=500))
        except Exception as error:
            _log.exception("the engine failed")
            self._stop(RequestError(f"the engine failed: {first_line(error)}", status=500))
        self._threaded.close()
        while not self._calls.empty():
            with contextlib.suppress(Exception):  # a step that was under way may have failed for the closing
                self._calls.get()()
        for request in self._requests.values():
            request.end(self._stopped)
        if self._swap:
            self._swap.done.set_exception(self._stopped or RequestError("this LLM is closed", status=503))
        del self.engine.adapters.load, self.engine.images.on_missing  # which refer back to this object
        if self._is_closed:  # a logits processor or the garbage collector asked, and could not wait for this thread
            self._drop_model()

    def _wait(self) -> bool:
        """Makes the calls that other threads have queued. Returns false once the engine is to stop."""
        with contextlib.suppress(queue.Empty):
            is_waiting = self.engine.is_stepping or self.engine.loader.is_loading or self._stopped
            self._calls.get(timeout=LONGEST_WAIT_SECONDS if is_waiting else None)()
            while True:
                self._calls.get_nowait()()
        self._keeper.turn(time.monotonic())
        if self._swap:
            self._end_swap_if_loaded(self._swap)
        return not (self._stopped and self._threaded.has_saved())

    def _on_model_error(self, error: Exception) -> None:
        self._calls.put(partial(_raise, error))

    def _hold(self, trial: dict[str, str]) -> None:
        """Keeps the present weights and any trial's. Earlier ones go once their last request has ended."""
        self._keeper.hold(None, Hold(0, {self._weights.id: self._weights.source, **trial}))
        self._keeper.turn(time.monotonic())

    def _begin_swap(self, swap: _Swap) -> None:
        self._swap = swap
        if not self._stopped:
            self._hold({swap.trial: swap.source})

    def _end_swap_if_loaded(self, swap: _Swap) -> None:
        holdings = self._keeper.holdings(None)
        if swap.trial not in holdings.trials.keys() | holdings.problems.keys():
            return
        try:
            if problem := holdings.problems.get(swap.trial):
                raise RequestError(f"the weights were not changed: {problem}")
            swap.check(self._threaded.loader.tensor_names)
            self._weights = WeightsRef(holdings.trials[swap.trial], swap.source)
            for request_id in list(self._requests) if swap.aborts else ():
                self._abort(request_id, RequestError("update_weights aborted the open requests", status=503))
            swap.done.set_result(self.executor.numerics_id_for(self._weights.id))
        except RequestError as error:
            swap.done.set_exception(error)
        self._swap = None
        self._hold({})

    def _load_adapter(self, request: Request, slot: int) -> None:
        file = self._requests[request.id].adapter
        assert file
        self._threaded.loader.load_adapter(slot, file.id, file.read(0, file.size), partial(self._on_adapter, file.id))

    def _give_pixels(self, state: CropState) -> None:
        self.engine.images.give_pixels(state, self._requests[state.first_user.request.id].pixels[state.crop.id])

    def _on_adapter(self, adapter_id: str, problem: str | None) -> None:
        self.engine.adapters.on_loaded(adapter_id, not problem)
        for request_id, request in list(self._requests.items()):
            if problem and request.adapter and request.adapter.id == adapter_id:
                self._abort(request_id, RequestError(problem, status=500))

    def _add(self, requests: list[OfflineRequest]) -> None:
        for request in requests:
            assert request.output_processor
            try:
                if self._stopped:
                    raise self._stopped
                adapter = request.adapter.id if request.adapter else ""
                bound = replace(request.output_processor.request, weights=self._weights.id, adapter=adapter)
                self.engine.add(bound, processors=request.processors)
                self._requests[request.output_processor.request.id] = request
            except RequestError as error:
                request.end(error)

    def _cancel(self, requests: list[OfflineRequest]) -> None:
        for request in requests:
            if not self._stopped and request.output_processor:
                self._abort(request.output_processor.request.id)

    def _abort(self, request_id: str, error: RequestError | None = None) -> None:
        if request := self._requests.pop(request_id, None):
            self.engine.cancel(request_id)
            request.end(error)

    def _deliver(self, outcome: Outcome) -> None:
        request = self._requests.get(outcome.request_id)
        if request is None or (output_processor := request.output_processor) is None:
            return
        match outcome:
            case Token() if event := output_processor.on_token(outcome):
                if problem := next(filter(None, (violation(*pair) for pair in event.to_validate)), None):
                    self._abort(outcome.request_id, violation_error(problem))
                    return
                request.add(event)
                if event.finish_reason and not outcome.finish_reason:
                    self.engine.cancel(outcome.request_id, event.choice)
                if not output_processor.open_choices:
                    self._requests.pop(outcome.request_id).end()
            case PromptOutput():
                output_processor.on_prompt(outcome)
            case Failure():
                self._requests.pop(outcome.request_id).end(RequestError(outcome.message, status=outcome.status))
