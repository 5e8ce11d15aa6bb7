"""Limits a schema to the keywords that xgrammar is known to enforce, because xgrammar silently skips the others."""

import re
from typing import Any

import jsonschema

from baton.grammars.dialects import regex_for_xgrammar
from baton.grammars.interface import GrammarError
from baton.grammars.schema_form import BOUNDS, Schema, map_children, named_types

_ENFORCED = {
    "object": ("properties", "required", "additionalProperties"),
    "array": ("items", "prefixItems", "minItems", "maxItems"),
    "string": ("pattern", "format", "minLength", "maxLength"),
    "number": BOUNDS,
    "integer": BOUNDS,
}
_KNOWN = {"type", "$defs", *(keyword for keywords in _ENFORCED.values() for keyword in keywords)}


def for_xgrammar(schema: Schema, lenient: bool) -> Schema:
    """Adapt a schema from `rewrite` to xgrammar. An unsupported keyword raises, or is dropped if `lenient` is set."""
    if isinstance(schema, bool):
        return schema

    def only(kept: set[str], why: str = "") -> dict[str, Any]:
        if (skipped := [key for key in node if key not in kept and key != "$defs"]) and not lenient:
            raise GrammarError(f"xgrammar does not enforce {skipped[0]!r}{why}")
        return {key: value for key, value in node.items() if key not in skipped}

    node = dict(schema)
    if lenient and "oneOf" in node:
        node.setdefault("anyOf", node.pop("oneOf"))
    if node.keys() & {"enum", "const"} and "$ref" not in str(node):
        values = [node.pop("const")] if "const" in node else node.pop("enum")
        try:
            node = {"enum": list(filter(jsonschema.Draft202012Validator(node).is_valid, values))}
        except (re.error, ArithmeticError) as error:
            raise GrammarError(f"the keywords beside an 'enum' or 'const' cannot be applied: {error}") from None
        if not node["enum"]:
            raise GrammarError("no value of an 'enum' or 'const' satisfies the keywords beside it")
    elif alone := next((key for key in ("$ref", "anyOf") if key in node), None):
        node = only({alone}, f" beside {alone!r}")
    elif len(node.get("allOf", [])) == 1 and node.keys() <= {"allOf", "$defs"}:
        node["anyOf"] = node.pop("allOf")
    else:
        node = only(_KNOWN)
        if "pattern" in node:
            try:
                node["pattern"] = regex_for_xgrammar(node["pattern"]) or "^$"
            except GrammarError:
                if not lenient:
                    raise
                del node["pattern"]
        if first := next((key for key in ("format", "pattern") if key in node), None):
            node = only(_KNOWN - set(_ENFORCED["string"]) | {first}, f" beside {first!r}")
        node = _with_explicit_defaults(node)
    return map_children(node, lambda child: for_xgrammar(child, lenient))


def for_gemma_style(schema: Schema, lenient: bool) -> Schema:
    """Sort the keys, as Gemma's template does. In this style xgrammar skips a string's length."""
    if isinstance(schema, bool):
        return schema
    if (lengths := schema.keys() & {"minLength", "maxLength"}) and not lenient:
        raise GrammarError(f"this model's tool format cannot enforce {min(lengths)!r}")
    node = {key: value for key, value in schema.items() if key not in lengths}
    if "properties" in node:
        names = sorted((name for name in node["properties"] if ":" not in name), key=str.lower)
        if len(names) < len(node["properties"]) and not lenient:
            raise GrammarError("this model's tool format cannot write a property whose name has a colon")
        node["properties"] = {name: node["properties"][name] for name in names}
        node["required"] = [name for name in node.get("required", []) if ":" not in name]
    return map_children(node, lambda child: for_gemma_style(child, lenient))


def _with_explicit_defaults(node: dict[str, Any]) -> dict[str, Any]:
    """Make types and defaults explicit: xgrammar needs a keyword's `type`, and assumes `false` in place of `true`."""
    if implied := next((kind for kind, keywords in _ENFORCED.items() if node.keys() & set(keywords)), None):
        node.setdefault("type", implied)
    types = named_types(node)
    if "object" in types:
        properties, others = node.get("properties", {}), node.get("additionalProperties", True)
        properties = {**properties, **{name: others for name in node.get("required", []) if name not in properties}}
        if any(properties[name] is False for name in node.get("required", [])):
            raise GrammarError("a 'required' property is not allowed by its schema")
        # xgrammar would allow an additional property to have any name, even one that is listed with another type.
        node["additionalProperties"] = False if properties else others
        node["properties"] = {name: inner for name, inner in properties.items() if inner is not False}
    if "array" in types:
        node.setdefault("items", True)
    return node
