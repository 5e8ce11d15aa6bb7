"""The parameters of a generation, declared once for HTTP, Python, prompt files and the request log.

To add a sampling parameter, declare it in `Parameters`, and give `protocol.request.Sampling` a field of the same name:
its value is carried by that name. Then apply it in `engine/penalties.py` if it changes the logits, or in
`engine/constraints.py` if it bans tokens or ends a choice.
"""

import dataclasses
import json
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from baton.errors import RequestError
from baton.frontend.formats import ResponseFormat
from baton.frontend.strict import StrictObject
from baton.protocol.request import Sampling

MAX_TOP_LOGPROBS = 20
MAX_STOP_STRINGS = 64
MAX_STOP_CHARS = 1024
MAX_STOP_TOKENS = 256
MAX_BIASED_TOKENS = 16384
MAX_ALLOWED_TOKENS = 1 << 19
MAX_BAD_WORDS, MAX_WORD_CHARS = 4096, 256
MAX_CHOICES = 128
MAX_PROCESSORS = 32
MAX_NAME_CHARS = 1024

Name = Annotated[str, Field(min_length=1, max_length=MAX_NAME_CHARS)]
StopString = Annotated[str, Field(min_length=1, max_length=MAX_STOP_CHARS)]
TokenId = Annotated[int, Field(ge=0, lt=2**31)]
Priority = Annotated[int, Field(ge=-(2**63), lt=2**63)]  # the lowest goes first, as in vLLM
TopLogprobs = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
# vLLM's names for a response_format: its type, and the key of its value.
GUIDED_KEYS = {
    "guided_json": ("json", "schema"),
    "guided_regex": ("regex", "regex"),
    "guided_grammar": ("ebnf", "ebnf"),
    "guided_choice": ("choice", "choices"),
    "grammar": ("ebnf", "ebnf"),  # llama.cpp's
}
FORMAT_KEYS = (*GUIDED_KEYS, "structured_outputs")
_STRUCTURED_KINDS = ("json", "regex", "grammar", "choice", "json_object", "structural_tag")
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Verbosity = Literal["low", "medium", "high"]
CHAT_ONLY_KEYS = ("reasoning_effort", "verbosity", "continue_final_message", "thinking_token_budget")


class PromptOptions(StrictObject):
    """How a prompt becomes tokens."""

    add_special_tokens: bool | None = None  # by default, to plain text and not to a chat
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] | None = None
    reasoning_effort: Effort | None = None
    verbosity: Verbosity | None = None

    @model_validator(mode="after")
    def _opens_or_continues(self) -> Self:
        if (
            self.continue_final_message
            and self.add_generation_prompt
            and "add_generation_prompt" in self.model_fields_set
        ):
            raise RequestError(
                "give continue_final_message or add_generation_prompt, not both", "continue_final_message"
            )
        return self

    @property
    def opens_turn(self) -> bool:
        return self.add_generation_prompt and not self.continue_final_message


class Parameters(PromptOptions):
    max_tokens: int | None = Field(None, ge=0)
    min_tokens: int = Field(0, ge=0, lt=2**31)
    truncate_prompt_tokens: int | None = Field(None, ge=-1)
    temperature: float = Field(1.0, ge=0)
    top_p: float = Field(1.0, ge=0, le=1)
    top_k: int = Field(0, ge=-1, lt=2**63)
    min_p: float = Field(0.0, ge=0, le=1)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    repetition_penalty: float = Field(1.0, ge=0.01, le=100)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    logit_bias: dict[Annotated[TokenId, Field(strict=False)], Annotated[float, Field(ge=-100, le=100)]] = Field(
        {}, max_length=MAX_BIASED_TOKENS
    )
    stop: list[StopString] = Field([], max_length=MAX_STOP_STRINGS)
    stop_token_ids: list[TokenId] = Field([], max_length=MAX_STOP_TOKENS)
    allowed_token_ids: list[TokenId] | None = Field(None, min_length=1, max_length=MAX_ALLOWED_TOKENS, fail_fast=True)
    bad_words: list[Annotated[str, Field(pattern=r"\S", max_length=MAX_WORD_CHARS)]] = Field(
        [], max_length=MAX_BAD_WORDS
    )
    thinking_token_budget: int | None = Field(None, ge=-1, lt=2**31)
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    response_format: ResponseFormat | None = None
    guided_decoding_backend: Literal["auto", "xgrammar", "llguidance"] | None = None
    guided_decoding_lenient: bool | None = None
    prompt_logprobs: TopLogprobs | None = None
    return_routed_experts: bool = False
    long_context: bool = False  # LongRoPE's long factors, however short the request
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    use_beam_search: bool = False
    best_of: int | None = Field(None, ge=1, le=MAX_CHOICES)
    length_penalty: float = Field(1.0, ge=-10, le=10)
    priority: Priority = 0
    cache_salt: str = Field("", max_length=MAX_NAME_CHARS)
    cache_prompt: bool = True
    prompt_cache_key: str | None = Field(None, max_length=MAX_NAME_CHARS)
    prompt_adapter: Name | None = None
    request_id: Name | None = None  # only a label: requests may share one

    @model_validator(mode="before")
    @classmethod
    def _guided_keys(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        kept = {key: value for key, value in fields.items() if key not in FORMAT_KEYS}
        for key in FORMAT_KEYS:
            if (value := fields.get(key)) is not None and (key, value) != ("grammar", ""):
                if kept.get("response_format") not in (None, {"type": "text"}):
                    raise RequestError(f"give {key} or another format, not both", key)
                kept["response_format"] = _guided(key, value, key) if key in GUIDED_KEYS else _structured(value)
        return kept

    @field_validator("stop", mode="before")
    @classmethod
    def _one_or_many(cls, stop: Any) -> Any:
        return ([stop] if stop else []) if isinstance(stop, str) else stop

    def sampling_fields(self) -> dict[str, Any]:
        """Returns the parameters that are also fields of `Sampling`, with lists and dicts as tuples."""
        fields = {name: getattr(self, name) for name in SAMPLING_FIELDS}
        for name, value in fields.items():
            if isinstance(value, list | dict):
                fields[name] = tuple(value.items() if isinstance(value, dict) else value)
        return fields | {"allowed_token_ids": fields["allowed_token_ids"] or ()}

    def check_together(self) -> None:
        """Refuses a parameter that the others would make pointless."""
        if self.best_of is not None and self.best_of < self.n:
            raise RequestError(f"best_of is {self.best_of}, and must be at least n, which is {self.n}", "best_of")
        if self.use_beam_search:
            cuts = {"top_p": self.top_p < 1, "top_k": self.top_k > 0, "min_p": self.min_p > 0}
            for name, is_set in {"temperature": self.temperature not in (0, 1), **cuts}.items():
                if is_set:
                    raise RequestError(f"beam search draws nothing, so it takes no {name}", name)
        elif self.best_of not in (None, self.n) or self.length_penalty != 1:
            name = "length_penalty" if self.length_penalty != 1 else "best_of"
            raise RequestError(f"this {name} needs use_beam_search", name)
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise RequestError(f"min_tokens is {self.min_tokens}, and max_tokens only {self.max_tokens}", "min_tokens")
        if self.truncate_prompt_tokens == 0:
            raise RequestError("truncate_prompt_tokens must be at least 1, or -1", "truncate_prompt_tokens")


def _guided(key: str, value: Any, param: str) -> dict[str, Any]:
    kind, inner = GUIDED_KEYS[key]
    return {"type": kind, inner: _parsed(value, param) if kind == "json" else value}


def _structured(given: Any) -> Any:
    """Returns the `response_format` that vLLM's `structured_outputs` stands for."""
    param = "structured_outputs"
    chosen = [key for key, value in given.items() if value not in (None, False)] if isinstance(given, dict) else []
    if others := [key for key in chosen if key not in _STRUCTURED_KINDS]:
        raise RequestError(f"{param}: {str(others[0])[:100]!r} is not supported", param)
    if len(chosen) != 1:
        raise RequestError(f"{param} must be an object with exactly one of {', '.join(_STRUCTURED_KINDS)}", param)
    if chosen == ["json_object"]:
        return {"type": "json_object"}
    if chosen == ["structural_tag"]:
        return _parsed(given["structural_tag"], param)
    return _guided(f"guided_{chosen[0]}", given[chosen[0]], param)


def _parsed(value: Any, param: str) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise RequestError(f"{param} is not valid JSON", param) from None


SAMPLING_FIELDS = [field.name for field in dataclasses.fields(Sampling) if field.name in Parameters.model_fields]
