"""A loaded model that takes prompts. `LLM`, `Encoder` and `baton generate` are built on it."""

import asyncio
import numbers
import operator
import os
import warnings
import weakref
from collections import deque
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, ClassVar, Self

from baton.config.plan import plan_and_fetch
from baton.config.schema import ClusterConfig, ServingConfig, validate
from baton.engine.processors import LogitsProcessor, for_one_request
from baton.errors import RequestError, SetupError
from baton.frontend.images.sources import NeedsDownloads, download
from baton.frontend.input_processor import COMPLETION_MAX_TOKENS, Prompt, WorkerLimits
from baton.frontend.messages import ChatMessage
from baton.frontend.output_processor import OutputProcessor
from baton.offline.engine_thread import EngineThread
from baton.offline.images import with_images_named
from baton.offline.local_weights import LocalWeights
from baton.offline.params import SamplingParams
from baton.offline.request import Listener, OfflineRequest
from baton.protocol.request import PromptTable

_MOST_PIXEL_BYTES = 512 << 20  # of one call's open requests


class LocalModel:
    def __init__(self, model: str, settings: dict[str, Any], source: str, is_encoder: bool = False) -> None:
        """Loads the model. An error about `settings` names `source` as their origin."""
        no_effect: set[str] = set()
        keys = validate(ServingConfig, settings, source, no_effect).model_dump(exclude_unset=True)
        keys |= {"model": model, "context_servers": {"num_instances": 0}}
        plan, self.input_processor = plan_and_fetch(validate(ClusterConfig, keys, source, set()), no_effect)
        if is_encoder != (plan.model.kind == "encoder"):
            fitting = "baton.LLM" if is_encoder else "baton.Encoder or `baton serve`"
            raise SetupError(f"{model!r} gives {plan.model.product}; use {fitting}")
        worker = plan.launched[0].settings
        self.notes = [note.removeprefix(f"{worker.name}: ") for note in plan.notes]
        self.driver = EngineThread(worker, self.input_processor.tokenizer)
        own, longest = worker.engine, self.driver.engine.longest_request
        sizes = own.num_blocks, own.tokens_per_block, own.max_num_tokens, own.max_draft_tokens
        self.limits = WorkerLimits(longest, *sizes, own.kv_dtype)
        try:
            self.weights = LocalWeights(self.driver, plan.files, plan.model, own)
        except BaseException:
            self.driver.close()
            raise

    def submit(
        self,
        work: list[tuple[Any, SamplingParams]],
        listener: Listener | None = None,
        default_max_tokens: int = COMPLETION_MAX_TOKENS,
    ) -> list[OfflineRequest]:
        """Starts a request for each prompt. A refused prompt's request has already ended, with its error."""
        requests: list[OfflineRequest] = []
        started, with_pixels = 0, deque[OfflineRequest]()
        try:
            for request in self._prepared(work, listener, default_max_tokens):
                requests.append(request)
                if request.pixels:  # a long list's images are decoded only as the engine comes to them
                    with_pixels.append(request)
                    started = self._start(requests, started)
                    while sum(len(data) for each in with_pixels for data in each.pixels.values()) > _MOST_PIXEL_BYTES:
                        with_pixels.popleft().has_ended.wait()
            self._start(requests, started)
        except BaseException:
            self.driver.cancel(requests[:started])
            raise
        return requests

    def _start(self, requests: list[OfflineRequest], first: int) -> int:
        self.driver.submit([request for request in requests[first:] if not request.has_ended.is_set()])
        return len(requests)

    def _prepared(
        self, work: list[tuple[Any, SamplingParams]], listener: Listener | None, default_max_tokens: int
    ) -> Iterator[OfflineRequest]:
        tables: dict[int, PromptTable | None] = {}  # prompts that share their parameters share one copy
        for prompt, params in work:
            request = OfflineRequest(params.n, listener)
            try:
                if id(params) not in tables:
                    tables[id(params)] = params.prompt_table(self.input_processor.width)
                request.adapter = self.weights.adapter_named(params.lora)
                request.processors = for_one_request(map(self._processor, params.logits_processors))
                begun = self._begin(prompt, params, default_max_tokens, tables[id(params)])
                if request.adapter and begun.pixels:
                    request.adapter.check_takes_images()
                request.output_processor, request.pixels, begun.pixels = begun, begun.pixels, {}
            except RequestError as error:
                request.end(error)
            yield request

    def _begin(
        self, given: Any, params: SamplingParams, default_max_tokens: int, table: PromptTable | None
    ) -> OutputProcessor:
        images: dict[str, Any] = {}
        prompt = _as_prompt(given, images)

        def begin() -> OutputProcessor:
            return self.input_processor.with_downloads(images).begin(
                prompt,
                params,
                self.limits,
                default_max_tokens,
                table,
                logprobs=params.logprobs,
                context_logits=params.return_context_logits,
                generation_logits=params.return_generation_logits,
            )

        try:
            return begin()
        except NeedsDownloads as needed:
            work = download(needed.urls, self.input_processor.settings.images.allowed_domains)
        with ThreadPoolExecutor(1) as thread:  # the caller's own may be running an event loop
            images |= thread.submit(asyncio.run, work).result()
        return begin()

    def _processor(self, given: Any) -> LogitsProcessor:
        if isinstance(given, str):
            return self.driver.executor.processors_named((given.lower(),))[0]
        return LogitsProcessor(getattr(given, "__name__", type(given).__name__), given)


class Loaded:
    """The base of `LLM` and `Encoder`, which holds a model until it is closed or dropped."""

    _is_encoder: ClassVar[bool] = False

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        self._name = "Encoder" if self._is_encoder else "LLM"
        local = LocalModel(os.fspath(model), _paths_as_text(settings), self._name, self._is_encoder)
        self._model: LocalModel | None = local
        self._close_driver = weakref.finalize(self, local.driver.close)
        for note in local.notes:
            warnings.warn(note.removeprefix("warning: "), stacklevel=2)

    def close(self) -> None:
        """Ends what is still running with an error, and frees the model."""
        self._close_driver()
        if self._model:
            self._model.weights.close()
        self._model = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _opened(self) -> LocalModel:
        if self._model is None:
            raise RequestError(f"this {self._name} is closed", status=503)
        return self._model


def _paths_as_text(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _paths_as_text(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return list(map(_paths_as_text, value))
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def as_batch(prompts: Any) -> list[Any]:
    """Returns a list of prompts, given many or one: a text, token ids or messages. A tensor counts as a list."""
    prompts = prompts.tolist() if hasattr(prompts, "tolist") else prompts
    if isinstance(prompts, str | bytes | Mapping):
        return [prompts]
    items = list(prompts)
    return [items] if items and all(isinstance(item, numbers.Integral | dict) for item in items) else items


def text_or_ids(prompt: Any) -> str | list[int]:
    """Returns a text as it is, and token ids as a list of ints. Raises TypeError for anything else."""
    if isinstance(prompt, bytes | Mapping):
        raise TypeError
    return prompt if isinstance(prompt, str) else [operator.index(token) for token in prompt]


def _as_prompt(given: Any, images: dict[str, Any]) -> Prompt:
    try:
        items = given if isinstance(given, str | bytes | Mapping) else list(given)
        if isinstance(items, list) and items and all(isinstance(item, dict) for item in items):
            return [ChatMessage.checked(with_images_named(item, images)).for_template() for item in items]
        return text_or_ids(items)
    except RequestError as error:
        raise RequestError(f"a message is not valid: {error}", "prompt") from None
    except TypeError:
        raise RequestError("a prompt must be text, a list of token ids, or a list of messages", "prompt") from None
