"""Normalizes a JSON schema of any draft: only the constraining keywords of draft 2020-12, and flat `$defs`."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import referencing
import referencing.exceptions
from referencing.jsonschema import DRAFT4, DRAFT6, DRAFT7, DRAFT202012

from baton.grammars.interface import GrammarError

Schema = Any  # a dict, or a boolean
REF_PREFIX = "#/$defs/"

# The keywords that hold one schema, a list of schemas, and a map of schemas.
_ONE = {"items", "additionalProperties", "not", "if", "then", "else", "contains", "propertyNames"}
_ONE |= {"unevaluatedItems", "unevaluatedProperties"}
_LIST = {"allOf", "anyOf", "oneOf", "prefixItems"}
_MAP = {"properties", "patternProperties", "dependentSchemas", "$defs"}
BOUNDS = ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum")
_COUNTS = [f"{end}{what}" for end in ("min", "max") for what in ("Length", "Items", "Properties", "Contains")]
_VALUE_TYPES: dict[str, Any] = {
    **dict.fromkeys(_ONE, object),
    **dict.fromkeys(_LIST, list),
    **dict.fromkeys(_MAP - {"$defs"}, dict),
    **dict.fromkeys(_COUNTS, int),
    **dict.fromkeys([*BOUNDS, "multipleOf"], int | float),
    **dict.fromkeys(["pattern", "format", "$dynamicRef", "$recursiveRef"], str),
    "type": str | list,
    "enum": list,
    "const": object,
    "required": list,
    "uniqueItems": bool,
}
TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")
JSON_TYPES = {
    type(None): "null",
    bool: "boolean",
    int: "number",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
_DRAFTS = {"draft-04": DRAFT4, "draft-06": DRAFT6, "draft-07": DRAFT7}


def flatten(schema: Schema, skips_faults: bool = False) -> Schema:
    """Return the normalized schema, without annotations, unknown keywords or unused definitions. Nothing is fetched.

    With `skips_faults`, malformed keywords and dangling references are dropped too, and raise no error.
    """
    if isinstance(schema, bool):
        return schema
    dialect = str(schema.get("$schema"))
    draft = next((draft for name, draft in _DRAFTS.items() if name in dialect), DRAFT202012)
    names: dict[int, str] = {}
    pending: list[tuple[str, Any, Any]] = []

    def convert(node: Any, resolver: Any) -> Schema:
        if isinstance(node, bool):
            return node
        if not isinstance(node, dict):
            if skips_faults:
                return True
            raise GrammarError(f"{str(node)[:100]!r} is not a schema; expected an object or a boolean")
        if isinstance(node.get("$id", ""), str) and isinstance(node.get("id", ""), str):
            with contextlib.suppress(ValueError):  # an id that is no URI names nothing
                resolver = resolver.in_subresource(draft.create_resource(node))
        modern = _as_draft_2020(_without_malformed(node) if skips_faults else node)
        converted = map_children(modern, lambda child: convert(child, resolver))
        if "$ref" in node:
            try:
                found = _look_up(resolver, node["$ref"])
            except GrammarError:
                if skips_faults:
                    return converted
                raise
            if id(found.contents) not in names:
                names[id(found.contents)] = f"d{len(names)}"
                pending.append((names[id(found.contents)], found.contents, found.resolver))
            reference = {"$ref": REF_PREFIX + names[id(found.contents)]}
            # Before 2019, a reference's siblings meant nothing.
            return reference if draft in _DRAFTS.values() else {**converted, **reference}
        return converted

    root = draft.create_resource(schema)
    if not isinstance(schema.get("$id", ""), str) or not isinstance(schema.get("id", ""), str):
        root = referencing.Resource.opaque(schema)
    converted, definitions = convert(schema, referencing.Registry().resolver_with_root(root)), {}
    while pending:
        name, node, resolver = pending.pop()
        definitions[name] = convert(node, resolver)
    return {**converted, "$defs": definitions} if definitions else converted


def map_children(node: dict[str, Any], change: Callable[[Schema], Schema]) -> dict[str, Any]:
    changed = dict(node)
    for key, value in node.items():
        if key in _ONE:
            changed[key] = change(value)
        elif key in _LIST:
            changed[key] = [change(child) for child in value]
        elif key in _MAP:
            changed[key] = {name: change(child) for name, child in value.items()}
    return changed


def subschemas(schema: Schema) -> Iterator[dict[str, Any]]:
    """Yield the schema and every schema nested in it, except the boolean ones."""
    if isinstance(schema, dict):
        yield schema
        children: list[Schema] = []
        map_children(schema, children.append)
        for child in children:
            yield from subschemas(child)


def named_types(node: dict[str, Any]) -> list[Any]:
    """Return a schema's `type` as a list, whether it is one name, a list or absent."""
    named = node.get("type", [])
    return [named] if isinstance(named, str) else named


def listed_values(node: dict[str, Any]) -> list[Any] | None:
    """Return the values that a schema's `const` or `enum` lists, or None if it has neither."""
    return [node["const"]] if "const" in node else node.get("enum")


def _look_up(resolver: Any, reference: Any) -> Any:
    try:
        return resolver.lookup(reference)
    except (referencing.exceptions.Unresolvable, AttributeError, TypeError, ValueError):
        raise GrammarError(f"$ref {str(reference)[:200]!r} is not within the schema, and nothing is fetched") from None


def _without_malformed(node: dict[str, Any]) -> dict[str, Any]:
    if isinstance(node.get("type"), str):  # Gemini's tools have their types in capitals
        node = {**node, "type": node["type"].lower()}
    kept = {}
    for key, value in node.items():
        with contextlib.suppress(GrammarError):
            _as_draft_2020({key: value})
            kept[key] = value
    return kept


def _as_draft_2020(given: dict[str, Any]) -> dict[str, Any]:
    node = dict(given)
    if isinstance(node.get("items"), list):
        node["prefixItems"], node["items"] = node["items"], node.get("additionalItems", True)
    for bound in ("minimum", "maximum"):
        exclusive = f"exclusive{bound.title()}"
        if isinstance(node.get(exclusive), bool) and node.pop(exclusive) and bound in node:  # draft 4's form
            node[exclusive] = node.pop(bound)
    for key in ("dependentSchemas", "dependencies", "dependentRequired"):
        if not isinstance(node.get(key, {}), dict):
            raise GrammarError(f"the value of {key!r} is of the wrong type")
    for key in ("dependencies", "dependentRequired"):
        for name, need in node.get(key, {}).items():
            dependent = {"required": need} if isinstance(need, list) else need
            node["dependentSchemas"] = {**node.get("dependentSchemas", {}), name: dependent}
    if isinstance(node.get("required"), bool):  # draft 3's, which later drafts do not read
        del node["required"]
    node = {key: value for key, value in node.items() if key in _VALUE_TYPES}
    for key, value in node.items():
        if _VALUE_TYPES[key] is int and isinstance(value, float) and value.is_integer():
            node[key] = int(value)
        elif not isinstance(value, _VALUE_TYPES[key]):
            raise GrammarError(f"the value of {key!r} is of the wrong type")
    if empty := [key for key in ("type", "enum", "anyOf", "oneOf") if node.get(key) == []]:
        raise GrammarError(f"nothing satisfies an empty {empty[0]!r}")
    for kind in named_types(node):
        if kind not in TYPES:
            raise GrammarError(f"{str(kind)[:100]!r} is not a JSON type")
    if not all(isinstance(name, str) for name in node.get("required", [])):
        raise GrammarError("'required' must list names")
    return node
