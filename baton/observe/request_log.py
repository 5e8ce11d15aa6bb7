"""A line of JSON for each request that is taken on, with all that the router chose for it written into its body."""

import json
import logging
import os
import queue
import re
import threading
import time
from dataclasses import dataclass
from typing import Any

from baton.api.bodies import Body, WorkBody
from baton.errors import SetupError
from baton.frontend.sampling_defaults import DEFAULTED_KEYS
from baton.protocol.request import Request

_log = logging.getLogger(__name__)
VERSION = 1
MAX_UNWRITTEN_BYTES = 256 << 20
_CLOSE_SECONDS = 5.0
_GRAMMAR_KEYS = ("guided_decoding_backend", "guided_decoding_lenient")
_TEXT_OR_INFINITY = re.compile(r'("(?:[^"\\]++|\\.)*+")|Infinity')


@dataclass(frozen=True)
class _Entry:
    head: dict[str, Any]  # the line's fields but the body
    body: bytes
    grammar_keys: dict[str, Any]  # of the body, which are settled after the rest


def _open(path: str) -> int:
    return os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)


def logged_body(raw: bytes, parsed: WorkBody, requests: list[Request]) -> bytes:
    """The body's JSON, with what would otherwise be drawn again or follow another cluster's limits and defaults."""
    first, body = requests[0], json.loads(raw)
    body["request_id"] = first.label
    if isinstance(parsed, Body):  # for an encoder, nothing else is chosen
        _pin_generation(body, parsed, requests)
    return _as_json(body).encode()


def _pin_generation(body: dict[str, Any], parsed: Body, requests: list[Request]) -> None:
    first, seeds = requests[0], [request.params.seed for request in requests]
    body["seed"] = seeds if len(set(seeds)) > 1 else seeds[0]
    body |= {key: getattr(first.params, key) for key in DEFAULTED_KEYS if body.get(key) is None}
    if variables := parsed.chat_template_kwargs:  # with the time, if the template tells that
        body["chat_template_kwargs"] = variables
    has_limit = body.get("max_tokens") is not None or body.get("max_completion_tokens") is not None
    if not has_limit and len({request.params.max_tokens for request in requests}) == 1:
        body["max_tokens"] = first.params.max_tokens
    if body.get("truncate_prompt_tokens") == -1 and not (first.prompt_table or first.source_tokens):
        body["truncate_prompt_tokens"] = max(len(request.prompt) for request in requests)
    for key in _GRAMMAR_KEYS if first.grammar else ():
        body.pop(key, None)


def _as_json(value: Any) -> str:
    """A body may hold a number too large for a float. Python would spell it in a way that is not JSON."""
    try:
        return json.dumps(value, separators=(",", ":"), allow_nan=False)
    except ValueError:
        return _TEXT_OR_INFINITY.sub(lambda found: found[1] or "1e999", json.dumps(value, separators=(",", ":")))


class RequestLog:
    """A thread of its own writes it, so a slow disk stalls no stream. Routers may share a file, and it may be moved."""

    def __init__(self, path: str) -> None:
        try:
            os.close(_open(path))
        except OSError as error:
            raise SetupError(f"cannot write the request_log {path}: {error.strerror}") from None
        self._path = path
        self._entries: queue.SimpleQueue[_Entry | None] = queue.SimpleQueue()
        # Each count has one thread that writes it.
        self._added_bytes = self._done_bytes = self._skipped = self._failed = 0
        self._is_mid_line = False  # the disk took only a part of the last one
        self._thread = threading.Thread(target=self._write_all, name="request log", daemon=True)
        self._thread.start()

    @property
    def lost_lines(self) -> int:
        return self._skipped + self._failed

    def add(self, path: str, body: bytes, first: Request, numerics_id: str) -> None:
        """`body` is from `logged_body`, and `first` is its first request, with the grammar settled."""
        if self._added_bytes - self._done_bytes + len(body) > MAX_UNWRITTEN_BYTES:
            self._skipped += 1
            return
        self._added_bytes += len(body)
        head = {
            "version": VERSION,
            "time": time.time(),
            "request_id": first.label,
            "system_fingerprint": numerics_id,
            "path": path,
        }
        settled = (first.grammar.backend, first.grammar.lenient) if first.grammar else ()
        self._entries.put(_Entry(head, body, dict(zip(_GRAMMAR_KEYS, settled, strict=False))))

    def close(self) -> None:
        self._entries.put(None)
        self._thread.join(_CLOSE_SECONDS)

    def _write_all(self) -> None:
        is_failing = False
        while entry := self._entries.get():
            try:
                self._write(entry)
                is_failing = False
            except OSError as error:
                if not is_failing:
                    _log.warning("cannot write the request_log %s: %s", self._path, error.strerror)
                self._failed, is_failing = self._failed + 1, True
            self._done_bytes += len(entry.body)

    def _write(self, entry: _Entry) -> None:
        # Joined as text: parsing a large body again would hold the GIL.
        head = _as_json(entry.head)[:-1] + ',"body":'
        tail = "," + _as_json(entry.grammar_keys)[1:] if entry.grammar_keys else "}"
        parts = b"\n" if self._is_mid_line else b"", head.encode(), memoryview(entry.body)[:-1], tail.encode(), b"}\n"
        data, file = b"".join(parts), _open(self._path)
        try:
            while data:
                written = os.write(file, data)
                self._is_mid_line, data = not data.endswith(b"\n", 0, written), data[written:]
        finally:
            os.close(file)
