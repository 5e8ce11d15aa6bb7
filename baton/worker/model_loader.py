"""Loads weights and adapters on a thread of their own, so that steps and heartbeats go on meanwhile."""

import itertools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from baton.engine.executor import StepExecutor
from baton.errors import SetupError, describe_failure
from baton.runner.new_weights import locate_new_weights
from baton.runner.settings import EngineSettings


class ThreadedLoader:
    """The `ModelLoader` of a real model. `call_soon` hands results to the engine's thread."""

    def __init__(self, executor: StepExecutor, settings: EngineSettings, call_soon: Callable[..., None]) -> None:
        self.frees_pool = True  # false where a transport has pinned the pool's pages
        self.tensor_names: set[str] = set()  # those that the last load of weights read
        self._executor, self._settings, self._call_soon = executor, settings, call_soon
        self._thread, self._handles = ThreadPoolExecutor(1, "load"), itertools.count(1)

    def load_weights(self, source: str, then: Callable[[str, str | None], None]) -> None:
        self._thread.submit(self._load_weights, next(self._handles), source, then)

    def drop_weights(self, weights_id: str) -> None:
        self._executor.runner.drop_weights(self._executor.handles.pop(weights_id))

    def load_adapter(self, slot: int, adapter_id: str, data: bytes, then: Callable[[str | None], None]) -> None:
        def load() -> None:
            try:
                self._executor.runner.load_adapter(slot, adapter_id, data)
                self._call_soon(then, None)
            except Exception as error:
                self._call_soon(then, f"a worker could not load the adapter: {describe_failure(error)}")

        self._thread.submit(load)

    def keep_pool(self, is_kept: bool) -> str | None:
        try:
            if self.frees_pool:
                self._executor.runner.keep_pool(is_kept)
        except SetupError as error:
            return str(error)
        return None

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    def _load_weights(self, handle: int, source: str, then: Callable[[str, str | None], None]) -> None:
        runner = self._executor.runner
        try:
            folder = locate_new_weights(source or self._settings.model_folder, runner.config, self._settings)
            digests = runner.load_weights(handle, str(folder), source)
        except Exception as error:  # whatever a bad checkpoint causes, the old weights go on serving
            runner.drop_weights(handle)
            self._call_soon(then, "", describe_failure(error))
        else:
            self.tensor_names = set(digests)
            self._call_soon(self._add, handle, self._executor.weights_id(digests), then)

    def _add(self, handle: int, weights_id: str, then: Callable[[str, str | None], None]) -> None:
        if self._executor.handles.setdefault(weights_id, handle) != handle:
            self._executor.runner.drop_weights(handle)
        then(weights_id, None)
