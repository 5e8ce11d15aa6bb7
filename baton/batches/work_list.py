"""A job's requests in the order to run them, in a scratch SQLite file, so that memory does not grow with the input."""

import contextlib
import os
import sqlite3
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from baton.batches.lines import MAX_LINES, Line
from baton.batches.results import Counts, found_in, result_of
from baton.errors import SetupError

_MOST_MODELS = 4096
_SCHEMA = """
CREATE TABLE lines (request INTEGER PRIMARY KEY, custom_id TEXT UNIQUE, digest TEXT, place TEXT, key BLOB, line BLOB);
CREATE TABLE done (request INTEGER PRIMARY KEY, offset INTEGER, size INTEGER, has_failed INTEGER);
"""
_decode = msgspec.msgpack.Decoder(Line).decode


class BadInput(SetupError):
    """An input of which nothing is run. `code` is OpenAI's name for the fault."""

    def __init__(self, message: str, code: str, line_number: int | None = None) -> None:
        super().__init__(message)
        self.code, self.line_number = code, line_number


@dataclass
class Contents:
    total: int
    models: list[str | None]  # None if some line names none


class _Answer(msgspec.Struct):
    usage: dict[str, Any] | None = None


class _Response(msgspec.Struct):
    body: _Answer


class _Completed(msgspec.Struct):
    response: _Response


def _usage_in(text: bytes) -> dict[str, Any]:
    with contextlib.suppress(ValueError):  # its owner may have edited it
        return msgspec.json.decode(text, type=_Completed).response.body.usage or {}
    return {}


class WorkList:
    """Each run of a job builds its list anew, so the file needs no journal. Any one thread at a time may use it."""

    def __init__(self, path: Path, is_new: bool) -> None:
        if is_new:
            path.unlink(missing_ok=True)
            path.touch(0o600)
        self._db = sqlite3.connect(path, check_same_thread=False)
        self._pending = self._db.cursor()
        self._db.executescript("PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF;" + (_SCHEMA if is_new else ""))

    def close(self) -> None:
        self._pending.close()  # or it would keep its lock for as long as a traceback refers to it
        self._db.close()

    def fill(self, lines: Iterable[tuple[Line, bytes]]) -> Contents:
        """Takes each line with its sort key. Raises `BadInput` for a repeated custom_id, or no line or too many."""
        models, total = dict[str | None, None](), 0
        for total, (line, key) in enumerate(lines, 1):
            if not line.problem:
                models[line.model] = None
            if total > MAX_LINES or len(models) > _MOST_MODELS:
                problem = f"a job may have {MAX_LINES:,} requests, for {_MOST_MODELS} models"
                raise BadInput(f"{line.place}: {problem}", "too_many_tasks", line.line_number)
            row = total - 1, line.custom_id, line.digest, line.place, key, msgspec.msgpack.encode(line)
            try:
                self._db.execute("INSERT INTO lines VALUES (?, ?, ?, ?, ?, ?)", row)
            except sqlite3.IntegrityError:
                (first,) = self._db.execute("SELECT place FROM lines WHERE custom_id = ?", [line.custom_id]).fetchone()
                problem = f"{line.place}: the custom_id {line.custom_id!r} is repeated; it is also at {first}"
                raise BadInput(problem, "duplicate_custom_id", line.line_number) from None
        if not total:
            raise BadInput("the input has no request", "empty_file")
        self._db.execute("CREATE INDEX in_order ON lines (key)")
        self._db.commit()
        return Contents(total, list(models))

    def digests(self) -> Iterator[tuple[str, str]]:
        """Yields each line's digest and place, in the input's order."""
        return self._db.execute("SELECT digest, place FROM lines ORDER BY request")

    def note_results(self, path: Path) -> Counts:
        """Marks as done the lines that have a result in the file."""
        self._db.execute("DELETE FROM done")
        for found in found_in(path):
            own = self._db.execute("SELECT digest FROM lines WHERE request = ?", [found.request]).fetchone()
            if own != (found.digest,):
                raise SetupError(f"{path} has a result of another input")
            row = found.request, found.offset, found.size, found.has_failed
            self._db.execute("INSERT OR IGNORE INTO done VALUES (?, ?, ?, ?)", row)
        self._db.commit()
        finished, failed = self._db.execute("SELECT COUNT(*), TOTAL(has_failed) FROM done").fetchone()
        return Counts(finished - int(failed), int(failed))

    def pending(self) -> Iterator[tuple[int, Line]]:
        query = "SELECT request, line FROM lines WHERE request NOT IN (SELECT request FROM done) ORDER BY key, request"
        return ((index, _decode(line)) for index, line in self._pending.execute(query))

    def copy_in_order(
        self, results: Path, completed: BinaryIO, failed: BinaryIO, unfinished: tuple[str, str] | None = None
    ) -> tuple[Counts, Counter[str]]:
        """Copies the results in the input's order, and returns their counts and tokens. The targets may be one file.

        With `unfinished`, a code and a message, each line that has no result gets that error.
        """
        counts, tokens = self.note_results(results), Counter[str]()
        query = """SELECT request, offset, size, has_failed, CASE WHEN size IS NULL THEN line END
            FROM lines LEFT JOIN done USING (request) ORDER BY request"""
        with contextlib.ExitStack() as stack:
            source = stack.enter_context(results.open("rb")).fileno() if counts.finished else -1
            for index, offset, size, has_failed, line in self._db.execute(query):
                if size:
                    (failed if has_failed else completed).write(text := os.pread(source, size, offset))
                    if not has_failed:
                        _add_tokens(tokens, _usage_in(text))
                elif unfinished:
                    failed.write(result_of(index, _decode(line), code=unfinished[0], problem=unfinished[1]).text)
                    counts.failed += 1
                else:
                    raise SetupError(f"{results} has lost results since they were written")
        for file in completed, failed:
            file.flush()
            os.fsync(file.fileno())
        return counts, tokens


def _add_tokens(tokens: Counter[str], usage: dict[str, Any]) -> None:
    """Adds an answer's usage, in any API's names. Anthropic's counts the cached tokens apart."""

    def detail(key: str) -> int:
        return sum(each.get(key, 0) for each in usage.values() if isinstance(each, dict))

    apart = usage.get("cache_read_input_tokens", 0)
    tokens["input"] += usage.get("prompt_tokens", 0) + usage.get("input_tokens", 0) + apart
    tokens["cached"] += detail("cached_tokens") + apart
    tokens["output"] += usage.get("completion_tokens", 0) + usage.get("output_tokens", 0)
    tokens["reasoning"] += detail("reasoning_tokens") + detail("thinking_tokens")
