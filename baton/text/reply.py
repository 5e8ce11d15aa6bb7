"""Parses a streamed chat reply into reasoning, content and tool calls, wherever its chunks happen to end."""

import re
from dataclasses import dataclass, field
from enum import Enum, auto

from baton.text.detokenizer import start_of_partial

THINK_BEGIN, THINK_END, AFTER_THINKING = "<think>", "</think>", "\n\n"


class Thinking(Enum):
    """Whether a reply opens with a `<think>` block."""

    NEVER = auto()
    MAYBE = auto()
    ALWAYS = auto()
    BEGUN = auto()  # the prompt ends with `<think>`


@dataclass(frozen=True)
class ReplyShape:
    """The markers to look for in one request's reply. The request's grammar forces calls to use exactly these."""

    thinking: Thinking = Thinking.NEVER
    call_begins: dict[str, tuple[str, str]] = field(default_factory=dict)  # marker -> (tool name, schema)
    call_end: str = ""
    has_calls_amid_text: bool = False  # if False, calls can only come before any content


@dataclass
class CallPart:
    index: int
    name: str | None  # only a call's first part has it
    arguments: str = ""


@dataclass
class Reply:
    """A whole reply, or what one token adds to it."""

    reasoning: str = ""
    content: str = ""
    calls: list[CallPart] = field(default_factory=list)

    def add(self, more: "Reply") -> None:
        self.reasoning += more.reasoning
        self.content += more.content
        for part in more.calls:
            if not self.calls or self.calls[-1].index != part.index:
                self.calls.append(CallPart(part.index, part.name))
            self.calls[-1].arguments += part.arguments


class ReplyParser:
    """A state machine over a reply's text. Each state method consumes held text, and returns whether to continue."""

    def __init__(self, shape: ReplyShape) -> None:
        self.call_schemas: list[str] = []
        self._shape = shape
        self._held = ""
        self._trims_start = shape.thinking is Thinking.BEGUN
        self._has_content = self._in_string = self._is_escaped = False
        self._depth = 0
        self._state = {Thinking.NEVER: self._text, Thinking.BEGUN: self._reasoning}.get(shape.thinking, self._opening)

    def push(self, text: str, last: bool) -> Reply:
        self._held += text
        reply = Reply()
        while self._held and self._state(reply, last):
            pass
        return reply

    def _opening(self, reply: Reply, last: bool) -> bool:
        text = self._held.lstrip()
        if text.startswith(THINK_BEGIN):
            self._held, self._trims_start, self._state = text.removeprefix(THINK_BEGIN), True, self._reasoning
        elif last or not THINK_BEGIN.startswith(text):
            self._state = self._text
        return self._state != self._opening

    def _reasoning(self, reply: Reply, last: bool) -> bool:
        text, marker = self._take_until([THINK_END], last)
        reply.reasoning += text
        if marker:
            self._trims_start, self._state = False, self._after_reasoning
        return bool(marker)

    def _after_reasoning(self, reply: Reply, last: bool) -> bool:
        if self._held == AFTER_THINKING[0] and not last:
            return False
        self._held, self._state = re.sub(r"\A\n\n?", "", self._held), self._text
        return True

    def _text(self, reply: Reply, last: bool) -> bool:
        begins = list(self._shape.call_begins)
        if not self._shape.has_calls_amid_text:
            opening = self._held.lstrip() if self.call_schemas else self._held
            may_be_call = not self._has_content and any(b.startswith(opening) or opening.startswith(b) for b in begins)
            begins = begins if may_be_call else []
        text, marker = self._take_until(begins, last)
        reply.content += text
        self._has_content |= bool(text)
        if marker:
            name, schema = self._shape.call_begins[marker]
            reply.calls.append(CallPart(len(self.call_schemas), name))
            self.call_schemas.append(schema)
            self._state = self._arguments
        return bool(marker)

    def _arguments(self, reply: Reply, last: bool) -> bool:
        length = next((at + 1 for at, character in enumerate(self._held) if self._closes(character)), None)
        reply.add(Reply(calls=[CallPart(len(self.call_schemas) - 1, None, self._held[:length])]))
        self._held = self._held[length:] if length else ""
        if length:
            self._state = self._call_end
        return bool(length)

    def _call_end(self, reply: Reply, last: bool) -> bool:
        _, marker, rest = self._held.partition(self._shape.call_end)
        if marker:
            self._held, self._trims_start, self._state = rest, True, self._text
        return bool(marker)

    def _closes(self, character: str) -> bool:
        """Scan one character of a call's JSON arguments, and return whether it closes the outermost object."""
        if self._in_string:
            self._in_string = self._is_escaped or character != '"'
            self._is_escaped = character == "\\" and not self._is_escaped
            return False
        self._in_string = character == '"'
        if character in "{}":
            self._depth += 1 if character == "{" else -1
        return character == "}" and not self._depth

    def _take_until(self, markers: list[str], last: bool) -> tuple[str, str | None]:
        """Consume up to the first marker. Return the text, less whitespace beside a marker, and the marker or None."""
        held = self._held.lstrip() if self._trims_start else self._held
        self._trims_start &= not held
        if found := [(at, marker) for marker in markers if (at := held.find(marker)) >= 0]:
            at, marker = min(found)
            self._held = held[at + len(marker) :]
            return held[:at].rstrip(), marker
        shown = held
        if markers and not last:
            shown = held[: min(start_of_partial(held, marker) for marker in markers)].rstrip()
        self._held = held[len(shown) :]
        return shown, None
