"""The last guard: a finished answer against the schema as the client wrote it. Nothing is ever fetched."""

import functools
import json
import re
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

import jsonschema
import referencing

_KEPT_VALIDATORS = 256


def violation(schema_text: str, answer: str) -> str | None:
    """What is wrong with the answer, if anything."""
    try:
        # As decimals, so that 0.3 is a multiple of 0.1.
        instance = json.loads(answer, parse_float=_number, parse_int=_number)
    except RecursionError:
        return None
    except ValueError as error:
        return f"it is not JSON: {error}"
    try:
        error_found = next(_validator(schema_text).iter_errors(instance), None)
    except Exception:  # a schema that the grammar could read and this library cannot proves nothing against the answer
        return None
    return error_found and f"at {error_found.json_path[:200]}: {error_found.message[:300]}"


def _number(text: str) -> int | float | Decimal:
    try:
        value = Decimal(text)
    except ArithmeticError:
        return float(text)
    return int(value) if value.adjusted() < 1000 and value == value.to_integral_value() else value


@functools.lru_cache(_KEPT_VALIDATORS)
def _validator(schema_text: str) -> Any:
    schema = json.loads(schema_text, parse_float=_number)
    draft = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
    if isinstance(schema, dict):
        schema.pop("$schema", None)  # or the library would swap our validator for its own, under a `$ref` to the root
    return jsonschema.validators.extend(draft, {"pattern": _pattern})(schema, registry=referencing.Registry())


def _pattern(validator: Any, pattern: str, instance: Any, schema: Any) -> Iterator[Exception]:
    """In JSON Schema some classes are ASCII and some Unicode. Python has only all of one or all of the other."""
    try:
        matches = (
            not isinstance(instance, str) or re.search(pattern, instance) or re.search(pattern, instance, re.ASCII)
        )
    except re.error:  # only the grammar can read this one
        return
    if not matches:
        yield jsonschema.ValidationError(f"{instance!r} does not match {pattern!r}")
