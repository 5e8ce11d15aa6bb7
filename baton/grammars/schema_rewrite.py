"""Rewrites a schema into keywords that a grammar can enforce.

A rewrite may admit fewer answers than the schema did, never more: whatever is generated is valid under the original.
"""

import re
from typing import Any

from baton.grammars.multiples import with_exact_multiples
from baton.grammars.schema_form import (
    JSON_TYPES,
    REF_PREFIX,
    Schema,
    flatten,
    listed_values,
    map_children,
    named_types,
    subschemas,
)

FORMATS = {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"}
_DAY = "(0[13578]|1[02])-(0[1-9]|[12][0-9]|3[01])|(0[469]|11)-(0[1-9]|[12][0-9]|30)|02-(0[1-9]|1[0-9]|2[0-8])"
_LEAP_YEAR = "[1-9][0-9](0[48]|[2468][048]|[13579][26])|([2468][048]|[13579][26])00"
_DATE = f"([1-9][0-9]{{3}}-({_DAY})|({_LEAP_YEAR})-02-29)"
_TIME = "([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9]([.][0-9]{1,9})?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
# Both back ends admit days and seconds that do not exist.
_FORMAT_PATTERNS = {"date": f"^{_DATE}$", "time": f"^{_TIME}$", "date-time": f"^{_DATE}T{_TIME}$"}
_COMBINATORS = {"allOf", "anyOf", "oneOf", "$ref"}
# Lookaround, back references and word boundaries: no back end has them.
_IRREGULAR = re.compile(r"(?<!\\)(?:\\\\)*(?:\(\?<?[=!]|\\[1-9bBk])")
_NEGATING = {"not", "if", "oneOf", "contains"}  # narrowing what stands under these would admit more
_MAX_DEPENDENCIES = 6  # each doubles the grammar
_MAX_BRANCHES = 200
_MAX_PROOF_DEPTH = 6


def rewrite(schema: Schema, lenient: bool) -> Schema:
    flat = flatten(schema)
    if isinstance(flat, bool):
        return flat
    rewritten = _SchemaRewriter(flat.get("$defs", {}), lenient).node(flat)
    nodes = list(subschemas(rewritten))
    if not any(node.keys() & {"allOf", *_NEGATING} or _is_merged(node) for node in nodes):
        for node in nodes:
            _forbid_extra_properties(node)
    return rewritten


def _is_merged(node: dict[str, Any]) -> bool:
    return bool(node.keys() & _COMBINATORS) and len(node.keys() - {"$defs"}) > 1


def _forbid_extra_properties(node: dict[str, Any]) -> None:
    """Forbid properties that an object's schema does not name, unless the schema explicitly allows more."""
    if node.get("properties") and not node.keys() & {"additionalProperties", "patternProperties", "minProperties"}:
        unlisted = {name: True for name in node.get("required", []) if name not in node["properties"]}
        node["properties"] = node["properties"] | unlisted
        node["additionalProperties"] = False


class _SchemaRewriter:
    def __init__(self, definitions: dict[str, Schema], lenient: bool) -> None:
        self._definitions = definitions
        self._lenient = lenient

    def node(self, given: Schema) -> Schema:
        if isinstance(given, bool):
            return given
        node = with_exact_multiples(map_children(given, self.node), self._parts(given)[1:])
        if node.get("format") not in FORMATS:  # a format is only an annotation, unless it is known
            node.pop("format", None)
        if node.get("format") in _FORMAT_PATTERNS and not node.keys() & {"pattern", "enum", "const"}:
            node["pattern"] = _FORMAT_PATTERNS[node.pop("format")]
        if not node.get("uniqueItems") or node.get("maxItems", 2) <= 1:
            node.pop("uniqueItems", None)
        if node.get("propertyNames") in (True, {}, {"type": "string"}):
            del node["propertyNames"]
        if self._lenient and _IRREGULAR.search(node.get("pattern", "")):
            del node["pattern"]
        if self._lenient and node.get("properties", {}).keys() - set(node.get("required", [])):
            node = {key: value for key, value in node.items() if key not in ("minProperties", "maxProperties")}
        also = []
        if len(dependencies := node.get("dependentSchemas", {})) <= _MAX_DEPENDENCIES:
            node.pop("dependentSchemas", None)
            also += [{"anyOf": [_without(name), need]} for name, need in dependencies.items()]
        if isinstance(banned := given.get("not"), dict) and banned.get("required") and node.get("type") == "object":
            del node["not"]
            also.append({"anyOf": [_without(name) for name in banned["required"]]})
        if "oneOf" in node and (branches := self._made_disjoint(given, node["oneOf"])):
            del node["oneOf"]
            if "anyOf" in node:
                also.append({"anyOf": branches})
            else:
                node["anyOf"] = branches
        return {**node, "allOf": [*node.get("allOf", []), *also]} if also else node

    def _made_disjoint(self, parent: dict[str, Any], rewritten: list[Schema]) -> list[Schema] | None:
        """Make a `oneOf`'s branches disjoint by banning a property that an overlapping one needs, or return None."""
        if len(rewritten) > _MAX_BRANCHES:
            return None
        context = {key: value for key, value in parent.items() if key != "oneOf"}
        originals = [self._parts(branch) for branch in parent["oneOf"]]
        branches = []
        for index, branch in enumerate(rewritten):
            own, absent = [*originals[index], *self._parts(context)], []
            for other in originals[:index] + originals[index + 1 :]:
                if not self._excludes(own, other, _MAX_PROOF_DEPTH):
                    spare = [name for name in _required(other) if name not in _required(own)]
                    if not spare or "object" not in _types(own):
                        return None
                    absent.append(_without(spare[0]))
                    own += [absent[-1], {"type": "object"}]
            branches.append({"type": "object", "allOf": [branch, *absent]} if absent else branch)
        return branches

    def _parts(self, schema: Schema, depth: int = _MAX_PROOF_DEPTH) -> list[dict[str, Any]]:
        """Return `schema` and those that its `allOf` and `$ref` lead to. Every instance satisfies all of them."""
        if isinstance(schema, bool):
            return [] if schema else [{"type": []}]
        inner = [*schema.get("allOf", [])]
        if "$ref" in schema:
            inner.append(self._definitions[schema["$ref"].removeprefix(REF_PREFIX)])
        return [schema, *(part for each in inner[:_MAX_BRANCHES] if depth for part in self._parts(each, depth - 1))]

    def _excludes(self, first: list[dict[str, Any]], second: list[dict[str, Any]], depth: int) -> bool:
        """Return True if no instance can satisfy both lists of schemas, and False if that cannot be proved."""
        both = first + second
        types, listed = _types(both), [values for part in both if (values := listed_values(part)) is not None]
        # Python's equality takes true for 1, which only makes this proof fail.
        if not types or (listed and not any(all(value in others for others in listed) for value in listed[0])):
            return True
        if types != {"object"} or depth <= 0:
            return False
        pairs = ((self._of_property(first, name), self._of_property(second, name)) for name in _required(both))
        return any(self._excludes(one, other, depth - 1) for one, other in pairs)

    def _of_property(self, parts: list[dict[str, Any]], name: str) -> list[dict[str, Any]]:
        def own(part: dict[str, Any]) -> Schema:
            others = True if "patternProperties" in part else part.get("additionalProperties", True)
            return part.get("properties", {}).get(name, others)

        return [inner for part in parts for inner in self._parts(own(part))]


def _without(name: str) -> Schema:
    return {"properties": {name: False}}


def _required(parts: list[dict[str, Any]]) -> list[str]:
    return list(dict.fromkeys(name for part in parts for name in part.get("required", [])))


def _types(parts: list[dict[str, Any]]) -> set[str]:
    """Return the JSON types that an instance of all these schemas may have. Integers count as numbers."""
    types = set(JSON_TYPES.values())
    for part in parts:
        if "type" in part:
            types &= {"number" if name == "integer" else name for name in named_types(part)}
        if (values := listed_values(part)) is not None:
            types &= {JSON_TYPES[type(value)] for value in values}
    return types
