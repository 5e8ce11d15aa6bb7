"""Works out `multipleOf` between bounds in exact arithmetic.

llguidance divides them as floats, and can miss the multiple at either end. In a narrow range that leaves it none.
"""

import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any

from baton.grammars.schema_form import named_types

_MOST_LISTED = 100
# From a bound, counted in steps, to the nearest whole step that it admits.
_INWARD: dict[str, Callable[[Fraction], int]] = {
    "minimum": math.ceil,
    "exclusiveMinimum": lambda steps: math.floor(steps) + 1,
    "maximum": math.floor,
    "exclusiveMaximum": lambda steps: math.ceil(steps) - 1,
}
_BOUNDS = tuple(_INWARD)


def with_exact_multiples(node: dict[str, Any]) -> dict[str, Any]:
    """The same schema, with its multiples listed if they are few and any of its numbers is a float."""
    given, types = {key: node[key] for key in ("multipleOf", *_BOUNDS) if key in node}, set(named_types(node))
    if given.get("multipleOf", 0) <= 0 or not any(isinstance(value, float) for value in given.values()):
        return node
    if types - {"null"} not in ({"number"}, {"integer"}, {"number", "integer"}) or node.keys() & {"enum", "const"}:
        return node
    exact = {key: Fraction(repr(value) if isinstance(value, float) else value) for key, value in given.items()}
    step = exact.pop("multipleOf")
    if "number" not in types:
        step = Fraction(step.numerator)  # its least whole multiple
    steps = {key: _INWARD[key](bound / step) for key, bound in exact.items()}
    first = max((steps[key] for key in _BOUNDS[:2] if key in steps), default=None)
    last = min((steps[key] for key in _BOUNDS[2:] if key in steps), default=None)
    if first is None or last is None or not 0 <= last - first < _MOST_LISTED:
        return node
    values: list[Any] = [_as_number(count * step) for count in range(first, last + 1)]
    if "null" in types:
        values.append(None)
    return {**{key: value for key, value in node.items() if key not in given}, "enum": values}


def _as_number(value: Fraction) -> int | float:
    return value.numerator if value.denominator == 1 else float(value)
