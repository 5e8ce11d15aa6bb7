"""Reads the prompts of `baton generate`: a text file with one on each line, JSONL or CSV."""

import contextlib
import functools
import json
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import UnionType
from typing import Any, Union, get_args, get_origin

from baton.errors import SetupError, first_line
from baton.files import read_stream, read_text
from baton.frontend.parameters import FORMAT_KEYS, Parameters
from baton.rows import MAX_DATA_BYTES, DataRow, field_namer, is_table, numbered_lines, parse_json, read_csv

_PROMPT_KEYS = ("prompt", "messages", "text", "turns")
_ALIASES = {"max_completion_tokens": "max_tokens", "max_new_tokens": "max_tokens"}
# These keys ask for more than the one text that a prompt's file holds, or for what only a server has.
_REFUSED = {"tools", "functions", "echo", "suffix", "logprobs", "top_logprobs", "prompt_logprobs", "return_token_ids"}
_REFUSED |= {"logits_processors", "prompt_embedding_table", "return_routed_experts"}
# Data sets have a column named "grammar".
_PARAMETERS = {*Parameters.model_fields, *FORMAT_KEYS, *_ALIASES} - _REFUSED - {"grammar"}
_IMAGE_KEYS = "image", "images"
_KEYS = {*_PROMPT_KEYS, *_IMAGE_KEYS, *_PARAMETERS, *_REFUSED}
_READ_OR_REFUSED = _PARAMETERS | _REFUSED
_name_of = field_namer(_KEYS)


@dataclass(frozen=True)
class PromptLine:
    """A prompt with its own parameters, or why its line is not one."""

    place: str
    prompt: Any = None
    problem: str | None = None
    parameters: dict[str, Any] = field(default_factory=dict)
    unread_keys: tuple[str, ...] = ()
    images: dict[str, Any] = field(default_factory=dict)  # by key: a path or URL, or a list of them
    folder: Path = Path()  # that its paths start from


def read_prompts(name: str) -> list[PromptLine]:
    """Returns the prompts of a file, or of standard input if `name` is `-`. Blank lines are skipped."""
    folder = Path(name).parent
    return [replace(line, folder=folder) for line in _read_lines(name)]


def _read_lines(name: str) -> list[PromptLine]:
    if is_table(Path(name)):
        return list(map(_from_cells, read_csv(Path(name), ["prompt", "text", "messages"], _KEYS)))
    suffix = Path(name).suffix.lower()
    if name == "-":
        if sys.stdin is None:
            raise SetupError("standard input is closed")
        name, text = "standard input", read_stream(sys.stdin.buffer, "standard input", MAX_DATA_BYTES)
    else:
        text = read_text(Path(name), MAX_DATA_BYTES)
    lines = list(numbered_lines(name, text))
    if suffix == ".json" or (suffix != ".txt" and len(lines) > 1):
        with contextlib.suppress(ValueError, RecursionError):
            if isinstance(whole := json.loads(text), list):
                return [_entry(f"{name}, item {number}", item) for number, item in enumerate(whole, 1)]
            return [_entry(name, whole)]
    if suffix in (".jsonl", ".ndjson", ".json") or (suffix != ".txt" and _is_jsonl([line for _, line in lines])):
        return [_parse(place, line) for place, line in lines]
    return [PromptLine(place, line) for place, line in lines]


def _is_jsonl(lines: list[str]) -> bool:
    """Says whether any line is a JSON object with a prompt, or all lines begin as JSON does and some are valid."""
    values, candidates = [], [line for line in lines if line.lstrip()[0] in '{["']
    for line in candidates:
        with contextlib.suppress(ValueError, RecursionError):
            values.append(value := json.loads(line))
            if isinstance(value, dict) and any(_name_of(key) in _PROMPT_KEYS for key in value):
                return True
    return bool(values) and len(candidates) == len(lines)


def _from_cells(row: DataRow) -> PromptLine:
    """Reads a table's row as a prompt. An empty cell is an absent key, and a list or an object is written as JSON."""
    fields: dict[str, Any] = {}
    for key, cell in row.fields.items():
        kind = _cell_type(key)
        if key == "stop" and cell:  # a lone line break is hard to type into a spreadsheet
            fields[key] = parse_json(cell, f"{row.place}, stop") if cell.startswith('["') else cell.replace("\\n", "\n")
        elif not cell.strip() or (key in _REFUSED and cell.strip().lower() in ("false", "0")):
            continue
        elif key in _IMAGE_KEYS:
            fields[key] = parse_json(cell, f"{row.place}, {key}") if cell.startswith('["') else cell.strip()
        elif kind is int:
            fields[key] = row.count(key, -1, 2**31)
        elif kind is float:
            fields[key] = row.number(key, -100, 100)
        else:
            fields[key] = parse_json(cell, f"{row.place}, {key}") if kind in (list, dict) else cell
    return _entry(row.place, fields if fields.keys() & _PROMPT_KEYS else {"prompt": ""})


@functools.cache
def _cell_type(key: str) -> object:
    """Returns a column's type, from the declaration of the parameter that it names. A list or dict is read as JSON."""
    if key in ("messages", "guided_choice", "response_format", "structured_outputs"):
        return dict
    declared = Parameters.model_fields.get(_ALIASES.get(key, key))
    if not declared or key in _REFUSED or key == "seed":  # a seed has more digits than a float holds
        return str
    kind = declared.annotation
    if get_origin(kind) in (Union, UnionType):
        kind = get_args(kind)[0]
    return get_origin(kind) or kind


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
        return PromptLine(place, problem="n must be 1, as a prompt has one file; --prompt_rounds repeats the prompts")
    parameters = {_ALIASES.get(name, name): fields[name] for name in fields if name in _PARAMETERS}
    images = {name: fields[name] for name in _IMAGE_KEYS if fields.get(name)}
    unread = tuple(name for name in fields if name not in (key, *_IMAGE_KEYS) and name not in _READ_OR_REFUSED)
    is_turns = key == "turns" and isinstance(fields[key], list) and fields[key]
    return PromptLine(place, fields[key][0] if is_turns else fields[key], None, parameters, unread, images)
