"""Validates a finished answer against the schema as the client sent it, not as rewritten. Nothing is fetched."""

import contextlib
import functools
import json
import re
from collections.abc import Callable, Iterator
from decimal import Decimal
from fractions import Fraction
from typing import Any

import jsonschema
import referencing
from pydantic_core import SchemaError, SchemaValidator, core_schema

from baton.errors import first_line
from baton.grammars.dialects import regex_for_python
from baton.grammars.schema_form import flatten

_KEPT_VALIDATORS = 256


def violation(schema_text: str, answer: str) -> str | None:
    """Return what is wrong with the answer, or None if it is valid. An answer that cannot be validated fails."""
    try:
        # As decimals, so that 0.3 is a multiple of 0.1.
        instance = json.loads(answer, parse_float=_number, parse_int=_number)
    except RecursionError:
        return "it could not be validated, since it is nested too deeply"
    except ValueError as error:
        return f"it is not JSON: {error}"
    try:
        error_found = next(_validator(schema_text).iter_errors(instance), None)
    except Exception as error:  # the library raises whatever a strange schema or number makes it
        return f"it could not be validated: {first_line(error)}"
    return error_found and f"at {error_found.json_path[:200]}: {error_found.message[:300]}"


def _number(text: str) -> int | float | Decimal:
    try:
        value = Decimal(text)
    except ArithmeticError:
        return float(text)
    return int(value) if value.adjusted() < 1000 and value == value.to_integral_value() else value


@functools.lru_cache(_KEPT_VALIDATORS)
def _validator(schema_text: str) -> Any:
    schema = json.loads(json.dumps(flatten(json.loads(schema_text))), parse_float=_number)
    keywords = {
        "pattern": _pattern,
        "patternProperties": _pattern_properties,
        "additionalProperties": _additional_properties,
        "multipleOf": _multiple_of,
    }
    extended = jsonschema.validators.extend(jsonschema.Draft202012Validator, keywords)
    return extended(schema, registry=referencing.Registry())


def _pattern(validator: Any, pattern: str, instance: Any, schema: Any) -> Iterator[Exception]:
    if isinstance(instance, str) and not _matches(pattern, instance):
        yield jsonschema.ValidationError(f"{instance!r} does not match {pattern!r}")


def _pattern_properties(validator: Any, patterns: dict[str, Any], instance: Any, schema: Any) -> Iterator[Exception]:
    for name in instance if isinstance(instance, dict) else ():
        for pattern, inner in patterns.items():
            if _matches(pattern, name):
                yield from validator.descend(instance[name], inner, path=name)


def _additional_properties(validator: Any, inner: Any, instance: Any, schema: Any) -> Iterator[Exception]:
    listed, patterns = schema.get("properties", {}), schema.get("patternProperties", {})
    for name in instance if isinstance(instance, dict) else ():
        if name not in listed and not any(_matches(pattern, name) for pattern in patterns):
            yield from validator.descend(instance[name], inner, path=name)


def _multiple_of(validator: Any, step: Any, instance: Any, schema: Any) -> Iterator[Exception]:
    """Check `multipleOf` with fractions: jsonschema's own check fails on more digits than a Decimal holds."""
    if validator.is_type(instance, "number") and Fraction(instance) % Fraction(step):
        yield jsonschema.ValidationError(f"{instance} is not a multiple of {step}")


def _matches(pattern: str, text: str) -> bool:
    return any(search(text) for search in _searchers(pattern))


@functools.lru_cache(_KEPT_VALIDATORS)
def _searchers(pattern: str) -> list[Callable[[str], object]]:
    """Compile a pattern in each way that a back end may read it. Rust's engine comes first: it takes linear time.

    JSON Schema mixes ASCII and Unicode character classes, but a regex engine makes all of them one or the other.
    """
    searchers: list[Callable[[str], object]] = []
    with contextlib.suppress(SchemaError):
        searchers.append(SchemaValidator(core_schema.str_schema(pattern=pattern)).isinstance_python)
    with contextlib.suppress(re.error):
        searchers += [re.compile(regex_for_python(pattern), flags).search for flags in (re.ASCII, re.UNICODE)]
    if not searchers:
        raise ValueError(f"the pattern {pattern!r} is in no syntax that the validator reads")
    return searchers
