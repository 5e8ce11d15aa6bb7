"""Reads the prompts of `baton generate`: a text file with one on each line, JSONL or CSV."""

import contextlib
import json
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from baton.errors import SetupError, first_line
from baton.files import read_stream, read_text
from baton.frontend.parameters import GUIDED_KEYS, Parameters
from baton.rows import DataRow, field_namer, is_table, parse_json, read_csv

MAX_INPUT_BYTES = 1 << 30
_PROMPT_KEYS = ("prompt", "messages", "text", "turns")
_ALIASES = {"max_completion_tokens": "max_tokens", "max_new_tokens": "max_tokens"}
# They ask for more than the one text that a prompt's file holds, or for what only a server has.
_REFUSED = {"tools", "functions", "echo", "suffix", "logprobs", "top_logprobs", "prompt_logprobs", "return_token_ids"}
_REFUSED |= {"logits_processors", "prompt_embedding_table"}
_PARAMETERS = {*Parameters.model_fields, *GUIDED_KEYS, *_ALIASES} - _REFUSED
_KEYS = {*_PROMPT_KEYS, *_PARAMETERS, *_REFUSED}
# In a table. Pydantic reads the other cells from their text.
_COUNTS = {"max_tokens", "min_tokens", "top_k", "truncate_prompt_tokens", *_ALIASES}
_FRACTIONS = {"temperature", "top_p", "min_p", "repetition_penalty", "frequency_penalty", "presence_penalty"}
_JSON_CELLS = {"messages", "response_format", "guided_choice", "logit_bias", "stop_token_ids", "chat_template_kwargs"}
_name_of = field_namer(_KEYS)


@dataclass(frozen=True)
class PromptLine:
    """A prompt with its own parameters, or why its line is not one."""

    place: str
    prompt: Any = None
    problem: str | None = None
    parameters: dict[str, Any] = field(default_factory=dict)
    unread_keys: tuple[str, ...] = ()


def read_prompts(name: str) -> list[PromptLine]:
    """`-` is standard input. Blank lines are skipped."""
    if is_table(Path(name)):
        return list(map(_from_cells, read_csv(Path(name), ["prompt", "text", "messages"], _KEYS)))
    suffix = Path(name).suffix.lower()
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
    return [_parse(place, line) if is_jsonl else PromptLine(place, line) for place, line in lines]


def _from_cells(row: DataRow) -> PromptLine:
    """An empty cell is an absent key, and a list or an object is written as JSON."""
    fields: dict[str, Any] = {}
    for key, cell in row.fields.items():
        if key == "stop" and cell:  # a lone line break is hard to type into a spreadsheet
            fields[key] = parse_json(cell, f"{row.place}, stop") if cell.startswith('["') else cell.replace("\\n", "\n")
        elif not cell.strip() or (key in _REFUSED and cell.strip().lower() in ("false", "0")):
            continue
        elif key in _COUNTS:
            fields[key] = row.count(key, -1, 2**31)
        elif key in _FRACTIONS:
            fields[key] = row.number(key, -100, 100)
        else:
            fields[key] = parse_json(cell, f"{row.place}, {key}") if key in _JSON_CELLS else cell
    return _entry(row.place, fields if fields.keys() & _PROMPT_KEYS else {"prompt": ""})


def _parse(place: str, line: str) -> PromptLine:
    try:
        value = json.loads(line)
    except (ValueError, RecursionError) as error:
        return PromptLine(place, problem=f"not valid JSON: {getattr(error, 'msg', first_line(error))}")
    return _entry(place, value)


def _entry(place: str, value: Any) -> PromptLine:
    if not isinstance(value, dict):
        return PromptLine(place, value)
    fields = {_name_of(key): given for key, given in value.items() if given is not None}
    key = next((key for key in _PROMPT_KEYS if key in fields), None)
    if key is None:
        return PromptLine(place, problem=f"it has none of the keys {', '.join(_PROMPT_KEYS)}")
    if refused := sorted(name for name in fields.keys() & _REFUSED if fields[name]):
        return PromptLine(place, problem=f"{refused[0]} is not supported here; a server takes it")
    if fields.get("n", 1) not in (1, "1"):
        return PromptLine(
            place, problem="n must be 1, since a prompt has one file; --prompt_rounds repeats the prompts"
        )
    parameters = {_ALIASES.get(name, name): fields[name] for name in fields if name in _PARAMETERS}
    unread = tuple(name for name in fields if name != key and name not in _PARAMETERS and name not in _REFUSED)
    is_turns = key == "turns" and isinstance(fields[key], list) and fields[key]
    return PromptLine(place, fields[key][0] if is_turns else fields[key], None, parameters, unread)
