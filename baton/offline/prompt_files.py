"""Reads the prompts of `baton generate`: a text file with one on each line, JSONL or CSV."""

import contextlib
import json
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from baton.errors import SetupError, first_line
from baton.files import read_stream, read_text
from baton.rows import Row, read_csv

MAX_INPUT_BYTES = 1 << 30
_PROMPT_KEYS = ("prompt", "messages", "text", "turns")


@dataclass(frozen=True)
class Entry:
    """A prompt, or why its line is not one."""

    place: str
    prompt: Any = None
    problem: str | None = None


def read_prompts(name: str) -> list[Entry]:
    """`-` is standard input. Blank lines are skipped."""
    if (suffix := Path(name).suffix.lower()) == ".csv":
        return list(map(_from_cells, read_csv(Path(name))))
    if name == "-":
        if sys.stdin is None:
            raise SetupError("standard input is closed")
        name, text = "standard input", read_stream(sys.stdin.buffer, "standard input", MAX_INPUT_BYTES)
    else:
        text = read_text(Path(name), MAX_INPUT_BYTES)
    # Files that were joined with `cat` keep a byte order mark each.
    lines = [(f"{name}, line {n}", line.lstrip("\ufeff")) for n, line in enumerate(text.split("\n"), 1)]
    lines = [(place, line) for place, line in lines if line.strip()]
    if suffix == ".json" or (suffix != ".txt" and len(lines) > 1):
        with contextlib.suppress(ValueError, RecursionError):
            if isinstance(whole := json.loads(text), list):
                return [_entry(f"{name}, item {number}", item) for number, item in enumerate(whole, 1)]
            return [_entry(name, whole)]
    looks_like_json = [line.lstrip()[0] in '{["' and not _parse(place, line).problem for place, line in lines[:3]]
    is_jsonl = suffix in (".jsonl", ".ndjson", ".json") or (
        suffix != ".txt" and 2 * sum(looks_like_json) > len(looks_like_json)
    )
    return [_parse(place, line) if is_jsonl else Entry(place, line) for place, line in lines]


def _from_cells(row: Row) -> Entry:
    if not (key := next((key for key in ("prompt", "text") if key in row.fields), None)):
        row.refuse("the header should name a column prompt or text")
    return Entry(row.place, row.fields[key])


def _parse(place: str, line: str) -> Entry:
    try:
        value = json.loads(line)
    except (ValueError, RecursionError) as error:
        return Entry(place, problem=f"not valid JSON: {getattr(error, 'msg', first_line(error))}")
    return _entry(place, value)


def _entry(place: str, value: Any) -> Entry:
    if not isinstance(value, dict):
        return Entry(place, value)
    fields = {key.strip().lower(): field for key, field in value.items() if field is not None}
    key = next((key for key in _PROMPT_KEYS if key in fields), None)
    if key is None:
        return Entry(place, problem=f"it has none of the keys {', '.join(_PROMPT_KEYS)}")
    is_turns = key == "turns" and isinstance(fields[key], list) and fields[key]
    return Entry(place, fields[key][0] if is_turns else fields[key])
