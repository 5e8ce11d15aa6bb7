"""Writes a line of JSON for each accepted request. The body holds what the router chose, so it can be replayed."""

import functools
import json
import logging
import os
import queue
import re
import threading
import time
from dataclasses import dataclass, field
from typing import Any

from baton.errors import SetupError

_log = logging.getLogger(__name__)
VERSION = 1
MAX_UNWRITTEN_BYTES = 256 << 20
_CLOSE_SECONDS = 5.0
_TEXT_OR_INFINITY = re.compile(r'("(?:[^"\\]++|\\.)*+")|Infinity')
Fields = dict[str, Any]


def _open(path: str) -> int:
    return os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)


def compact_json(value: Any) -> str:
    """Returns one line of JSON. A number too large for a float becomes 1e999, since `Infinity` is not JSON."""
    try:
        return json.dumps(value, separators=(",", ":"), allow_nan=False)
    except ValueError:
        return _TEXT_OR_INFINITY.sub(lambda found: found[1] or "1e999", json.dumps(value, separators=(",", ":")))


@dataclass
class _FileEnd:
    """What one process's logs of a file share: a pipe or a full disk may take a line in parts."""

    lock: threading.Lock = field(default_factory=threading.Lock)
    is_mid_line: bool = False  # the disk took only a part of the last line


@functools.cache
def _end_of(real_path: str) -> _FileEnd:
    return _FileEnd()


class RequestLog:
    """Appends lines on a thread, so a slow disk stalls no stream. Routers may share the file, and it may be moved."""

    def __init__(self, path: str) -> None:
        try:
            os.close(_open(path))
        except OSError as error:
            raise SetupError(f"cannot write the request_log {path}: {error.strerror}") from None
        self._path = path
        self._lines: queue.SimpleQueue[tuple[Fields, bytes, Fields] | None] = queue.SimpleQueue()
        # Each count has one thread that writes it.
        self._added_bytes = self._done_bytes = self._skipped = self._failed = 0
        self._end = _end_of(os.path.realpath(path))
        self._thread = threading.Thread(target=self._write_all, name="request log", daemon=True)
        self._thread.start()

    @property
    def lost_lines(self) -> int:
        return self._skipped + self._failed

    def add(self, path: str, request_id: str, numerics_id: str, body: bytes, late_fields: Fields) -> None:
        """Queues a line. `body` is a JSON object from `compact_json`, and `late_fields` are appended to it."""
        if self._added_bytes - self._done_bytes + len(body) > MAX_UNWRITTEN_BYTES:
            self._skipped += 1
            return
        self._added_bytes += len(body)
        head = {
            "version": VERSION,
            "time": time.time(),
            "request_id": request_id,
            "system_fingerprint": numerics_id,
            "path": path,
        }
        self._lines.put((head, body, late_fields))

    def close(self) -> None:
        self._lines.put(None)
        self._thread.join(_CLOSE_SECONDS)

    def _write_all(self) -> None:
        is_failing = False
        while line := self._lines.get():
            head, body, late_fields = line
            try:
                with self._end.lock:
                    self._write(head, body, late_fields)
                is_failing = False
            except OSError as error:
                if not is_failing:
                    _log.warning("cannot write the request_log %s: %s", self._path, error.strerror)
                self._failed, is_failing = self._failed + 1, True
            self._done_bytes += len(body)

    def _write(self, head: Fields, body: bytes, late_fields: Fields) -> None:
        # Joined as text: parsing a large body again would hold the GIL.
        start = compact_json(head)[:-1] + ',"body":'
        tail = "," + compact_json(late_fields)[1:] if late_fields else "}"
        parts = b"\n" if self._end.is_mid_line else b"", start.encode(), memoryview(body)[:-1], tail.encode(), b"}\n"
        data, file = b"".join(parts), _open(self._path)
        try:
            while data:
                written = os.write(file, data)
                self._end.is_mid_line, data = not data.endswith(b"\n", 0, written), data[written:]
        finally:
            os.close(file)
