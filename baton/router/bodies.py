"""The JSON bodies of the OpenAI routes. A field that would change the output is honoured or refused, never ignored."""

import json
import re
import reprlib
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from baton.errors import RequestError, did_you_mean, first_line
from baton.protocol.request import GrammarSpec

MAX_BODY_BYTES = 32 << 20
MAX_NESTING = 128
MAX_SCHEMA_BYTES = 1 << 20
MAX_TOP_LOGPROBS = 20
MAX_STOP_STRINGS = 64
MAX_STOP_CHARS = 1024
MAX_MESSAGES = 16384

# They only describe the call, so dropping them changes no answer.
_IGNORED = {"user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key", "parallel_tool_calls"}
# Not implemented, but harmless at these values, which clients often send unasked.
_ONLY_AT: dict[str, list[Any]] = {
    "n": [1],
    "best_of": [1],
    "echo": [False],
    "suffix": [""],
    "frequency_penalty": [0],
    "presence_penalty": [0],
    "repetition_penalty": [1],
    "logit_bias": [{}],
    "min_p": [0],
    "min_tokens": [0],
    "stop_token_ids": [[]],
    "tools": [[]],
    "tool_choice": ["none", "auto"],
    "use_beam_search": [False],
    "skip_special_tokens": [True],
    "include_stop_str_in_output": [False],
}

StopString = Annotated[str, Field(min_length=1, max_length=MAX_STOP_CHARS)]


class _Object(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_means_default(cls, fields: Any) -> Any:
        return (
            {key: value for key, value in fields.items() if value is not None} if isinstance(fields, dict) else fields
        )


class NamedSchema(_Object):
    name: str | None = None
    description: str | None = None
    strict: bool | None = None
    schema_: dict[str, Any] = Field(alias="schema")


class ResponseFormat(_Object):
    type: Literal["text", "json_object", "json_schema", "json"]
    json_schema: NamedSchema | None = None
    schema_: dict[str, Any] | None = Field(None, alias="schema")

    def grammar(self) -> GrammarSpec | None:
        for key, owner, value in (("json_schema", "json_schema", self.json_schema), ("schema", "json", self.schema_)):
            if (value is not None) != (self.type == owner):
                verb = "needs" if value is None else "takes no"
                raise RequestError(f"response_format of type '{self.type}' {verb} '{key}'", "response_format")
        if self.type == "text":
            return None
        schema = self.json_schema.schema_ if self.json_schema else self.schema_
        text = json.dumps(
            {"type": "object", "additionalProperties": True} if schema is None else schema, ensure_ascii=False
        )
        if len(text.encode()) > MAX_SCHEMA_BYTES:
            raise RequestError(f"the schema is larger than the limit of {MAX_SCHEMA_BYTES} bytes", "response_format")
        return GrammarSpec(text)


class StreamOptions(_Object):
    include_usage: bool = False
    include_obfuscation: bool = False


class Body(_Object):
    """What completions and chat have in common."""

    model: str | None = None
    max_tokens: int | None = Field(None, ge=0)
    temperature: float = Field(1.0, ge=0)
    top_p: float = Field(1.0, ge=0, le=1)
    top_k: int = Field(0, ge=-1, lt=2**63)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stop: list[StopString] = Field([], max_length=MAX_STOP_STRINGS)
    ignore_eos: bool = False
    response_format: ResponseFormat | None = None
    return_token_ids: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @field_validator("stop", mode="before")
    @classmethod
    def _one_or_many(cls, stop: Any) -> Any:
        return ([stop] if stop else []) if isinstance(stop, str) else stop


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


class ChatMessage(_Object):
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
        problem = error.errors(include_input=False)[0]
        param = ".".join(map(str, problem["loc"]))[:200]
        message = re.sub(r" or instance of \w+$", "", problem["msg"].removeprefix("Value error, "))
        raise RequestError(f"{param}: {message}", param) from None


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
