"""Turns a line of OpenAI's batch format into the request that a job sends."""

import functools
import hashlib
import json
import reprlib
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from msgspec import Struct

from baton.api.adapter import ModelAdapter
from baton.api.adapters import load_adapters
from baton.api.bodies import MAX_BODY_BYTES, Json
from baton.errors import RequestError, first_line
from baton.frontend.parameters import Parameters
from baton.text.chat_template import CLOCK

MAX_LINES = 10_000_000
MAX_LINE_CHARS = MAX_BODY_BYTES
MAX_NAME_CHARS = 1024  # of a custom_id or a model
LINE_KEYS = "custom_id", "method", "url", "body"
_LIMIT_KEYS = "max_output_tokens", "max_tokens", "max_completion_tokens"
_BODY_KEYS = {"model", *_LIMIT_KEYS, *Parameters.model_fields} - {"request_id"}  # others beside a body are notes
_PROMPT_KEYS = "tools", "instructions", "system", "query", "messages", "input", "prompt"  # in a template's usual order
_CHARS_PER_PIECE, _MOST_PIECES = 128, 8192  # a piece is about one KV block


class Line(Struct, array_like=True, gc=False):
    """One request of a job. It has a `problem`, or else a `body`."""

    place: str  # for messages, such as "batch.jsonl, line 7"
    line_number: int
    custom_id: str | None
    digest: str  # of what the input says, however it is spaced
    url: str = ""
    model: str | None = None
    body: bytes = b""  # without its model and priority
    prompts: int = 1
    problem: str | None = None


@dataclass(frozen=True)
class JobChoices:
    """What a job chooses for the lines that do not say, so that every run of it sends the same requests."""

    first_seed: int
    clock: str  # for chat templates that print the date
    defaults: Json = field(default_factory=dict)
    salt: str = ""  # of the lines' digests, and so of the results' ids
    endpoint: str | None = None  # the only route that lines may call


@functools.cache
def batch_routes() -> dict[str, type[ModelAdapter]]:
    return {path: adapter for path, adapter in load_adapters().items() if issubclass(adapter, ModelAdapter)}


def route_named(url: Any, param: str) -> str:
    """Returns the path of a route that a batch may call. Azure's files leave out the `/v1`."""
    routes, path = batch_routes(), "/" + url.strip().strip("/") if isinstance(url, str) else ""
    if found := next((each for each in (f"/v1{path}", path) if each in routes), None):
        return found
    raise RequestError(f"{param} should be one of {', '.join(routes)}, not {reprlib.repr(url)}", param)


def result_id(index: int, digest: str) -> str:
    return f"batch_req_{digest}_{index}"


def digest_of(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:16]


def parse_line(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        if isinstance(error, json.JSONDecodeError) and error.pos >= len(text.rstrip()):
            raise RequestError("not valid JSON: each value must end on its own line, as `jq -c` writes it") from None
        raise RequestError(f"not valid JSON: {getattr(error, 'msg', first_line(error))}") from None


def as_bytes(value: Any) -> bytes:
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode()
    except (ValueError, RecursionError) as error:  # NaN, or a lone surrogate
        raise RequestError(f"not valid JSON: {first_line(error)}") from None


def name_in(fields: Mapping[str, Any], key: str) -> str | None:
    """Returns a short text, if it is there. A whole number counts as its digits, as a table's export writes ids so."""
    name = str(given) if type(given := fields.get(key)) is int else given
    if name is not None and not (isinstance(name, str) and len(name) <= MAX_NAME_CHARS and as_bytes(name)):
        raise RequestError(f"{key} should be text of up to {MAX_NAME_CHARS} characters, not {reprlib.repr(given)}")
    return name or None


def bad_line(place: str, line_number: int, problem: str, choices: JobChoices, custom_id: str | None = None) -> Line:
    return Line(place, line_number, custom_id, digest_of(choices.salt, custom_id), problem=problem)


def read_line(value: Any, place: str, line_number: int, index: int, choices: JobChoices) -> tuple[Line, bytes]:
    """Returns the job's request number `index`, and its `sort_key`."""
    custom_id = None
    try:
        if not isinstance(value, dict):
            raise RequestError(f"it should be an object with {', '.join(LINE_KEYS)}")
        fields = {key.lower(): given for key, given in value.items() if given is not None}
        custom_id = name_in(fields, "custom_id")
        if missing := [key for key in ("custom_id", "url", "body") if fields.get(key, "") == ""]:
            raise RequestError(f"{missing[0]} is missing; the line has {reprlib.repr(list(fields))}")
        if str(method := fields.get("method", "POST")).upper() != "POST":
            raise RequestError(f"method should be POST, not {reprlib.repr(method)}")
        url, body = route_named(fields["url"], "url"), fields["body"]
        if choices.endpoint not in (None, url):
            raise RequestError(f"url is {url}, and the batch's endpoint is {choices.endpoint}")
        if not isinstance(body, dict):
            raise RequestError(f"body should be an object, not {reprlib.repr(body)}")
        if misplaced := sorted(fields.keys() & _BODY_KEYS - body.keys()):
            raise RequestError(f"{misplaced[0]} belongs in the body")
        as_bytes(body)
        line = Line(place, line_number, custom_id, digest_of(choices.salt, custom_id, url, body))
        return with_request(line, url, body, index, choices), sort_key(body)
    except RequestError as error:
        return bad_line(place, line_number, str(error), choices, custom_id), b""


def with_request(line: Line, url: str, given: Json, index: int, choices: JobChoices) -> Line:
    """Fills in a line's request. A result is one whole answer, so it is never streamed."""
    known = batch_routes()[url].body_type.model_fields
    body = {key: value for key, value in given.items() if key not in ("model", "priority", "stream")}
    prompts = next((value for key in ("prompt", "documents", "input") if isinstance(value := body.get(key), list)), [])
    count = max(1, sum(isinstance(prompt, str | list) for prompt in prompts))
    seed: Any = choices.first_seed + index
    if count > 1:  # as with no seed at all, equal prompts get their own draws
        seed = [seed + (number << 32) for number in range(count)]
    # A stored response would push live conversations out of the store.
    defaults = {"seed": seed, "request_id": result_id(index, line.digest), "store": False} | choices.defaults
    if (limit := defaults.pop("max_tokens", None)) and all(body.get(key) is None for key in _LIMIT_KEYS):
        defaults[next(key for key in _LIMIT_KEYS if key in known or key == "max_tokens")] = limit
    body |= {key: value for key, value in defaults.items() if key in known and body.get(key) is None}
    is_chat = "chat_template_kwargs" in known and "prompt" not in known
    if is_chat and isinstance(variables := body.get("chat_template_kwargs") or {}, dict):
        body["chat_template_kwargs"] = {CLOCK: choices.clock} | variables
    line.url, line.model, line.body, line.prompts = url, name_in(given, "model"), as_bytes(body), count
    return line


def sort_key(body: Json) -> bytes:
    """Returns a key that orders requests by their `priority`, and then puts those with a common prefix together.

    It has a running checksum for each piece of the prompt, so it is about a thirtieth of the prompt's size.
    """
    priority = body.get("priority") or 0
    if type(priority) is not int or not -(2**63) <= priority < 2**63:
        raise RequestError(f"priority should be a whole number, not {reprlib.repr(priority)}")
    parts = [body.get(key) for key in ("model", "cache_salt", *_PROMPT_KEYS)]
    text = json.dumps([part for part in parts if part], sort_keys=True).encode()
    key, checksum = bytearray((priority + 2**63).to_bytes(8)), 0
    for end in range(_CHARS_PER_PIECE, min(len(text), _CHARS_PER_PIECE * _MOST_PIECES) + 1, _CHARS_PER_PIECE):
        checksum = zlib.crc32(text[end - _CHARS_PER_PIECE : end], checksum)
        key += checksum.to_bytes(4)
    return bytes(key)
