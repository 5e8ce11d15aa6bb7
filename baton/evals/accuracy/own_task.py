"""A task from the user's own JSONL or CSV file."""

import json
import re
import typing
from dataclasses import replace
from pathlib import Path
from typing import Any

from baton.evals.accuracy.samples import GRAMMAR_BACKENDS, Cloze, Match, Prompt, Sample, Task, Written
from baton.evals.accuracy.scoring import last_number, schema_problem
from baton.rows import DataRow, is_table, parse_json, read_csv, read_jsonl

_DEFAULT_MAX_TOKENS, _MOST_TOKENS = 128, 1 << 20
_PROMPT_KEYS = ("prompt", "messages", "question", "input")
_ANSWER_KEYS = ("answer", "target", "reference")
_SAMPLING_KEYS = ("max_tokens", "seed", "temperature", "top_p", "stop")
_KEYS = {*_PROMPT_KEYS, *_ANSWER_KEYS, *_SAMPLING_KEYS, "id", "match", "choices", "schema"}
_MOST_NAMED_KEYS = 20


def read_task(path: Path) -> Task:
    rows = list(map(_from_cells, read_csv(path, _PROMPT_KEYS, _KEYS))) if is_table(path) else read_jsonl(path, _KEYS)
    samples: dict[str, Sample] = {}
    for number, row in enumerate(rows):
        name, sample = str(row.fields.get("id", number)), _sample(row)
        variants = {name: sample}
        if isinstance(sample, Written) and sample.schema is not None:
            variants = {f"{name}/{each}": replace(sample, grammar_backend=each) for each in GRAMMAR_BACKENDS}
        if variants.keys() & samples.keys():
            row.refuse(f"an earlier row has the id {name!r} too")
        samples |= variants
    guesses = [100 / len(each.choices) if isinstance(each, Cloze) else 0 for each in samples.values()]
    task = Task(path.stem, samples, ("accuracy", "schema_valid"), chance=sum(guesses) / len(guesses))
    notes = [] if task.is_scored else [f"not scored: no row has any of {', '.join(_ANSWER_KEYS)}"]
    if unread := sorted({key[:40] for row in rows for key in row.fields} - _KEYS):
        notes.append(f"these keys have no effect: {', '.join(unread[:_MOST_NAMED_KEYS])}")
    return replace(task, note="; ".join(notes) or None)


def _from_cells(row: DataRow) -> DataRow:
    """A table's row as if it were JSONL. An empty cell is an absent key, and a list is written as JSON."""
    fields = {key: cell for key, cell in row.fields.items() if cell.strip() or (cell and key == "stop")}
    lists = {key: json_field(row, key) for key in ("messages", "choices") if key in fields}
    if "stop" in fields:  # a lone line break is hard to type into a spreadsheet
        fields["stop"] = fields["stop"].replace("\\n", "\n")
    for key in fields.keys() & _ANSWER_KEYS if "choices" in fields else ():
        if re.fullmatch(r'0|[1-9][0-9]{0,8}|"[0-9]+"', fields[key]):  # a number, or a choice in quotes
            fields[key] = json_field(row, key)
    return replace(row, fields=fields | lists)


def prompt_of(row: DataRow, key: str) -> Prompt:
    given = row.get(key, str | list, "text or a list of messages")
    if not given:
        row.refuse(f"{key} is empty")
    if isinstance(given, str):
        return Prompt(given)
    if not all(isinstance(message, dict) and {"role", "content"} <= message.keys() for message in given):
        row.refuse(f"each message in {key} should have a role and a content")
    return Prompt(conversation=given)


def json_field(row: DataRow, key: str) -> Any:
    """A field that holds JSON, either as a value or as text to parse."""
    given = row.get(key, object, "JSON")
    return parse_json(given, f"{row.place}: {key}") if isinstance(given, str) else given


def schema_of(row: DataRow) -> dict[str, Any]:
    if not isinstance(schema := json_field(row, "schema"), dict):
        row.refuse("schema should be a JSON object")
    return schema


def _sample(row: DataRow) -> Sample:
    prompt_key = next((key for key in _PROMPT_KEYS if key in row.fields), None)
    if not prompt_key:
        row.refuse(f"it has none of the keys {', '.join(_PROMPT_KEYS)}")
    prompt = prompt_of(row, prompt_key)
    answer_key = next((key for key in _ANSWER_KEYS if key in row.fields), None)
    if "choices" in row.fields:
        return _cloze(row, prompt, answer_key or "answer")
    if "schema" in row.fields:
        if problem := schema_problem(schema := schema_of(row)):
            row.refuse(f"schema is not valid: {problem}")
        references = (json.dumps(json_field(row, answer_key)),) if answer_key else ()
        return Written(prompt, references, sampling=_sampling(row), schema=schema)
    match = row.text("match").strip().lower() if "match" in row.fields else "exact"
    if match not in typing.get_args(Match):
        row.refuse(f"match should be one of {', '.join(typing.get_args(Match))}, not {match[:40]!r}")
    answers = _texts(row, answer_key) if answer_key else ()
    if match in ("number", "gsm8k") and None in map(last_number, answers):
        row.refuse(f"{answer_key} should hold a number")
    return Written(prompt, answers, typing.cast(Match, match), _sampling(row))


def _cloze(row: DataRow, prompt: Prompt, answer_key: str) -> Cloze:
    if len(choices := _texts(row, "choices")) < 2:
        row.refuse("choices should be a list of at least two texts")
    answer = row.get(answer_key, str | int, "one of the choices, or its index")
    places = [place for place, each in enumerate(row.fields["choices"]) if each in (answer, str(answer))]
    if isinstance(answer, int) and places:  # the choices are numbers too
        place = places[0]
        if not isinstance(answer, bool) and answer != place and 0 <= answer < len(choices):
            row.refuse(f"{answer_key} {answer} could be a choice or an index; write the right choice in quotes")
        answer = choices[place]
    right = choices.index(answer) if answer in choices else row.count(answer_key, 0, len(choices) - 1)
    return Cloze(prompt, choices, right)


def _texts(row: DataRow, key: str) -> tuple[str, ...]:
    values = given if isinstance(given := row.fields[key], list) else [given]
    if not values or not all(isinstance(value, str | int | float) and value != "" for value in values):
        row.refuse(f"{key} should be text or a list of texts, none of them empty")
    return tuple(map(str, values))


def _sampling(row: DataRow) -> dict[str, Any]:
    sampling: dict[str, Any] = {"max_tokens": _DEFAULT_MAX_TOKENS}
    for key, least, most in (("max_tokens", 1, _MOST_TOKENS), ("seed", 0, 2**53)):
        if key in row.fields:
            sampling[key] = row.count(key, least, most)
    for key, most in (("temperature", 100), ("top_p", 1)):
        if key in row.fields:
            sampling[key] = row.number(key, 0, most)
    if "stop" in row.fields:
        sampling["stop"] = list(_texts(row, "stop"))
    return sampling
