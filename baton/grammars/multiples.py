"""Works out `multipleOf` between bounds in exact arithmetic.

llguidance divides the bounds as floats, and can miss the multiple at either end. A narrow range may then have none.
"""

import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any

from baton.grammars.schema_form import BOUNDS, TYPES, named_types

_MAX_LISTED = 100
# Rounds a bound, measured in steps, to the nearest whole step that the bound allows.
_INWARD: dict[str, Callable[[Fraction], int]] = {
    "minimum": math.ceil,
    "exclusiveMinimum": lambda steps: math.floor(steps) + 1,
    "maximum": math.floor,
    "exclusiveMaximum": lambda steps: math.ceil(steps) - 1,
}
_NUMERIC = {"multipleOf", *BOUNDS}
_MERGEABLE = {*_NUMERIC, "type", "allOf", "$ref", "$defs"}


def with_exact_multiples(node: dict[str, Any], inner: list[dict[str, Any]]) -> dict[str, Any]:
    """Return `node` with `multipleOf` replaced by an `enum`, if the multiples are few and a bound or step is a float.

    `inner` holds the schemas that the node's `allOf` and `$ref` lead to. They are merged if they only limit numbers.
    """
    parts = [node, *inner]
    links = sum(len(part.get("allOf", [])) + ("$ref" in part) for part in parts)
    if links == len(inner) and all(part.keys() <= _MERGEABLE for part in inner):
        rest = {key: value for key, value in node.items() if key not in _MERGEABLE}
    else:
        parts, rest = [node], {key: value for key, value in node.items() if key not in (*_NUMERIC, "type", "$defs")}
    given = [(key, part[key]) for part in parts for key in sorted(_NUMERIC & part.keys())]
    steps = [_exact(value) for key, value in given if key == "multipleOf"]
    if not steps or min(steps) <= 0 or not any(isinstance(value, float) for _, value in given):
        return node
    types = set(TYPES).intersection(*map(_types_of, parts))
    if "number" not in types:
        steps.append(Fraction(1))
    step = Fraction(math.lcm(*(each.numerator for each in steps)), math.gcd(*(each.denominator for each in steps)))
    first = max((_INWARD[key](_exact(value) / step) for key, value in given if key in BOUNDS[:2]), default=-math.inf)
    last = min((_INWARD[key](_exact(value) / step) for key, value in given if key in BOUNDS[2:]), default=math.inf)

    def fits(value: Any) -> bool:
        return type(value) not in (int, float) or (_exact(value) % step == 0 and first <= _exact(value) / step <= last)

    branches = []
    if listed := [rest.pop("const")] if "const" in rest and "enum" not in rest else rest.pop("enum", None):
        branches.append({**rest, "type": sorted(types), "enum": list(filter(fits, listed))})
    elif "integer" in types and 0 <= last - first < _MAX_LISTED:
        branches.append({**rest, "enum": [_as_number(count * step) for count in range(int(first), int(last) + 1)]})
        if others := types - {"number", "integer"}:
            branches.append({**rest, "type": sorted(others)})
    if not (branches and branches[0]["enum"]):
        return node
    definitions = {"$defs": node["$defs"]} if "$defs" in node else {}
    return {**(branches[0] if len(branches) == 1 else {"anyOf": branches}), **definitions}


def _types_of(part: dict[str, Any]) -> set[str]:
    types = set(named_types(part) or TYPES)
    return types | {"integer"} if "number" in types else types


def _exact(value: float) -> Fraction:
    return Fraction(repr(value) if isinstance(value, float) else value)


def _as_number(value: Fraction) -> int | float:
    return value.numerator if value.denominator == 1 else float(value)
