"""Turns a tool's schema into a grammar of tagged arguments, as Qwen3-Coder and GLM write them."""

from typing import Any

from baton.grammars import tree
from baton.grammars.dialects import without_anchors
from baton.grammars.interface import GrammarError
from baton.grammars.schema_form import REF_PREFIX, Schema, flatten, named_types
from baton.grammars.tree import Node
from baton.text.arguments import PYTHON_WORDS, TaggedArguments, ValueTypes, as_json
from baton.text.reply_formats import exactly

_OBJECT_KEYS = {"type", "properties", "required", "additionalProperties", "$defs"}
_STRING_KEYS = {"pattern", "format", "minLength", "maxLength"}
_ANY_CHARACTER = r"(.|\n|\r)"
_HEX, _LABEL = "[0-9a-f]", "[a-zA-Z0-9]+(-[a-zA-Z0-9]+)*"
_FORMATS = {
    "uuid": f"^{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}$",
    "email": f"^[a-zA-Z0-9_+-]+([.][a-zA-Z0-9_+-]+)*@{_LABEL}([.]{_LABEL})+$",
    "uri": "^[a-z][a-z0-9+.-]*:([a-zA-Z0-9._~!$&'()*+,;=:@/?#-]|%[0-9a-fA-F]{2})+$",
}
_MAX_DEPTH, _MAX_BRANCHES = 4, 64  # of the references and unions that are followed to find a value's types
_TYPE_NAMES = {str: "string", type(None): "null", bool: "boolean", list: "array", dict: "object"}
_IMPLIED_TYPES = {"properties": "object", "items": "array"}
_WORDS = {json_word: word for word, json_word in PYTHON_WORDS.items()}


def value_types(schema: Schema) -> ValueTypes:
    """Returns the types of each parameter whose schema limits them, by which a reader tells "1" from 1."""
    flat = flatten(schema, skips_faults=True)
    definitions, types = flat.get("$defs", {}), {}
    for name, inner in _own_properties(flat, definitions).items():
        kinds = [_types_of(branch) for branch in _branches(inner, definitions)]
        types[name] = frozenset().union(*kinds) if all(kinds) else frozenset()
    return types


def tagged_arguments(schema: Schema, syntax: TaggedArguments, lenient: bool) -> Node:
    """Returns the grammar for a schema from `rewrite`. Parameters come in the schema's order."""
    definitions = schema.get("$defs", {})
    _refuse(schema.keys() - _OBJECT_KEYS, "a whole call", lenient)
    writer = _ValueWriter(syntax, definitions, lenient)
    required, others = schema.get("required", []), schema.get("additionalProperties", True)
    properties = _own_properties(schema, definitions)
    properties |= {name: others for name in required if name not in properties}
    if not properties and others is not False:
        key = tree.closed_regex(f"[^<>\\n]+{exactly(syntax.key_end).pattern}")
        return tree.optional(tree.repeated(tree.sequence(tree.literal(syntax.key_begin), key, writer.value(others))))
    parameters = []
    for name, inner in properties.items():
        if inner is not False or name in required:
            one = tree.sequence(tree.literal(syntax.key_begin + name + syntax.key_end), writer.value(inner))
            parameters.append(one if name in required else tree.optional(one))
    return tree.sequence(*parameters) if parameters else tree.literal("")


class _ValueWriter:
    def __init__(self, syntax: TaggedArguments, definitions: dict[str, Schema], lenient: bool) -> None:
        self._syntax, self._definitions, self._lenient = syntax, definitions, lenient
        self._ending = syntax.padding + syntax.value_end

    def value(self, schema: Schema) -> Node:
        """Returns the grammar of one value, up to the next parameter."""
        branches = _branches(schema, self._definitions)
        kinds = [_types_of(branch) for branch in branches]
        if not branches:
            raise GrammarError("nothing satisfies a required parameter's schema")
        if all(kinds) and not any("string" in each for each in kinds):
            options = [tree.tag("", self._json(schema), self._ending)]
        else:
            options = [option for branch in branches for option in self._options(branch)]
        values = [value for branch in branches for value in _listed_values(branch) or _simple_values(branch)]
        words = {_WORDS[word] for value in values if (word := _json_word(value))}
        options += [tree.literal(word + self._ending) for word in sorted(words)]
        # Free text covers every other option, and a greedy lexer could not tell them apart.
        free = [option for option in options if option.get("content", {}).get("type") == "any_text"]
        return tree.sequence(tree.either(*(free[:1] or options)), tree.literal(self._syntax.separator))

    def _options(self, branch: dict[str, Any]) -> list[Node]:
        if values := _listed_values(branch):
            _refuse(branch.keys() - {"type", "enum", "const"}, "a list of values", self._lenient)
            return [tree.literal(TaggedArguments.text_of(value) + self._ending) for value in values]
        types = sorted(_types_of(branch))
        if types and "string" not in types:
            return [self._other(branch)]
        other_types = [kind for kind in types if kind != "string"]
        others = [self._other({**branch, "type": other_types})] if other_types else []
        _refuse(branch.keys() & {"allOf", "oneOf", "anyOf", "not", "if", "$ref"}, "a string", self._lenient)
        if pattern := self._pattern(branch):
            return [tree.tag("", {**tree.regex(pattern), "excludes": [self._syntax.value_end]}, self._ending), *others]
        return [tree.tag("", {"type": "any_text"}, self._syntax.value_end)]

    def _other(self, branch: dict[str, Any]) -> Node:
        if named_types(branch) == ["null"]:
            return tree.literal("null" + self._ending)
        return tree.tag("", self._json(branch), self._ending)

    def _pattern(self, branch: dict[str, Any]) -> str | None:
        keys = branch.keys() & _STRING_KEYS
        if "pattern" in keys or branch.get("format") in _FORMATS:
            used = "pattern" if "pattern" in keys else "format"
            _refuse(keys - {used}, f"a string with a {used}", self._lenient)
            return _whole_match(branch["pattern"] if used == "pattern" else _FORMATS[branch["format"]])
        _refuse(keys & {"format"}, "a string", self._lenient)
        if keys - {"format"}:
            return f"{_ANY_CHARACTER}{{{branch.get('minLength', 0)},{branch.get('maxLength', '')}}}"
        return None

    def _json(self, schema: Schema) -> Node:
        definitions = {"$defs": self._definitions} if self._definitions and "$ref" in str(schema) else {}
        return {**tree.json_of(schema | definitions), "lenient": self._lenient}


def _whole_match(pattern: str) -> str:
    """Turns a schema's pattern, which may match anywhere, into one for a whole text. It may then admit fewer texts."""
    has_choice = "|" in pattern
    before = "" if pattern.startswith("^") or has_choice else f"{_ANY_CHARACTER}*"
    after = "" if pattern.endswith("$") or has_choice else f"{_ANY_CHARACTER}*"
    return f"{before}({without_anchors(pattern)}){after}"


def _own_properties(schema: dict[str, Any], definitions: dict[str, Schema]) -> dict[str, Schema]:
    """Returns the parameters that a schema lists, itself or in the branches of a union."""
    union = {key: schema[key] for key in ("$ref", "anyOf") if key in schema}
    parts = [schema, *_branches(union, definitions)]
    return {name: inner for part in reversed(parts) for name, inner in part.get("properties", {}).items()}


def _branches(schema: Schema, definitions: dict[str, Schema], depth: int = _MAX_DEPTH) -> list[dict[str, Any]]:
    """Returns the alternatives of a value's schema, through references and unions that stand alone."""
    if isinstance(schema, bool):
        return [{}] if schema else []
    inner = None
    if schema.keys() == {"$ref"}:
        inner = [definitions[schema["$ref"].removeprefix(REF_PREFIX)]]
    elif schema.keys() in ({"anyOf"}, {"oneOf"}) or (schema.keys() == {"allOf"} and len(schema["allOf"]) == 1):
        (inner,) = schema.values()
    if inner is None or not depth:
        return [schema]
    branches: list[dict[str, Any]] = []
    for each in inner:
        if len(branches := branches + _branches(each, definitions, depth - 1)) > _MAX_BRANCHES:
            return [schema]
    return branches


def _listed_values(branch: dict[str, Any]) -> list[Any]:
    values, types = [branch["const"]] if "const" in branch else branch.get("enum", []), set(named_types(branch))
    types |= {"number"} if "integer" in types else set()
    return [value for value in values if not types or _TYPE_NAMES.get(type(value), "number") in types]


def _simple_values(branch: dict[str, Any]) -> list[Any]:
    types = named_types(branch)
    return [value for value in (True, False, None) if _TYPE_NAMES[type(value)] in types]


def _json_word(value: Any) -> str | None:
    return as_json(value) if value is None or isinstance(value, bool) else None


def _types_of(branch: dict[str, Any]) -> set[str]:
    """Returns the types that a schema allows, or none if it does not say."""
    if values := _listed_values(branch):
        return {_TYPE_NAMES.get(type(value), "number") for value in values}
    return set(named_types(branch)) or {kind for key, kind in _IMPLIED_TYPES.items() if key in branch}


def _refuse(keywords: set[str], where: str, lenient: bool) -> None:
    if keywords and not lenient:
        raise GrammarError(f"this model's tool format cannot enforce {min(keywords)!r} on {where}")
