"""Finds what can be validated in a finished answer."""

import itertools
import json
import re

from baton.grammars.dialects import without_anchors
from baton.grammars.tree import Node

# Classes that Python would read as something else, and the flag under which a comment would swallow what is added.
_NOT_PYTHONS = re.compile(r"\[:|&&|--|~~|\(\?[a-zA-Z]*x")


def parts_to_validate(wanted: Node, answer: str) -> list[tuple[str, str]]:
    """Pairs of a schema and a value, both as JSON text. For other grammars there is no second opinion."""
    if wanted["type"] == "json_schema":
        return [(json.dumps(wanted["json_schema"]), answer)]
    if wanted["type"] == "regex" and not _NOT_PYTHONS.search(wanted["pattern"]):
        return [(json.dumps({"pattern": f"^(?:{without_anchors(wanted['pattern'])})\\z"}), json.dumps(answer))]
    tags = wanted.get("tags", [wanted] if wanted["type"] == "tag" else [])
    schemas = {tag["begin"]: tag["content"].get("json_schema") for tag in tags}
    begins = sorted(schemas)
    is_ambiguous = len(schemas) < len(tags) or any(b.startswith(a) for a, b in itertools.pairwise(begins))
    if not tags or is_ambiguous or "" in schemas or None in schemas.values():
        return []
    parts, position, opening = [], 0, re.compile("|".join(map(re.escape, begins)))
    while found := opening.search(answer, position):
        try:
            position = json.JSONDecoder().raw_decode(answer, found.end())[1]
        except (ValueError, RecursionError):
            break
        parts.append((json.dumps(schemas[found[0]]), answer[found.end() : position]))
    return parts
