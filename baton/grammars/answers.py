"""Finds the parts of a finished answer that a JSON Schema validator can check."""

import itertools
import json
import re

from baton.grammars.dialects import without_anchors
from baton.grammars.tree import Node

# Rust character classes that Python misreads, and the `x` flag, under which a comment could swallow an added anchor.
_RUST_ONLY_SYNTAX = re.compile(r"\[:|&&|--|~~|\(\?[a-zA-Z]*x")


def parts_to_validate(wanted: Node, answer: str) -> list[tuple[str, str]]:
    """Return (schema, value) pairs, as JSON text. EBNF and nested tags give none: only their grammar checks them."""
    if wanted["type"] == "json_schema":
        return [(json.dumps(wanted["json_schema"]), answer)]
    if wanted["type"] == "regex" and not _RUST_ONLY_SYNTAX.search(wanted["pattern"]):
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
