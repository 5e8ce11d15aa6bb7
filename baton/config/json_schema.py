"""The JSON Schema of a cluster's file, for editors.

Pydantic's own schema describes values after validation. This one describes what may be written: other spellings, quoted
numbers, null for a default, and TensorRT-LLM's keys. It checks names, types and ranges, and not how keys go together.
"""

import re
from collections.abc import Iterable, Mapping
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic.fields import FieldInfo

from baton.config import trtllm_keys
from baton.config.key_docs import default_in_words, is_size, key_docs, key_fields
from baton.config.model_list import MAX_MODELS, SHARED_KEYS
from baton.config.operator_keys import LEVEL_ALIASES
from baton.config.schema import BLOCK_SIZES, REASONING_PARSER_ALIASES, TOOL_PARSER_ALIASES, ClusterConfig, GroupConfig
from baton.config.sections import AS_LIST, VALUE_SPELLINGS, Section, Unsupported
from baton.config.speculation_keys import DECODING_TYPES
from baton.text.reply_formats import REASONING_FORMATS, TOOL_FORMATS

Schema = dict[str, Any]
_BOUNDS = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum"}
_NUMBER = r"[-+]?(\d[\d_]*\.?\d*|\.\d+)([eE][-+]?\d+)?"
_BOOLEANS = "true", "false", "yes", "no", "on", "off", "0", "1"  # an editor reads `yes` as text, by YAML 1.2
_NULL: Schema = {"$ref": "#/definitions/null"}
_TEXT: Schema = {"type": "string"}
_NAME: Schema = {"type": ["string", "number"]}  # `revision: 0123456` is read as text


def json_schema() -> Schema:
    top = _section(ClusterConfig, "")
    entry = _like_top(top, without=SHARED_KEYS) | {"required": ["model"]}
    flattened = _like_top(top)
    flattened["properties"]["tokens_per_block"] = _key("kv_cache_config.tokens_per_block")
    models = {"type": "array", "minItems": 1, "maxItems": MAX_MODELS, "items": entry}
    top["properties"]["models"] = _described("models") | models
    definitions = {
        "null": {"type": ["null", "string"], "pattern": _any_case(["none", "null"])},
        "boolean": _any_of({"type": "boolean"}, {"enum": [0, 1]}, _spelled(_BOOLEANS)),
        "group": _section(GroupConfig, ""),
        "flattened": flattened,
    }
    head = {"$schema": "http://json-schema.org/draft-07/schema#", "title": "A Baton cluster's file"}
    return head | top | {"type": ["object", "null"], "definitions": definitions}


def _section(kind: type[Section], path: str) -> Schema:
    """`path` is empty for the top level and for a group, which share their keys."""
    keys = {}
    for name in kind.model_fields:
        is_shared = kind is GroupConfig and name in ClusterConfig.model_fields
        keys[name] = {"$ref": f"#/properties/{name}"} if is_shared else _key(f"{path}.{name}".removeprefix("."))
    # As patterns, other servers' keys are accepted, but an editor does not offer them.
    others: dict[str, Schema] = {}
    for old, new in trtllm_keys.RENAMED.items():
        if old.rpartition(".")[0] == path:
            others[old.rpartition(".")[2]] = _key(new) | {"description": f"TensorRT-LLM's name for {new}."}
    if not path:
        others |= dict.fromkeys(trtllm_keys.FLATTENED, _any_of({"$ref": "#/definitions/flattened"}, _NULL))
    ignored = {"description": "Accepted from TensorRT-LLM's files. It has no effect."}
    others = dict.fromkeys(kind.no_effect, ignored) | {k: _off(why) for k, why in kind.unsupported.items()} | others
    schema = {"type": "object", "properties": keys, "additionalProperties": False}
    if patterns := _as_patterns({name: each for name, each in others.items() if name not in keys}):
        schema["patternProperties"] = patterns
    if required := [name for name, field in kind.model_fields.items() if field.is_required()]:
        schema["required"] = required
    return schema


def _as_patterns(schemas: Mapping[str, Schema]) -> dict[str, Schema]:
    """Joins the names that have equal schemas into one pattern."""
    alike: dict[str, list[str]] = {}
    for name, schema in schemas.items():
        alike.setdefault(repr(schema), []).append(name)
    # TensorRT-LLM writes one key with a capital.
    return {f"^({'|'.join(names)})$".replace("topk", "top[kK]"): schemas[names[0]] for names in alike.values()}


def _like_top(top: Schema, without: Iterable[str] = ()) -> Schema:
    names = [name for name in top["properties"] if name not in without]
    return top | {"properties": {name: {"$ref": f"#/properties/{name}"} for name in names}}


def _key(path: str) -> Schema:
    field = key_fields()[path]
    value = _irregular(path) or _size(field) or _value(field.annotation, field.metadata, path)
    return _described(path) | (value if field.is_required() else _any_of(value, _NULL))


def _described(path: str) -> Schema:
    doc, fields = key_docs()[path], key_fields()
    is_section = any(other.startswith(f"{path}.") for other in fields) or path.endswith("_servers")
    text = doc.meaning if is_section else f"{doc.meaning}. Default: {default_in_words(doc, fields.get(path))}"
    return {"description": re.sub(r"\[([^]]*)\]\([^)]*\)", r"\1", text) + "."}  # the links would lead nowhere


def _irregular(path: str) -> Schema | None:
    """The values of a key that has a parser of its own, whose annotation gives only what comes out of that."""
    if path in ("tool_parser", "reasoning_parser"):
        is_tools = path == "tool_parser"
        formats = TOOL_FORMATS if is_tools else REASONING_FORMATS
        aliases = TOOL_PARSER_ALIASES if is_tools else REASONING_PARSER_ALIASES
        return _any_of(_choice(["auto", *formats, "off"], aliases), {"const": False})
    if path == "speculative_config.decoding_type":
        return _choice(dict.fromkeys(DECODING_TYPES.values()), [*DECODING_TYPES, "draft_target", "n_gram"])
    if path in ("worker_ports", "ray.direct_ingress_ports"):
        pair = {"type": "array", "items": {"type": "integer"}, "minItems": 2, "maxItems": 2}
        return _any_of(_TEXT | {"pattern": r"^\s*\d+\s*[-:]\s*\d+\s*$"}, pair)
    if path.endswith("_labels"):
        return {"type": "object", "additionalProperties": {"type": ["string", "number", "boolean"]}}
    if path == "lora_modules":
        listed = _one_or_list({"type": ["string", "object"], "required": ["name", "path"]})
        return _any_of({"type": "object", "additionalProperties": _TEXT}, listed)
    return {
        "kv_cache_config.tokens_per_block": {"enum": [*BLOCK_SIZES, *map(str, BLOCK_SIZES)]},
        "model": _NAME,
        "revision": _NAME,
        "served_model_name": _one_or_list(_NAME),
        "urls": _one_or_list(_TEXT),
        "ucx_devices": _one_or_list(_TEXT),
    }.get(path)


def _size(field: FieldInfo) -> Schema | None:
    pattern = rf"^\s*{_NUMBER}\s*([kKmMgGtTpPeE][iI]?)?([bB]([iI][tT])?)?\s*$"
    return {"type": ["number", "string"], "minimum": 0, "pattern": pattern} if is_size(field) else None


def _value(annotation: Any, metadata: list[Any], path: str) -> Schema:
    """The values of a type. `metadata` are the bounds and validators that its annotations add."""
    origin, inner = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        added = [each for item in inner[1:] for each in (item.metadata if isinstance(item, FieldInfo) else [item])]
        return _value(inner[0], [*added, *metadata], path)
    if origin in (Union, UnionType):
        (kind,) = (each for each in inner if each is not NoneType)
        return _value(kind, metadata, path)
    if origin is Literal:
        aliases = {"log_level": list(LEVEL_ALIASES), "generation_config": ["vllm"]}.get(path, [])
        return _choice(inner, [*aliases, *(other for other, ours in VALUE_SPELLINGS.items() if ours in inner)])
    if origin is list:
        item = _value(inner[0], [], path)
        return _one_or_list(item) if AS_LIST in metadata else {"type": "array", "items": item}
    if origin is dict:
        return {"type": "object", "additionalProperties": inner[1] is Any or _value(inner[1], [], path)}
    if annotation in (int, float):
        bounds = {
            word: getattr(each, name) for each in metadata for name, word in _BOUNDS.items() if hasattr(each, name)
        }
        kind, pattern = ("integer", r"[-+]?\d[\d_]*(\.0*)?") if annotation is int else ("number", _NUMBER)
        return {"type": [kind, "string"], "pattern": rf"^\s*{pattern}\s*$", **bounds}
    if annotation is GroupConfig:
        return {"$ref": "#/definitions/group"}
    if isinstance(annotation, type) and issubclass(annotation, Section):
        return _section(annotation, path)
    return {bool: {"$ref": "#/definitions/boolean"}, str: _TEXT}[annotation]


def _off(key: Unsupported) -> Schema:
    """The values with which a key for a missing feature is accepted."""
    words = key.harmless or ("false", "0")
    plain = [value for value in (True, False, 0) if str(value).lower() in words]
    empty = {"type": ["array", "object"], "maxItems": 0, "additionalProperties": _NULL}
    allowed = _any_of(_spelled(words), *([{"enum": plain}] if plain else []), empty, _NULL)
    return {"description": f"Not supported, unless it is off; {key.why}.", **allowed}


def _choice(names: Iterable[str], aliases: Iterable[str]) -> Schema:
    """An editor offers the names. The pattern accepts them and their aliases in any letter case."""
    names = list(names)
    return _any_of({"enum": names}, _spelled(dict.fromkeys([*map(str.lower, names), *aliases])))


def _spelled(words: Iterable[str]) -> Schema:
    return _TEXT | {"pattern": _any_case(words)}


def _any_case(words: Iterable[str]) -> str:
    """JSON Schema's patterns have no flag that ignores case."""
    return "^({})$".format(re.sub("[a-z]", lambda letter: f"[{letter[0]}{letter[0].upper()}]", "|".join(words)))


def _one_or_list(item: Schema) -> Schema:
    return _any_of({"type": "array", "items": item}, item)


def _any_of(*schemas: Schema) -> Schema:
    return {"anyOf": [each for schema in schemas for each in schema.get("anyOf", [schema])]}
