"""Grammars as plain data: the part of xgrammar's structural-tag format that both back ends can enforce."""

from collections.abc import Callable, Iterator
from dataclasses import astuple
from typing import Any

from baton.text.arguments import ArgumentSyntax, GemmaArguments, TaggedArguments

Node = dict[str, Any]

# The fields of each kind of node, with their types. Those with a default may be left out.
_FIELDS: dict[str, dict[str, Any]] = {
    "const_string": {"value": str},
    "regex": {"pattern": str},
    "grammar": {"grammar": str},
    "json_schema": {"json_schema": dict | bool},
    "any_text": {},
    "sequence": {"elements": list},
    "or": {"elements": list},
    "tag": {"begin": str, "content": dict, "end": str},
    "triggered_tags": {
        "triggers": list,
        "tags": list,
        "excludes": list,
        "at_least_one": bool,
        "stop_after_first": bool,
    },
    "tags_with_separator": {"tags": list, "separator": str, "at_least_one": bool, "stop_after_first": bool},
}
_DEFAULTS = {"at_least_one": False, "stop_after_first": False, "excludes": []}


def literal(text: str) -> Node:
    return {"type": "const_string", "value": text}


def regex(pattern: str) -> Node:
    return {"type": "regex", "pattern": pattern}


def closed_regex(pattern: str) -> Node:
    """Return a regex of which no match is the start of another, so that a greedy lexer finds its end."""
    return {**regex(pattern), "is_closed": True}


def lazy_regex(pattern: str) -> Node:
    """Return a tag's content that stops at the first `end` after a match. Only llguidance enforces it."""
    return {**regex(pattern), "is_lazy": True}


def regex_without(pattern: str, character: str) -> Node:
    """Return a tag's content: the matches that lack a character. Only llguidance enforces it."""
    return {**regex(pattern), "banned": character}


def json_of(schema: Any) -> Node:
    return {"type": "json_schema", "json_schema": schema}


def arguments_of(tool: str, schema: Any, is_strict: bool, syntax: ArgumentSyntax) -> Node:
    """Return the node for a tool's arguments. If not strict, only the enforceable part of the schema applies."""
    node = {**json_of(schema), "tool": tool, "strict": is_strict}
    if isinstance(syntax, TaggedArguments):
        return {**node, "tagged": astuple(syntax)}
    return {**node, "style": "gemma"} if isinstance(syntax, GemmaArguments) else node


def sequence(*elements: Node) -> Node:
    return {"type": "sequence", "elements": list(elements)}


def either(*elements: Node) -> Node:
    return {"type": "or", "elements": list(elements)}


def unforced(calls: Node, answer: Node) -> Node:
    """Return a choice in which the mask never forces `calls`; see `unforced_calls.py`."""
    return {**either(calls, answer), "is_unforced": True}


def optional(node: Node) -> Node:
    return either(node, literal(""))


def repeated(node: Node, separator: str = "") -> Node:
    """Return one or more of `node`. A client's tree cannot have this kind."""
    return {"type": "repeated", "content": node, "separator": separator}


def tag(begin: str, content: Node, end: str) -> Node:
    return {"type": "tag", "begin": begin, "content": content, "end": end}


def checked(node: Any, default_type: str | None = None) -> Node:
    """Validate a client's tree and fill in its defaults. Raise a ValueError that says what is wrong."""
    kind = node.get("type", default_type) if isinstance(node, dict) else None
    if not isinstance(kind, str) or kind not in _FIELDS or default_type not in (None, kind):
        supported = default_type or ", ".join(_FIELDS)
        raise ValueError(f"the type {str(kind)[:100]!r} is not supported here; supported: {supported}")
    fields = _FIELDS[kind]
    if extra := [key for key, value in node.items() if key not in (*fields, "type") and value not in (None, [])]:
        raise ValueError(f"{extra[0][:100]!r} is not supported in a {kind}")
    node = {"type": kind, **{key: node.get(key, _DEFAULTS.get(key)) for key in fields}}
    for key, wanted in fields.items():
        if not isinstance(node[key], wanted) or (node[key] == [] and key != "excludes"):
            raise ValueError(f"a {kind}'s {key!r} is missing, empty or of the wrong type")
    node = _map_children(node, lambda child: checked(child, "tag" if "tags" in node else None))
    if kind == "triggered_tags":
        if not all(isinstance(trigger, str) and trigger for trigger in node["triggers"] + node["excludes"]):
            raise ValueError("each trigger and each of the excludes must be text")
        for begin in (each["begin"] for each in node["tags"]):
            if sum(begin.startswith(trigger) for trigger in node["triggers"]) != 1:
                raise ValueError(f"the begin {begin[:100]!r} must start with exactly one of the triggers")
        node["triggers"] = [t for t in node["triggers"] if any(each["begin"].startswith(t) for each in node["tags"])]
    return node


def walk(node: Node) -> Iterator[Node]:
    yield node
    for child in [*node.get("elements", []), *node.get("tags", []), *([node["content"]] if "content" in node else [])]:
        yield from walk(child)


def map_nodes(node: Node, kind: str, change: Callable[[Node], Node]) -> Node:
    """Return a copy of the tree, with `change` applied to each node of type `kind`, from the leaves up."""
    node = _map_children(node, lambda child: map_nodes(child, kind, change))
    return change(node) if node["type"] == kind else node


def _map_children(node: Node, change: Callable[[Any], Node]) -> Node:
    lists: Node = {key: [change(child) for child in node[key]] for key in ("elements", "tags") if key in node}
    return {**node, **lists, **({"content": change(node["content"])} if "content" in node else {})}
