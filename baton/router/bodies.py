"""The JSON bodies of the OpenAI routes. A field that would change the output is honoured or refused, never ignored."""

import json
import reprlib
from typing import Any, Literal, TypeVar

from pydantic import Field, ValidationError, field_validator

from baton.errors import RequestError, did_you_mean, first_line
from baton.frontend.intake import COMPLETION_MAX_TOKENS, Intake, Limits, Prompt
from baton.frontend.parameters import MAX_PROCESSORS, MAX_TOP_LOGPROBS, Name, Parameters, StrictObject, as_request_error
from baton.frontend.prompt_tables import table_from_base64
from baton.protocol.request import Request

MAX_BODY_BYTES = 32 << 20
MAX_NESTING = 128
MAX_MESSAGES = 16384

# They only describe the call, so dropping them changes no answer.
_IGNORED = {"user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key", "parallel_tool_calls"}
# Not implemented, but harmless at these values, which clients often send unasked.
_ONLY_AT: dict[str, list[Any]] = {
    "echo": [False],
    "suffix": [""],
    "frequency_penalty": [0],
    "presence_penalty": [0],
    "repetition_penalty": [1],
    "logit_bias": [{}],
    "min_p": [0],
    "min_tokens": [0],
    "tools": [[]],
    "tool_choice": ["none", "auto"],
    "skip_special_tokens": [True],
    "include_stop_str_in_output": [False],
}


class StreamOptions(StrictObject):
    include_usage: bool = False
    include_obfuscation: bool = False


class Body(Parameters):
    """What completions and chat have in common."""

    model: str | None = None
    logits_processors: list[Name] = Field([], max_length=MAX_PROCESSORS)
    prompt_embedding_table: str | None = None  # safetensors, in base64
    return_token_ids: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()


class CompletionBody(Body):
    prompt: str | list[int]
    logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)

    @field_validator("prompt", mode="plain")
    @classmethod
    def _one_prompt(cls, prompt: Any) -> Any:
        if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
            if len(prompt) > 1:
                raise ValueError("a list of several prompts is not supported; send one request for each")
            prompt = prompt[0]
        if not (isinstance(prompt, str) or (isinstance(prompt, list) and set(map(type, prompt)) <= {int})):
            raise ValueError("must be a string or a list of token ids")
        return prompt


class ChatMessage(StrictObject):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str
    name: str | None = None
    tool_call_id: str | None = None
    # Clients send an earlier answer's message back whole.
    annotations: list[Any] = Field([], exclude=True)
    refusal: str | None = Field(None, exclude=True)
    parsed: Any = Field(None, exclude=True)
    tool_calls: list[Any] = Field([], max_length=0, exclude=True)

    @field_validator("role")
    @classmethod
    def _as_templates_call_it(cls, role: str) -> str:
        return "system" if role == "developer" else role

    @field_validator("content", mode="before")
    @classmethod
    def _join_parts(cls, content: Any) -> Any:
        if not isinstance(content, list):
            return content
        if not all(isinstance(p, dict) and p.get("type") == "text" and isinstance(p.get("text"), str) for p in content):
            raise ValueError('only parts like {"type": "text", "text": "..."} are supported')
        return "\n".join(part["text"] for part in content)


class ChatBody(Body):
    messages: list[ChatMessage] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    max_completion_tokens: int | None = Field(None, ge=0)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)

    def model_post_init(self, _: Any) -> None:
        if self.max_completion_tokens is not None:
            self.max_tokens = self.max_completion_tokens


BodyType = TypeVar("BodyType", bound=Body)


def parse_body(kind: type[BodyType], raw: bytes) -> BodyType:
    fields = _parse_json(raw)
    for key, value in list(fields.items()):
        if key in kind.model_fields:
            continue
        if key in _ONLY_AT and value is not None and value not in _ONLY_AT[key]:
            raise RequestError(f"'{key}' is not supported, other than as {json.dumps(_ONLY_AT[key][0])}", key)
        if key not in _ONLY_AT and key not in _IGNORED and value is not None:
            hint = did_you_mean(key, kind.model_fields)
            raise RequestError(f"{reprlib.repr(key)} is not a supported parameter{hint}", key[:100])
        del fields[key]
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        raise as_request_error(error) from None


def request_for(body: Body, intake: Intake, limits: Limits) -> Request:
    intake.check_model(body.model or intake.model_name)
    table = (
        None if body.prompt_embedding_table is None else table_from_base64(body.prompt_embedding_table, intake.width)
    )
    if isinstance(body, ChatBody):
        if body.top_logprobs and not body.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
        prompt: Prompt = [message.model_dump(exclude_none=True) for message in body.messages]
        default, logprobs = limits.max_seq_len, body.top_logprobs if body.logprobs else None
    else:
        assert isinstance(body, CompletionBody)
        prompt, default, logprobs = body.prompt, COMPLETION_MAX_TOKENS, body.logprobs
    processors = tuple(name.lower() for name in body.logits_processors)
    return intake.request_for(prompt, body, limits, table, default, logprobs=logprobs, logits_processors=processors)


def _parse_json(raw: bytes) -> dict[str, Any]:
    too_deep = RequestError(f"the body is nested deeper than the limit of {MAX_NESTING} levels")
    try:
        fields = json.loads(raw)
        json.dumps(fields, ensure_ascii=False, allow_nan=False).encode()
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
