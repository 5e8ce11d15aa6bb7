"""Reads the prompts of `baton generate`: a text file with one on each line, JSONL, CSV or OpenAI's batch lines."""

import contextlib
import functools
import itertools
import json
import os
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from baton.batches.lines import MAX_LINE_CHARS
from baton.errors import SetupError
from baton.files import TextLine, decoding_problem, filled_lines, read_stream, text_lines
from baton.offline.prompt_lines import (
    COLUMNS,
    PromptLine,
    from_cells,
    from_json,
    from_value,
    has_prompt,
    is_batch_line,
    resembles_batch_line,
)
from baton.rows import MAX_DATA_BYTES, csv_rows, is_table

_JSON_SUFFIXES = ".jsonl", ".ndjson", ".json"


def read_prompts(name: str) -> list[PromptLine]:
    """Returns the prompts of a file, or of standard input if `name` is `-`. Blank lines are skipped."""
    return list(stream_prompts(name, is_job=False))


def stream_prompts(name: str, is_job: bool = True) -> Iterator[PromptLine]:
    """Yields them one at a time. In a job, a line that cannot be decoded spoils only itself."""
    is_csv, folder, label = is_table(Path(name)), Path(name).parent, "standard input" if name == "-" else name
    try:
        with _seekable(name) as file:
            if file.seek(0, os.SEEK_END) > MAX_DATA_BYTES and not (is_job and name != "-" and os.path.isfile(name)):
                raise SetupError(f"{label} is larger than the limit of {MAX_DATA_BYTES >> 20} MiB")
            read = _table_entries if is_csv else _entries
            for entry in read(file, label, is_job):
                entry.folder = folder
                yield entry
    except OSError as error:
        raise SetupError(f"cannot read {label}: {error.strerror}") from None


@contextlib.contextmanager
def _seekable(name: str) -> Iterator[BinaryIO]:
    """Opens a file. A pipe is first copied to a temporary one, since its format is told by a look at all of it."""
    if name == "-" and sys.stdin is None:
        raise SetupError("standard input is closed")
    with contextlib.nullcontext(sys.stdin.buffer) if name == "-" else open(name, "rb") as file:
        if name != "-" and os.path.isfile(name):
            yield file
            return
        with tempfile.TemporaryFile() as copy:
            while copy.tell() <= MAX_DATA_BYTES and copy.write(file.read(1 << 20)):
                pass
            yield copy


def _lines(file: BinaryIO, name: str, keeps_bad_lines: bool) -> Iterator[TextLine]:
    for line in text_lines(file, name, MAX_LINE_CHARS if keeps_bad_lines else MAX_DATA_BYTES):
        if line.problem and not keeps_bad_lines:
            raise SetupError(f"{name}, line {line.number}: {line.problem}")
        yield line


def _table_entries(file: BinaryIO, name: str, is_job: bool) -> Iterator[PromptLine]:
    lines = text_lines(file, name, MAX_DATA_BYTES) if is_job else _lines(file, name, is_job)
    for row in csv_rows(Path(name), (line.text for line in lines), ["prompt", "text", "messages"], COLUMNS):
        try:
            if problem := decoding_problem("".join(row.fields.values())):
                row.refuse(problem)
            yield from_cells(row.checked())
        except SetupError as error:
            if not is_job:
                raise
            problem = str(error).removeprefix(row.place).lstrip(":, ")
            yield PromptLine(row.place, problem=problem, custom_id=row.fields.get("custom_id"))


def _entries(file: BinaryIO, name: str, is_job: bool) -> Iterator[PromptLine]:
    lines, suffix = functools.partial(_lines, file, name, is_job), Path(name).suffix.lower()
    head = [line.text for line in itertools.islice(filled_lines(lines()), 2)]
    # Batch lines are known in any file, or the model would answer their JSON as if it were a prompt.
    if is_job and suffix not in _JSON_SUFFIXES and any(map(_is_meant_as_batch_line, filled_lines(lines()))):
        suffix = ".json"
    if suffix != ".txt" and (whole := _one_value(file, name, suffix, head)) is not None:
        if isinstance(whole, list):
            yield from (from_value(f"{name}, item {number}", item, is_job) for number, item in enumerate(whole, 1))
        else:
            yield from_value(name, whole, is_job)
        return
    is_jsonl = suffix in _JSON_SUFFIXES or (suffix != ".txt" and _is_jsonl(filled_lines(lines())))
    for number, text, problem in filled_lines(lines()):
        place = f"{name}, line {number}"
        yield from_json(place, text, is_job) if is_jsonl and not problem else PromptLine(place, text, problem)


def _one_value(file: BinaryIO, name: str, suffix: str, head: list[str]) -> Any:
    """Returns the file's value if it is one of JSON. `head` has its first two lines, which spare most files a try."""
    is_over_lines = len(head) > 1 and _json_or_none(head[0]) is None
    if not (is_over_lines or (len(head) == 1 and (suffix == ".json" or _is_list_of_entries(head[0])))):
        return None
    if file.seek(0, os.SEEK_END) > (MAX_DATA_BYTES if head[0].lstrip().startswith("[") else MAX_LINE_CHARS):
        return None
    file.seek(0)
    with contextlib.suppress(SetupError):  # the reader of lines names the fault
        return _json_or_none(read_stream(file, name, MAX_DATA_BYTES)) if head[0].lstrip()[0] in '{["' else None
    return None


def _is_meant_as_batch_line(line: TextLine) -> bool:
    return resembles_batch_line(line.text) or (line.text[0] == "{" and is_batch_line(_json_or_none(line.text)))


def _is_list_of_entries(text: str) -> bool:
    """Tells such a list from one prompt's token ids or messages."""
    match _json_or_none(text):
        case [dict() as first, *_]:
            return "role" not in first
    return False


def _json_or_none(text: str) -> Any:
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(text)
    return None


def _is_jsonl(lines: Iterable[TextLine]) -> bool:
    """Says whether any line is a JSON object with a prompt, or all lines begin as JSON does and some are valid."""
    has_value, has_text = False, False
    for line in lines:
        if line.text.lstrip()[0] not in '{["':
            has_text = True
        elif (value := _json_or_none(line.text)) is not None:
            if is_batch_line(value) or has_prompt(value):
                return True
            has_value = True
    return has_value and not has_text
