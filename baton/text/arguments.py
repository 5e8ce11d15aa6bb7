"""The syntaxes of a tool call's arguments. Each has a writer, and a reader that streams them out as JSON."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from baton.text.detokenizer import start_of_partial

PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as Jinja prints them, and so as models learn them
GEMMA_QUOTE = '<|"|>'
_KINDS = {type(None): "null", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_JSON_STRUCTURE = re.compile(r'[{}"\\]')
_GEMMA_WORD_END = re.compile(r"[,\]}\s]")


class ValueType(NamedTuple):
    kinds: frozenset[str] = frozenset()  # the JSON types that a parameter may have, if its schema says
    texts: frozenset[str] = frozenset()  # the strings that its schema lists


ValueTypes = Mapping[str | None, ValueType]  # by the parameter's name; None stands for any other


class Read(NamedTuple):
    json: str
    rest: str  # to be passed in again, before any new text
    has_ended: bool


class ArgumentReader(Protocol):
    def read(self, text: str, last: bool) -> Read: ...


class ArgumentSyntax(Protocol):
    @property
    def marks(self) -> list[str]:
        """The fixed texts of the syntax, which may hold special tokens."""

    def reader(self, types: ValueTypes) -> ArgumentReader: ...

    def write(self, arguments: Any) -> str: ...


def json_text(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


@dataclass(frozen=True)
class JsonArguments:
    @property
    def marks(self) -> list[str]:
        return []

    def reader(self, types: ValueTypes) -> ArgumentReader:
        return _JsonReader()

    def write(self, arguments: Any) -> str:
        return json_text(arguments)


class _JsonReader:
    def __init__(self) -> None:
        self._depth, self._in_string = 0, False

    def read(self, text: str, last: bool) -> Read:
        at = 0
        while found := _JSON_STRUCTURE.search(text, at):
            at, character = found.end(), found[0]
            if character == "\\":
                if at == len(text) and not last:  # keep it with the character that it escapes
                    return Read(text[:-1], "\\", False)
                at += 1
            elif character == '"':
                self._in_string = not self._in_string
            elif not self._in_string:
                self._depth += 1 if character == "{" else -1
                if not self._depth:
                    return Read(text[:at], text[at:], True)
        return Read(text, "", False)


@dataclass(frozen=True)
class TaggedArguments:
    """Each parameter stands between tags. A string has no quotes or escapes, and any other value is JSON."""

    key_begin: str
    key_end: str
    padding: str  # before `value_end`, and no part of the value
    value_end: str
    separator: str

    @property
    def marks(self) -> list[str]:
        return [self.key_begin, self.key_end, self.value_end]

    def reader(self, types: ValueTypes) -> ArgumentReader:
        return _TaggedReader(self, types)

    def write(self, arguments: Any) -> str:
        ending = self.padding + self.value_end + self.separator
        return "".join(
            f"{self.key_begin}{key}{self.key_end}{self.text_of(value)}{ending}" for key, value in arguments.items()
        )

    @staticmethod
    def text_of(value: Any) -> str:
        return value if isinstance(value, str) else json_text(value)


class _TaggedReader:
    """Streams a parameter that can only be a string. Any other value is held until its end shows its type."""

    def __init__(self, syntax: TaggedArguments, types: ValueTypes) -> None:
        self._syntax, self._types = syntax, types
        self._key: str | None = None  # of the open value
        self._value: list[str] = []
        self._has_keys = False

    def read(self, text: str, last: bool) -> Read:
        syntax, written = self._syntax, ""
        while True:
            if self._key is None:
                text = text.lstrip()
                if not syntax.key_begin.startswith(text[: len(syntax.key_begin)]):
                    return Read(written + ("}" if self._has_keys else "{}"), text, True)
                key, has_ended, rest = text[len(syntax.key_begin) :].partition(syntax.key_end)
                if not has_ended:
                    return Read(written, text, False)
                written += f"{', ' if self._has_keys else '{'}{json_text(key)}: "
                self._key, self._has_keys, text = key, True, rest
                if self._is_streamed:
                    written += '"'
            value, has_ended, rest = text.partition(syntax.value_end)
            if not has_ended:
                ends = syntax.value_end, syntax.padding + syntax.value_end
                shown = len(text) if last else min(start_of_partial(text, end) for end in ends)
                return Read(written + self._more(text[:shown]), text[shown:], False)
            if self._is_in_json_string(value):
                self._value.append(value + syntax.value_end)
                text = rest
                continue
            written += self._more(value.removesuffix(syntax.padding)) + self._ending()
            self._key, self._value, text = None, [], rest

    @property
    def _is_streamed(self) -> bool:
        return self._type.kinds == {"string"}

    @property
    def _type(self) -> ValueType:
        return self._types.get(self._key) or self._types.get(None) or ValueType()

    def _is_in_json_string(self, more: str) -> bool:
        if not self._type.kinds or "string" in self._type.kinds:
            return False
        text = "".join([*self._value, more])
        return text.startswith(("[", "{")) and re.sub(r"(?s)\\.", "", text).count('"') % 2 == 1

    def _more(self, text: str) -> str:
        if self._is_streamed:
            return json_text(text)[1:-1]
        self._value.append(text)
        return ""

    def _ending(self) -> str:
        if self._is_streamed:
            return '"'
        text, types = "".join(self._value), self._type.kinds
        if text in self._type.texts:
            return json_text(text)
        spelled = PYTHON_WORDS.get(text.strip(), text.strip())
        try:
            kind = _KINDS.get(type(json.loads(spelled, parse_constant=_refuse_constant)), "string")
        except (ValueError, RecursionError):
            kind = "string"
        is_allowed = not types or "string" not in types or kind in types or (kind == "integer" and "number" in types)
        return spelled if kind != "string" and is_allowed else json_text(text)


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")


@dataclass(frozen=True)
class GemmaArguments:
    """Like JSON, but with bare keys, and with strings that stand unescaped between two quote tokens."""

    @property
    def marks(self) -> list[str]:
        return [GEMMA_QUOTE]

    def reader(self, types: ValueTypes) -> ArgumentReader:
        return _GemmaReader()

    def write(self, arguments: Any) -> str:
        if isinstance(arguments, dict):
            return "{" + ",".join(f"{key}:{self.write(value)}" for key, value in arguments.items()) + "}"
        if isinstance(arguments, list):
            return "[" + ",".join(map(self.write, arguments)) + "]"
        return GEMMA_QUOTE + arguments + GEMMA_QUOTE if isinstance(arguments, str) else json_text(arguments)


class _GemmaReader:
    def __init__(self) -> None:
        self._open: list[str] = []  # brackets
        self._in_string = self._expects_key = False

    def read(self, text: str, last: bool) -> Read:
        written = ""
        while text and (step := self._string(text, last) if self._in_string else self._structure(text.lstrip())):
            written, text = written + step[0], step[1]
            if written and not self._open:
                return Read(written, text, True)
        return Read(written, text, False)

    def _string(self, text: str, last: bool) -> tuple[str, str] | None:
        value, has_ended, rest = text.partition(GEMMA_QUOTE)
        if has_ended:
            self._in_string = False
            return json_text(value)[1:], rest
        shown = len(text) if last else start_of_partial(text, GEMMA_QUOTE)
        return (json_text(text[:shown])[1:-1], text[shown:]) if shown else None

    def _structure(self, text: str) -> tuple[str, str] | None:
        """Returns the JSON of the first item outside a string, and the rest. None means that it is incomplete."""
        if not text:
            return None
        first, rest = text[0], text[1:]
        if self._expects_key and first != "}":
            key, has_ended, rest = text.partition(":")
            self._expects_key = not has_ended
            return (f"{json_text(key.rstrip())}: ", rest) if has_ended else None
        if first in "{[":
            self._open.append(first)
        elif first in "}]":
            self._open.pop()
        if first in "{[]},":
            self._expects_key = first in "{," and self._open[-1] == "{"
            return ", " if first == "," else first, rest
        if text.startswith(GEMMA_QUOTE):
            self._in_string = True
            return '"', text.removeprefix(GEMMA_QUOTE)
        word = _GEMMA_WORD_END.split(text, 1)[0]
        return (PYTHON_WORDS.get(word, word), text[len(word) :]) if len(word) < len(text) else None
