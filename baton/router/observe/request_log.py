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

from baton.errors import SetupError
from baton.protocol.request import Request
from baton.router.bodies import Body, WorkBody

_log = logging.getLogger(__name__)
VERSION = 1
MAX_UNWRITTEN_BYTES = 256 << 20
_CLOSE_SECONDS = 5.0
_TEXT_OR_INFINITY = re.compile(r'("(?:[^"\\]++|\\.)*+")|Infinity')


@dataclass(frozen=True)
class _Entry:
    time: float
    path: str
    raw: bytes
    parsed: WorkBody
    requests: list[Request]
    numerics_id: str


def _open(path: str) -> int:
    return os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)


def _pinned(entry: _Entry) -> dict[str, Any]:
    """The body, with what would otherwise be drawn again or follow another cluster's limits."""
    requests, first, body = entry.requests, entry.requests[0], json.loads(entry.raw)
    body["request_id"] = first.label
    if not isinstance(entry.parsed, Body):  # for an encoder, nothing else is chosen
        return body
    body["seed"] = first.params.seed
    if variables := entry.parsed.chat_template_kwargs:  # with the time, if the template tells that
        body["chat_template_kwargs"] = variables
    has_limit = body.get("max_tokens") is not None or body.get("max_completion_tokens") is not None
    if not has_limit and len({request.params.max_tokens for request in requests}) == 1:
        body["max_tokens"] = first.params.max_tokens
    if body.get("truncate_prompt_tokens") == -1 and not (first.prompt_table or first.source_tokens):
        body["truncate_prompt_tokens"] = max(len(request.prompt) for request in requests)
    if first.grammar:
        body |= {"guided_decoding_backend": first.grammar.backend, "guided_decoding_lenient": first.grammar.lenient}
    return body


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

    def add(self, path: str, raw: bytes, body: WorkBody, requests: list[Request], numerics_id: str) -> None:
        if self._added_bytes - self._done_bytes + len(raw) > MAX_UNWRITTEN_BYTES:
            self._skipped += 1
            return
        self._added_bytes += len(raw)
        self._entries.put(_Entry(time.time(), path, raw, body, requests, numerics_id))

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
            self._done_bytes += len(entry.raw)

    def _write(self, entry: _Entry) -> None:
        line = {
            "version": VERSION,
            "time": entry.time,
            "request_id": entry.requests[0].label,
            "system_fingerprint": entry.numerics_id,
            "path": entry.path,
            "body": _pinned(entry),
        }
        data, file = b"\n" * self._is_mid_line + _as_json(line).encode() + b"\n", _open(self._path)
        try:
            while data:
                written = os.write(file, data)
                self._is_mid_line, data = not data.endswith(b"\n", 0, written), data[written:]
        finally:
            os.close(file)
