"""A job's file of results, in OpenAI's format. It is the only record of which lines have finished."""

import os
import re
import time
from codecs import BOM_UTF8
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from baton.batches.lines import Line, result_id
from baton.errors import SetupError

_SYNC_SECONDS = 1.0  # a power cut may undo this much work; a killed process undoes none
_ID = re.compile(r"batch_req_([0-9a-f]{16})_([0-9]{1,9})")


@dataclass
class Counts:
    completed: int = 0
    failed: int = 0

    @property
    def finished(self) -> int:
        return self.completed + self.failed


class Result(NamedTuple):
    text: bytes
    has_failed: bool


class FoundResult(NamedTuple):
    request: int
    digest: str
    offset: int
    size: int
    has_failed: bool


class _Head(msgspec.Struct):
    id: Any = None
    error: Any = None


def result_of(
    index: int,
    line: Line,
    status: int = 0,
    body: bytes = b"",
    problem: str | None = None,
    code: str = "invalid_request",
) -> Result:
    """Returns a line's result. It has no `response` without a `status`, and no `error` without a `problem`."""
    own_id = result_id(index, line.digest)
    response = {"status_code": status, "request_id": own_id, "body": msgspec.Raw(body)} if status else None
    error = {"code": code, "message": f"{line.place}: {problem}", "line": line.line_number} if problem else None
    text = msgspec.json.encode({"id": own_id, "custom_id": line.custom_id, "response": response, "error": error})
    # Python's `splitlines` would break a line at these too.
    for mark in "\x85\u2028\u2029":
        text = text.replace(mark.encode(), b"\\u%04x" % ord(mark))
    return Result(text + b"\n", bool(problem))


def found_in(path: Path) -> Iterator[FoundResult]:
    """Yields the whole results in a file, and mends a torn last line. A line that a power cut garbled is skipped."""
    if not path.exists():
        return
    with path.open("r+b") as file:
        offset = file.seek(len(BOM_UTF8) if file.read(len(BOM_UTF8)) == BOM_UTF8 else 0)  # an editor's
        for number, text in enumerate(file, 1):
            size, is_ended = len(text), text.endswith(b"\n")
            try:
                head = msgspec.json.decode(text, type=_Head)
            except (ValueError, RecursionError):
                if not is_ended:
                    file.truncate(offset)
                elif number == 1 and text.strip():  # that one is synced at once, so something else wrote this
                    problem = "if the file was saved again, save it in UTF-8 with one result on each line"
                    raise SetupError(f"{path}, line 1 is no result of this job; {problem}") from None
            else:
                if not (parts := _ID.fullmatch(str(head.id))):
                    raise SetupError(f"{path}, line {number} is no result of this job")
                if not is_ended:
                    size += file.write(b"\n")
                yield FoundResult(int(parts[2]), parts[1], offset, size, head.error is not None)
            offset += size


class ResultWriter:
    """Appends results as they come. After an OSError, only `found_in` makes the file fit to go on with."""

    def __init__(self, path: Path, counts: Counts) -> None:
        self.counts = counts
        self._file = path.open("ab", buffering=0)
        self._sync_at, self._rest = 0.0, memoryview(b"")

    def add(self, result: Result) -> None:
        if self._rest:  # it would be joined to a torn line
            raise OSError("an earlier result was not written whole")
        self._rest = memoryview(result.text)
        while self._rest:
            self._rest = self._rest[self._file.write(self._rest) :]
        if result.has_failed:
            self.counts.failed += 1
        else:
            self.counts.completed += 1
        if time.monotonic() > self._sync_at:
            os.fsync(self._file.fileno())
            self._sync_at = time.monotonic() + _SYNC_SECONDS

    def close(self) -> None:
        self._file.close()
