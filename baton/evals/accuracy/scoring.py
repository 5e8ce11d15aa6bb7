"""A sample's marks, from what a model wrote or how likely it found each choice."""

import json
import re
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

import jsonschema
import referencing

from baton.errors import first_line
from baton.evals.accuracy.samples import Cloze, Lettered, Written
from baton.rows import parse_json

Marks = dict[str, float]
_NUMBER = r"-?\$?\d[\d,]*(?:\.\d+)?"


def gsm8k_answer(text: str) -> str | None:
    found = re.search(rf"#### ?({_NUMBER})", text)
    return found and last_number(found[1])


def last_number(text: str) -> str | None:
    """The last number in a text, normalized so that $1,200.00 equals 1200."""
    numbers = re.findall(_NUMBER, text)
    return f"{Decimal(re.sub('[$,]', '', numbers[-1])).normalize():f}" if numbers else None


def schema_problem(schema: dict[str, Any]) -> str | None:
    try:
        jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator).check_schema(schema)
    except (jsonschema.SchemaError, TypeError, AttributeError, RecursionError) as error:
        return first_line(error)
    return None


def mark_written(sample: Written, text: str) -> Marks:
    if sample.schema is not None:
        return _mark_json(sample.schema, sample.answers, text)
    if not sample.answers:
        return {}
    if sample.match in ("gsm8k", "number"):
        wanted = [last_number(answer) for answer in sample.answers]
        is_last = last_number(text) in wanted
        if sample.match == "number":
            return {"accuracy": is_last}
        return {"accuracy": gsm8k_answer(text) in wanted, "by_last_number": is_last}
    said, answers = _plain(text), [_plain(answer) for answer in sample.answers]
    return {"accuracy": said in answers if sample.match == "exact" else any(answer in said for answer in answers)}


def mark_cloze(sample: Cloze, logprobs: Sequence[float]) -> Marks:
    """Marks a cloze sample from each choice's summed log-probability."""
    per_character = [total / max(1, len(choice)) for total, choice in zip(logprobs, sample.choices, strict=True)]
    scores = {"accuracy": per_character, "unnormalised": logprobs}
    return {name: each.index(max(each)) == sample.right for name, each in scores.items()}


def mark_lettered(sample: Lettered, likeliest: dict[str, float]) -> Marks:
    """Marks a lettered sample from the likeliest next tokens. If no letter is among them, the answer is wrong."""
    letters = {token: logprob for token, logprob in likeliest.items() if token.strip() in sample.choices}
    return {"accuracy": max(letters, key=letters.__getitem__, default="").strip() == sample.choices[sample.right]}


def mark_document(text: str, logprobs: Sequence[float]) -> Marks:
    return {"loss": -sum(logprobs), "tokens": len(logprobs), "words": len(text.split())}


def _mark_json(schema: dict[str, Any], references: Sequence[str], text: str) -> Marks:
    """Marks a JSON answer against its schema and references. With no reference, any valid answer is right."""
    try:
        answer = parse_json(text, "the answer")
        validator = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
        is_valid = validator(schema, registry=referencing.Registry()).is_valid(answer)  # an empty one fetches nothing
    except Exception:  # not JSON, or a schema that cannot be applied, which the library reports in many ways
        return {"accuracy": False, "schema_valid": False}
    one_of = {"enum": list(map(json.loads, references))} if references else {}  # to Python's ==, true is 1
    is_equal = jsonschema.Draft202012Validator(one_of).is_valid(answer)
    return {"accuracy": is_valid and is_equal, "schema_valid": is_valid}


def _plain(text: str) -> str:
    return " ".join(text.casefold().split()).removesuffix(".")
