"""Turns a request's `response_format` into a grammar tree."""

import json
from typing import Any, Literal

from pydantic import Field

from baton.errors import RequestError, first_line
from baton.frontend.strict import OpenObject, StrictObject
from baton.grammars import tree

MAX_GRAMMAR_BYTES = 1 << 20
_PARAM = "response_format"
# The keys that each type needs. A structural tag has two spellings.
_KEYS = {
    "json_schema": [{"json_schema"}],
    "json": [{"schema"}],
    "regex": [{"regex"}],
    "ebnf": [{"ebnf"}],
    "choice": [{"choices"}],
    "structural_tag": [{"format"}, {"structures", "triggers"}],
}


class NamedSchema(OpenObject):
    name: str | None = None
    description: str | None = None
    strict: bool | None = None
    schema_: dict[str, Any] = Field(alias="schema")


class Structure(StrictObject):
    begin: str
    schema_: dict[str, Any] | bool = Field(alias="schema")
    end: str


class ResponseFormat(OpenObject):
    type: Literal["text", "json_object", "json_schema", "json", "regex", "ebnf", "choice", "structural_tag"]
    json_schema: NamedSchema | None = None
    schema_: dict[str, Any] | None = Field(None, alias="schema")
    regex: str | None = None
    ebnf: str | None = None
    choices: list[str] | None = Field(None, min_length=1)
    format: dict[str, Any] | None = None
    structures: list[Structure] | None = None
    triggers: list[str] | None = None

    def as_tree(self) -> tree.Node | None:
        given = {key.rstrip("_") for key in self.model_fields_set - {"type"}}
        spellings = _KEYS.get(self.type, [set()])
        if given not in spellings:
            wanted = max(spellings, key=lambda keys: len(keys & given))
            problem = f"needs '{min(wanted - given)}'" if wanted - given else f"takes no '{min(given - wanted)}'"
            raise RequestError(f"response_format of type '{self.type}' {problem}", _PARAM)
        match self.type:
            case "text":
                return None
            case "json_object":
                return tree.json_of({"type": "object"})
            case "json_schema" | "json":
                return tree.json_of(self.json_schema.schema_ if self.json_schema else self.schema_)
            case "regex":
                return tree.regex(self.regex or "")
            case "ebnf":
                return {"type": "grammar", "grammar": self.ebnf}
            case "choice":
                return tree.either(*map(tree.literal, dict.fromkeys(self.choices or [])))
        tags = [tree.tag(each.begin, tree.json_of(each.schema_), each.end) for each in self.structures or []]
        try:
            return tree.checked(self.format or {"type": "triggered_tags", "triggers": self.triggers, "tags": tags})
        except ValueError as error:
            raise RequestError("structural_tag is not valid", _PARAM, private=str(error)) from None


def as_json(value: Any, param: str = _PARAM) -> str:
    try:
        size = len((text := json.dumps(value, ensure_ascii=False, allow_nan=False)).encode())
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"{param} is not plain JSON: {first_line(error)}", param) from None
    if size > MAX_GRAMMAR_BYTES:
        raise RequestError(f"the schema or grammar is larger than the limit of {MAX_GRAMMAR_BYTES} bytes", param)
    return text
