"""Turns a tool's schema into a grammar of tagged arguments, as Qwen3-Coder and GLM write them."""

from typing import Any

from baton.grammars import tree
from baton.grammars.dialects import alternatives_of, may_match, without_anchors
from baton.grammars.interface import GrammarError
from baton.grammars.schema_form import JSON_TYPES, REF_PREFIX, Schema, flatten, listed_values, named_types
from baton.grammars.tree import Node
from baton.text.arguments import TaggedArguments, ValueType, ValueTypes
from baton.text.reply_formats import exactly

_OBJECT_KEYS = {"type", "properties", "required", "additionalProperties", "$defs"}
_STRING_KEYS = {"pattern", "format", "minLength", "maxLength"}
_PADDING = "[^<]*"  # what a pattern leaves free
_HEX, _LABEL = "[0-9a-f]", "[a-zA-Z0-9]+(-[a-zA-Z0-9]+)*"
_FORMATS = {
    "uuid": f"^{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}$",
    "email": f"^[a-zA-Z0-9_+-]+([.][a-zA-Z0-9_+-]+)*@{_LABEL}([.]{_LABEL})+$",
    "uri": "^[a-z][a-z0-9+.-]*:([a-zA-Z0-9._~!$&'()*+,;=:@/?#-]|%[0-9a-fA-F]{2})+$",
}
_MAX_DEPTH, _MAX_BRANCHES = 4, 64  # of the references and unions that are followed to find a value's types
_IMPLIED_TYPES = {"properties": "object", "items": "array"}


def value_types(schema: Schema) -> ValueTypes:
    """Returns what a reader needs of each parameter's schema to tell "1" from 1."""
    flat = flatten(schema, skips_faults=True)
    definitions, types = flat.get("$defs", {}), {}
    for name, inner in [(None, flat.get("additionalProperties", True)), *_own_properties(flat, definitions).items()]:
        branches = _branches(inner, definitions)
        kinds = list(map(_types_of, branches))
        texts = frozenset(value for branch in branches for value in _allowed_values(branch) if isinstance(value, str))
        types[name] = ValueType(frozenset().union(*kinds) if all(kinds) else frozenset(), texts)
    return types


def tagged_arguments(schema: Schema, syntax: TaggedArguments, is_strict: bool, lenient: bool) -> Node:
    """Returns the grammar for a schema from `rewrite`. Parameters come in the schema's order."""
    definitions = schema.get("$defs", {})
    _refuse(schema.keys() - _OBJECT_KEYS, "a whole call", lenient)
    writer = _ValueWriter(syntax, definitions, is_strict, lenient)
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
    def __init__(self, syntax: TaggedArguments, definitions: dict[str, Schema], is_strict: bool, lenient: bool) -> None:
        self._syntax, self._definitions, self._lenient = syntax, definitions, lenient
        self._is_strict = is_strict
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
        values = [value for branch in branches for value in _allowed_values(branch) or _simple_values(branch)]
        words = {str(value) for value in values if value is None or isinstance(value, bool)}  # as Jinja prints them
        options += [tree.literal(word + self._ending) for word in sorted(words)]
        # Free text covers every other option, and a greedy lexer could not tell them apart.
        free = [option for option in options if option.get("content", {}).get("type") == "any_text"]
        return tree.sequence(tree.either(*(free[:1] or options)), tree.literal(self._syntax.separator))

    def _options(self, branch: dict[str, Any]) -> list[Node]:
        if values := _allowed_values(branch):
            _refuse(branch.keys() - {"type", "enum", "const"}, "a list of values", self._lenient)
            return [tree.literal(TaggedArguments.text_of(value) + self._ending) for value in values]
        types = sorted(_types_of(branch))
        if types and "string" not in types:
            return [self._other(branch)]
        other_types = [kind for kind in types if kind != "string"]
        others = [self._other({**branch, "type": other_types})] if other_types else []
        _refuse(branch.keys() & {"allOf", "oneOf", "anyOf", "not", "if", "$ref"}, "a string", self._lenient)
        return [self._string(branch), *others]

    def _other(self, branch: dict[str, Any]) -> Node:
        if named_types(branch) == ["null"]:
            return tree.literal("null" + self._ending)
        return tree.tag("", self._json(branch), self._ending)

    def _string(self, branch: dict[str, Any]) -> Node:
        keys, end = branch.keys() & _STRING_KEYS, self._syntax.value_end
        if "pattern" in keys or branch.get("format") in _FORMATS:
            used = "pattern" if "pattern" in keys else "format"
            _refuse(keys - {used}, f"a string with a {used}", self._lenient)
            pattern = _whole_match(branch["pattern"] if used == "pattern" else _FORMATS[branch["format"]])
            text = tree.regex_without(pattern, end[0]) if may_match(pattern, end[0]) else tree.regex(pattern)
            return tree.tag("", text, self._ending)
        # The least length is left to the validator, which only a strict tool may depend on.
        _refuse(keys - ({"minLength", "maxLength"} if self._is_strict else {"maxLength"}), "a string", self._lenient)
        if "maxLength" in keys and not self._lenient:
            padding = f"({exactly(self._syntax.padding).pattern})?" if self._syntax.padding else ""
            return tree.tag("", tree.lazy_regex(f"(?s:.){{0,{branch['maxLength']}}}{padding}"), end)
        return tree.tag("", {"type": "any_text"}, end)

    def _json(self, schema: Schema) -> Node:
        definitions = {"$defs": self._definitions} if self._definitions and "$ref" in str(schema) else {}
        return {**tree.json_of(schema | definitions), "lenient": self._lenient}


def _whole_match(pattern: str) -> str:
    """Turns a schema's pattern, which may match anywhere, into one for a whole text."""

    def whole(alternative: str) -> str:
        inner = without_anchors(alternative)
        is_at_start = alternative.startswith(("^", r"\A"))
        is_at_end = not alternative.endswith(inner) or (not inner and alternative.endswith("$"))
        return f"{'' if is_at_start else _PADDING}{f'({inner})' if inner else ''}{'' if is_at_end else _PADDING}"

    return "(" + "|".join(map(whole, alternatives_of(pattern))) + ")"


def _own_properties(schema: dict[str, Any], definitions: dict[str, Schema]) -> dict[str, Schema]:
    """Returns the parameters that a schema lists. One that only its branches list may be what any of them says."""
    inner = [{"$ref": schema["$ref"]}] if "$ref" in schema else []
    inner += [each for key in ("allOf", "anyOf", "oneOf") for each in schema.get(key, [])]
    options: dict[str, list[Schema]] = {}
    for part in (part for each in inner[:_MAX_BRANCHES] for part in _branches(each, definitions)):
        for name, option in part.get("properties", {}).items():
            options.setdefault(name, []).append(option)
    own = schema.get("properties", {})
    return own | {name: {"anyOf": each} for name, each in options.items() if name not in own}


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


def _allowed_values(branch: dict[str, Any]) -> list[Any]:
    """Returns the listed values that are of the schema's type."""
    values, types = listed_values(branch) or [], set(named_types(branch))
    types |= {"number"} if "integer" in types else set()
    return [value for value in values if not types or JSON_TYPES[type(value)] in types]


def _simple_values(branch: dict[str, Any]) -> list[Any]:
    types = named_types(branch)
    return [value for value in (True, False, None) if JSON_TYPES[type(value)] in types]


def _types_of(branch: dict[str, Any]) -> set[str]:
    """Returns the types that a schema allows, or none if it does not say."""
    if values := _allowed_values(branch):
        return {JSON_TYPES[type(value)] for value in values}
    return set(named_types(branch)) or {kind for key, kind in _IMPLIED_TYPES.items() if key in branch}


def _refuse(keywords: set[str], where: str, lenient: bool) -> None:
    if keywords and not lenient:
        raise GrammarError(f"this model's tool format cannot enforce {min(keywords)!r} on {where}")
