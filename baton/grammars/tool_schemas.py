"""Finds how much of a tool's schema a back end can enforce."""

from collections.abc import Callable
from typing import Any

from baton.grammars.interface import GrammarError
from baton.grammars.schema_form import Schema, flatten, subschemas

# (schema, lenient) -> the reason why a back end cannot compile the schema, or None if it can.
FindProblem = Callable[[Schema, bool], str | None]


def explain(schema: Schema, problem: str, find_problem: FindProblem) -> str:
    """Return `problem`, or a message that names the keyword if a regex is at fault: a back end does not name it."""
    try:
        nodes = list(subschemas(flatten(schema)))
    except GrammarError:
        return problem
    for node in nodes:
        for keyword, pattern, why in _unreadable_patterns(node, find_problem):
            return f"its {keyword!r} {pattern[:200]!r} is not supported: {why}"
    return problem


def relaxed(schema: Schema, find_problem: FindProblem) -> Schema:
    """Return as much of a tool's object schema as the back end compiles in lenient mode."""
    flat = flatten(schema, skips_faults=True)
    for node in subschemas(flat):
        for keyword in {keyword for keyword, *_ in _unreadable_patterns(node, find_problem)}:
            del node[keyword]
            if keyword == "patternProperties":
                node.pop("additionalProperties", None)  # or it would ban the properties that those patterns allowed
    if not find_problem(flat, True):
        return flat
    definitions = {"$defs": flat["$defs"]} if "$defs" in flat else {}
    properties = {
        name: True if find_problem({**_with_only(inner), **definitions}, True) else inner
        for name, inner in flat.get("properties", {}).items()
    }
    outline = {"type": "object", "properties": properties, "required": flat.get("required", [])}
    if not find_problem({**outline, **definitions}, True):
        return {**outline, **definitions}
    return {**outline, "properties": dict.fromkeys(properties, True)}


def _unreadable_patterns(node: dict[str, Any], find_problem: FindProblem) -> list[tuple[str, str, str]]:
    """Return (keyword, regex, error) for each regex of this node that the back end refuses."""
    patterns = [("patternProperties", pattern) for pattern in node.get("patternProperties", {})]
    if "pattern" in node:
        patterns.append(("pattern", node["pattern"]))
    return [
        (keyword, pattern, why)
        for keyword, pattern in patterns
        if (why := find_problem(_with_only({"type": "string", "pattern": pattern}), False))
    ]


def _with_only(parameter: Schema) -> dict[str, Any]:
    return {"type": "object", "properties": {"a": parameter}, "required": ["a"], "additionalProperties": False}
