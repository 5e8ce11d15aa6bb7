"""One entry of the input of `baton generate`, from a value of JSON or a table's row."""

import functools
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import UnionType
from typing import Any, Union, get_args, get_origin

from baton.batches.lines import LINE_KEYS, batch_routes, parse_line
from baton.errors import RequestError
from baton.frontend.parameters import FORMAT_KEYS, Parameters
from baton.offline.images import from_folder, with_images_first, with_paths_from
from baton.rows import DataRow, field_namer, parse_json

FIRST_SEED = 42
MOST_NAMED_KEYS = 20
_PROMPT_KEYS = ("prompt", "messages", "text", "turns")
_ALIASES = {"max_completion_tokens": "max_tokens", "max_new_tokens": "max_tokens"}
# These keys ask for more than the one text that a prompt's file holds, or for what only a server has.
_REFUSED = {"tools", "functions", "echo", "suffix", "logprobs", "top_logprobs", "prompt_logprobs", "return_token_ids"}
_REFUSED |= {"logits_processors", "prompt_embedding_table", "return_routed_experts"}
# Data sets have a column named "grammar".
_PARAMETERS = {*Parameters.model_fields, *FORMAT_KEYS, *_ALIASES} - _REFUSED - {"grammar"}
_IMAGE_KEYS = "image", "images"
COLUMNS = {"custom_id", *_PROMPT_KEYS, *_IMAGE_KEYS, *_PARAMETERS, *_REFUSED}
_READ_OR_REFUSED = _PARAMETERS | _REFUSED
_name_of = field_namer(COLUMNS)


@dataclass
class PromptLine:
    """A prompt with its own parameters, or why its line is not one."""

    place: str
    prompt: Any = None
    problem: str | None = None
    parameters: dict[str, Any] = field(default_factory=dict)
    unread_keys: tuple[str, ...] = ()
    images: dict[str, Any] = field(default_factory=dict)  # by key: a path or URL, or a list of them
    folder: Path = Path()  # that its paths start from
    custom_id: Any = None
    batch_line: dict[str, Any] | None = None  # in OpenAI's format, in place of a prompt

    def full_prompt(self, images: Sequence[Any], wraps_text: bool, takes_own_images: bool) -> Any:
        """Returns the prompt after `images` and any of its own. With `wraps_text`, a text becomes a chat."""
        listed = (each if isinstance(each, list) else [each] for each in self.images.values() if takes_own_images)
        images = [*images, *(from_folder(self.folder, image) for own in listed for image in own)]
        wraps = wraps_text and isinstance(self.prompt, str) and (self.prompt or images)
        prompt = [{"role": "user", "content": self.prompt}] if wraps else with_paths_from(self.folder, self.prompt)
        return with_images_first(prompt, images) if images else prompt


def describe_unread(keys: Iterable[str]) -> str:
    named = sorted({key[:40] for key in keys})[:MOST_NAMED_KEYS]
    return f"baton: these keys of the input have no effect: {', '.join(named)}"


def is_batch_line(value: Any) -> bool:
    keys = set(map(_name_of, value)) if isinstance(value, dict) else set()
    return {"custom_id", "url", "body"} <= keys


def resembles_batch_line(text: str) -> bool:
    """Whether a text begins as JSON does and gives a batch's `url`, however it is quoted or broken into lines."""
    return text.lstrip().startswith(("{", "[", '"')) and bool(_batch_url().search(text))


@functools.cache
def _batch_url() -> re.Pattern[str]:
    routes = "|".join(re.escape(path.removeprefix("/v1")) for path in batch_routes())
    return re.compile(rf"""["']url\\?["'] ?: ?\\?["'](/v1)?({routes})\\?["']""", re.IGNORECASE)


def has_prompt(value: Any) -> bool:
    return isinstance(value, dict) and any(_name_of(key) in _PROMPT_KEYS for key in value)


def from_cells(row: DataRow) -> PromptLine:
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
    return from_value(row.place, fields if fields.keys() & _PROMPT_KEYS else {"prompt": ""})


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


def from_json(place: str, line: str, is_job: bool) -> PromptLine:
    try:
        return from_value(place, parse_line(line), is_job)
    except RequestError as error:
        return PromptLine(place, problem=str(error))


def from_value(place: str, value: Any, is_job: bool = False) -> PromptLine:
    if is_job and isinstance(value, str) and resembles_batch_line(value):
        return PromptLine(place, problem="it is a batch line that was turned into JSON twice")
    if not isinstance(value, dict):
        return PromptLine(place, value)
    fields = {_name_of(key): given for key, given in value.items() if given is not None}
    key = next((key for key in _PROMPT_KEYS if key in fields), None)
    is_request = is_batch_line(fields) and isinstance(fields["body"], dict)
    if is_request or (key is None and fields.keys() & LINE_KEYS):
        return PromptLine(place, batch_line=fields)
    refuse = functools.partial(PromptLine, place, None, custom_id=(custom_id := fields.get("custom_id")))
    if key is None:
        return refuse(f"it has none of the keys {', '.join(_PROMPT_KEYS)}")
    if refused := sorted(name for name in fields.keys() & _REFUSED if fields[name]):
        return refuse(f"{refused[0]} is not supported here; a line in OpenAI's batch format takes it")
    if fields.get("n", 1) not in (1, "1"):
        return refuse("n must be 1, as a prompt has one file; --prompt_rounds repeats the prompts")
    parameters = {_ALIASES.get(name, name): fields[name] for name in fields if name in _PARAMETERS}
    images = {name: fields[name] for name in _IMAGE_KEYS if fields.get(name)}
    unread = tuple(name for name in fields if name not in (key, *_IMAGE_KEYS) and name not in _READ_OR_REFUSED)
    is_turns = key == "turns" and isinstance(fields[key], list) and fields[key]
    prompt = fields[key][0] if is_turns else fields[key]
    return PromptLine(place, prompt, None, parameters, unread, images, custom_id=custom_id)
