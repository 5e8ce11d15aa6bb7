"""The JSON bodies of the routes. A field that would change the output is honoured or refused, never ignored."""

import json
import reprlib
from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime
from typing import Any, ClassVar, TypeVar

from pydantic import Field, PrivateAttr, ValidationError, ValidatorFunctionWrapHandler, field_validator

from baton.errors import RequestError, did_you_mean, first_line
from baton.frontend.echo import Echo, echo_of
from baton.frontend.input_processor import COMPLETION_MAX_TOKENS, Extras, InputProcessor, WorkerLimits
from baton.frontend.messages import MAX_MESSAGES, ChatMessage, ToolOptions
from baton.frontend.output_processor import OutputProcessor
from baton.frontend.parameters import (
    GUIDED_KEYS,
    MAX_PROCESSORS,
    MAX_TOP_LOGPROBS,
    Name,
    Parameters,
    PromptOptions,
    TokenId,
)
from baton.frontend.prompt_tables import table_from_base64
from baton.frontend.strict import OpenObject, StrictObject, as_request_error
from baton.models.config import Product
from baton.text.chat_template import CLOCK

MAX_BODY_BYTES = 32 << 20
MAX_NESTING = 128
MAX_BRACKETS, MAX_COMMAS = 1 << 19, 1 << 22  # each value takes tens of bytes once it is parsed
MAX_CHOICES_IN_ALL = 2048  # prompts times n
MAX_REPEATED_BYTES = 256 << 20  # prompts times what travels to the workers with each: grammar and prompt table

# They only describe the call, or ask for speed, so dropping them changes no answer.
_IGNORED = {"user", "metadata", "store", "service_tier", "safety_identifier", "prediction"}
_IGNORED |= {"prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "cache_control"}
# Not implemented, but harmless at these values, which clients often send unasked.
_ONLY_AT: dict[str, list[Any]] = {
    "echo": [False],
    "suffix": [""],
    "modalities": [["text"]],
    "tools": [[]],
    "functions": [[]],
    "function_call": ["none"],
    "continue_final_message": [False],
    "early_stopping": [False],
    "spaces_between_special_tokens": [False],
}


def as_prompts(given: Any) -> list[str | list[int]]:
    prompts = given if isinstance(given, list) and given and isinstance(given[0], str | list) else [given]
    if not all(isinstance(p, str) or (isinstance(p, list) and set(map(type, p)) <= {int}) for p in prompts):
        raise ValueError("must be a string, a list of token ids, or a list of either")
    return prompts


class StreamOptions(OpenObject):
    include_usage: bool = False
    continuous_usage_stats: bool = False  # the usage so far, in every chunk


class WorkBody(StrictObject):
    """Of a route that gives the workers something to do."""

    product: ClassVar[Product]
    input_fields: ClassVar[tuple[str, ...]]  # those that may be large, and are not needed once there are requests
    model: str | None = None
    request_timeout: float | None = Field(None, gt=0)  # seconds; it can only shorten the server's

    def begin(self, input_processor: InputProcessor, limits: WorkerLimits) -> list[OutputProcessor]:
        """One for each prompt."""
        raise NotImplementedError


class Body(WorkBody, Parameters):
    """What completions and chat have in common."""

    product = "text"
    logits_processors: list[Name] = Field([], max_length=MAX_PROCESSORS)
    prompt_embedding_table: str | None = None  # safetensors, in base64
    return_token_ids: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    def _extras(
        self, input_processor: InputProcessor, default_max_tokens: int | None, tools: ToolOptions, **sampling: Any
    ) -> Extras:
        input_processor.check_model(self.model)
        table = self.prompt_embedding_table
        sampling["logits_processors"] = tuple(name.lower() for name in self.logits_processors)
        return Extras(
            default_max_tokens,
            None if table is None else table_from_base64(table, input_processor.width),
            tools,
            sampling,
        )


class CompletionBody(Body):
    input_fields = ("prompt", "prompt_embedding_table", "chat_template_kwargs")
    prompt: list[str | list[int]]
    logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)
    echo: bool = False
    _echoes: list[Echo] = PrivateAttr(default_factory=list)

    @field_validator("seed", mode="wrap")
    @classmethod
    def _one_or_many_seeds(cls, given: Any, check: ValidatorFunctionWrapHandler) -> Any:
        return list(map(check, given[: MAX_CHOICES_IN_ALL + 1])) if isinstance(given, list) else check(given)

    @field_validator("prompt", mode="plain")
    @classmethod
    def _one_or_many_prompts(cls, given: Any) -> Any:
        return as_prompts(given)

    def begin(self, input_processor: InputProcessor, limits: WorkerLimits) -> list[OutputProcessor]:
        if len(self.prompt) * self.n > MAX_CHOICES_IN_ALL:
            raise RequestError(f"prompts times n is above the limit of {MAX_CHOICES_IN_ALL}", "prompt")
        scored = self.prompt_logprobs
        if self.echo and self.logprobs is not None:
            scored = max(self.logprobs, scored or 0)
        extras = self._extras(
            input_processor, COMPLETION_MAX_TOKENS, ToolOptions(), logprobs=self.logprobs, prompt_logprobs=scored
        )
        output_processors = []
        for prompt, seed in zip(self.prompt, self._seeds(), strict=True):
            own = replace(extras, sampling={**extras.sampling, "seed": seed})
            output_processors.append(input_processor.begin(prompt, self, limits, own))
            request = output_processors[-1].request
            repeated_bytes = len(request.grammar.tree if request.grammar else "")
            repeated_bytes += len(request.prompt_table.data if request.prompt_table else b"")
            if len(self.prompt) * repeated_bytes > MAX_REPEATED_BYTES:
                problem = (
                    f"prompts times the size of the format and the prompt table is above {MAX_REPEATED_BYTES >> 20} MiB"
                )
                raise RequestError(f"{problem}; send fewer prompts at once", "prompt")
            if self.echo:
                self._echoes.append(
                    echo_of(prompt, request, input_processor.tokenizer, self.add_special_tokens is not False)
                )
        return output_processors

    def echo_of(self, prompt: int) -> Echo:
        return self._echoes[prompt]

    def _seeds(self) -> list[int | None]:
        """One for each prompt. Where it is None, the prompt gets a draw of its own."""
        given: Any = self.seed
        seeds = given if isinstance(given, list) else [given] * len(self.prompt)
        if len(seeds) != len(self.prompt):
            raise RequestError(
                f"seed must be one number, or a list with one for each of the {len(self.prompt)} prompts", "seed"
            )
        return seeds


class ChatBody(Body, ToolOptions):
    input_fields = ("messages", "tools", "tool_choice", "prompt_embedding_table", "chat_template_kwargs")
    messages: list[ChatMessage] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    max_completion_tokens: int | None = Field(None, ge=0)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)

    def begin(self, input_processor: InputProcessor, limits: WorkerLimits) -> list[OutputProcessor]:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
        if self.max_completion_tokens is not None:
            self.max_tokens = self.max_completion_tokens
        if CLOCK in input_processor.template.source:  # fixed here like the seed, so that the request log can hold it
            self.chat_template_kwargs = {CLOCK: datetime.now().isoformat(), **(self.chat_template_kwargs or {})}
        extras = self._extras(input_processor, None, self, logprobs=self.top_logprobs if self.logprobs else None)
        return [input_processor.begin([message.for_template() for message in self.messages], self, limits, extras)]


class TokenizeBody(PromptOptions, ToolOptions):
    model: str | None = None
    prompt: str | None = None
    messages: list[ChatMessage] | None = Field(None, min_length=1, max_length=MAX_MESSAGES, fail_fast=True)

    def tokens(self, input_processor: InputProcessor) -> Iterator[list[int]]:
        """In pieces."""
        input_processor.check_model(self.model)
        if (self.prompt is None) == (self.messages is None):
            raise RequestError("give either prompt or messages", "prompt")
        return input_processor.tokenize(
            [m.for_template() for m in self.messages] if self.messages else self.prompt or "", self, self
        )


class DetokenizeBody(StrictObject):
    model: str | None = None
    tokens: list[TokenId] = Field(fail_fast=True)
    skip_special_tokens: bool = False

    def text(self, input_processor: InputProcessor) -> str:
        input_processor.check_model(self.model)
        tokenizer = input_processor.tokenizer
        if max(self.tokens, default=0) >= len(tokenizer.token_bytes):
            raise RequestError(f"token ids must lie from 0 to {len(tokenizer.token_bytes) - 1}", "tokens")
        spell = tokenizer.token_bytes.__getitem__ if self.skip_special_tokens else tokenizer.spelling
        return b"".join(map(spell, self.tokens)).decode(errors="replace")


BodyType = TypeVar("BodyType", bound=StrictObject)


def parse_body(kind: type[BodyType], raw: bytes) -> BodyType:
    fields = _parse_json(raw)
    for key, value in list(fields.items()):
        if key in kind.model_fields or (key in GUIDED_KEYS and issubclass(kind, Body)):
            continue
        if key in _ONLY_AT and value is not None and value not in _ONLY_AT[key]:
            raise RequestError(f"'{key}' is not supported here, other than as {json.dumps(_ONLY_AT[key][0])}", key)
        if key not in _ONLY_AT and key not in _IGNORED and value is not None:
            hint = did_you_mean(key, kind.model_fields)
            raise RequestError(f"{reprlib.repr(key)} is not a supported parameter{hint}", key[:100])
        del fields[key]
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        raise as_request_error(error) from None


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not a number")


def _parse_json(raw: bytes) -> dict[str, Any]:
    too_deep = RequestError(f"the body is nested deeper than the limit of {MAX_NESTING} levels")
    if raw.count(b"[") + raw.count(b"{") > MAX_BRACKETS or raw.count(b",") > MAX_COMMAS:
        raise RequestError(f"the body has over {MAX_BRACKETS} opening brackets or {MAX_COMMAS} commas", status=413)
    try:
        text = raw.decode(json.detect_encoding(raw))
        fields = json.loads(text, parse_constant=_refuse_constant)
        if "\\ud" in text or "\\uD" in text:
            json.dumps(fields, ensure_ascii=False).encode()
    except RecursionError:
        raise too_deep from None
    except UnicodeEncodeError:
        raise RequestError("the body holds a lone surrogate, which is not text") from None
    except ValueError as error:
        raise RequestError(f"the body is not valid JSON: {first_line(error)}") from None
    if not isinstance(fields, dict):
        raise RequestError("the body must be a JSON object")
    level: list[Any] = [fields]
    for _ in range(MAX_NESTING):
        children = (child for parent in level for child in (parent.values() if isinstance(parent, dict) else parent))
        level = [child for child in children if isinstance(child, dict | list)]
        if not level:
            return fields
    raise too_deep
