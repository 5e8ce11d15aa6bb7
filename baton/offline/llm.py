import os
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, Self

from baton.errors import RequestError
from baton.frontend.input_processor import Prompt
from baton.offline.local_model import Loaded, as_batch
from baton.offline.named_tensors import NamedTensors
from baton.offline.params import SamplingParams
from baton.offline.request import Listener, OfflineRequest
from baton.offline.results import Output, Result


class LLM(Loaded):
    """A model in this process. Calls from any number of threads share one continuous batch.

    `model` is a hub id or a folder, and `settings` are the keys of the YAML file, such as `max_batch_size=32`.
    """

    def generate(
        self, prompts: Prompt | Iterable[Prompt], params: SamplingParams | Sequence[SamplingParams] | None = None
    ) -> list[Result]:
        """Returns a result for each prompt, in order. A prompt that fails has an `error`, and the others go on."""
        listed = as_batch(prompts)
        each = list(params) if isinstance(params, list | tuple) else [params or SamplingParams()] * len(listed)
        if len(each) != len(listed):
            raise RequestError(f"there are {len(listed)} prompts and {len(each)} SamplingParams")
        local = self._opened()
        requests = local.submit(list(zip(listed, map(_checked, each), strict=True)))
        try:
            return [request.result() for request in requests]
        finally:
            local.driver.cancel(requests)

    def stream(self, prompt: Prompt, params: SamplingParams | None = None) -> "OutputStream":
        """Starts one prompt, and returns at once."""
        updates = Listener()
        (request,) = self._opened().submit([(prompt, _checked(params or SamplingParams()))], updates)
        return OutputStream(self, request, updates)

    def update_weights(self, weights: "str | os.PathLike[str] | NamedTensors", abort: bool = False) -> str:
        """Serves other weights of the same shape, and returns the `system_fingerprint` that a cluster gives them.

        `weights` is a checkpoint, or some or all of its tensors by name. Open requests finish on the old weights,
        unless `abort` ends them. If this raises a `RequestError`, the old weights go on serving.
        """
        return self._opened().weights.update(weights, abort)

    def load_lora(self, name: str, path: str | os.PathLike[str]) -> None:
        """Reads a PEFT adapter, for `SamplingParams(lora=name)`. It replaces any that has this name."""
        self._opened().weights.load_adapter(name, os.fspath(path))

    def unload_lora(self, name: str) -> None:
        """Forgets an adapter's name. Its open requests finish."""
        (weights := self._opened().weights).adapter_named(name)
        del weights.adapters[name]


class OutputStream:
    """Yields an `Output` for each token, and raises `RequestError` if the request fails.

    Leaving its `with` block, or dropping the last reference to it, cancels it.
    """

    def __init__(self, llm: LLM, request: OfflineRequest, updates: Listener) -> None:
        self._llm = llm  # stays loaded for as long as this is read
        self._request = request
        self._updates = updates
        self._cancel = weakref.finalize(self, llm._opened().driver.cancel, [request])

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Output:
        if self._cancel.alive:
            request, event = update = self._updates.get()
            if event:
                return Output.of(event, request.has_logprobs)
            self._updates.put(update)  # so that a later call ends in the same way
            if request.error:
                raise request.error
        raise StopIteration

    def cancel(self) -> None:
        """Ends the iteration and frees the request. Any thread may call it."""
        self._cancel()

    def result(self) -> Result:
        """Waits for the end and returns the result. After a cancel, that holds what was generated until then."""
        return self._request.result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()


def _checked(params: Any) -> SamplingParams:
    if not isinstance(params, SamplingParams):
        raise TypeError(f"params must be baton.SamplingParams, not {type(params).__name__}")
    return params
