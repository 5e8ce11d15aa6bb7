"""Parses a JSON body. A field that would change the output is honoured or refused, never ignored."""

import json
import reprlib
from typing import Annotated, Any, TypeVar

from pydantic import PlainValidator
from pydantic_core import from_json

from baton.errors import RequestError, did_you_mean, first_line
from baton.frontend.parameters import FORMAT_KEYS, Parameters
from baton.frontend.strict import StrictObject
from baton.protocol.request import BATCH_PRIORITY

MAX_BODY_BYTES = 32 << 20
BATCH_OPENING = b'{"priority":%d' % BATCH_PRIORITY  # a job's bodies begin so, and are known before they are parsed
MAX_BRACKETS, MAX_COMMAS = 1 << 19, 1 << 22  # each value takes tens of bytes once it is parsed
_HINTS = {"recursion": "; a body may be nested 200 levels deep", "hex escape": "; is that a lone surrogate?"}

# These fields only describe the call, or ask for speed, so dropping them changes no answer.
_IGNORED = {"user", "safety_identifier", "metadata", "store", "service_tier", "prediction"}
_IGNORED |= {"prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "cache_control"}
_IGNORED |= {"client_metadata", "stream_options", "max_tool_calls", "speed", "inference_geo"}
# Not implemented, but harmless at these values, which clients often send unasked.
_ONLY_AT: dict[str, list[Any]] = {
    "echo": [False],
    "suffix": [""],
    "modalities": [["text"]],
    "tools": [[]],
    "functions": [[]],
    "function_call": ["none"],
    "continue_final_message": [False],
    "background": [False],
    "truncation": ["disabled"],
    "early_stopping": [False],
    "spaces_between_special_tokens": [False],
}


def _as_prompts(given: Any) -> list[str | list[int]]:
    prompts = given if isinstance(given, list) and given and isinstance(given[0], str | list) else [given]
    if not all(isinstance(p, str) or (isinstance(p, list) and set(map(type, p)) <= {int}) for p in prompts):
        raise ValueError("must be a string, a list of token ids, or a list of either")
    return prompts


Json = dict[str, Any]
Prompts = Annotated[list[str | list[int]], PlainValidator(_as_prompts)]  # a lone prompt becomes a list of one
BodyType = TypeVar("BodyType", bound=StrictObject)


def parse_body(kind: type[BodyType], raw: bytes) -> BodyType:
    fields = _parse_json(raw)
    for key, value in list(fields.items()):
        if key in kind.model_fields or (key in FORMAT_KEYS and issubclass(kind, Parameters)):
            continue
        if key in _ONLY_AT and value is not None and value not in _ONLY_AT[key]:
            raise RequestError(f"'{key}' is not supported here, other than as {json.dumps(_ONLY_AT[key][0])}", key)
        if key not in _ONLY_AT and key not in _IGNORED and value is not None:
            hint = did_you_mean(key, kind.model_fields)
            raise RequestError(f"{reprlib.repr(key)} is not a supported parameter{hint}", key[:100])
        del fields[key]
    return kind.checked(fields)


def check_size(raw: bytes) -> None:
    if raw.count(b"[") + raw.count(b"{") > MAX_BRACKETS or raw.count(b",") > MAX_COMMAS:
        raise RequestError(f"the body has over {MAX_BRACKETS} opening brackets or {MAX_COMMAS} commas", status=413)


def _parse_json(raw: bytes) -> Json:
    check_size(raw)
    try:
        fields = from_json(raw.decode(json.detect_encoding(raw)), allow_inf_nan=False, cache_strings="keys")
    except ValueError as error:
        hint = "".join(hint for words, hint in _HINTS.items() if words in str(error))
        raise RequestError(f"the body is not valid JSON: {first_line(error)}{hint}") from None
    if not isinstance(fields, dict):
        raise RequestError("the body must be a JSON object")
    return fields
