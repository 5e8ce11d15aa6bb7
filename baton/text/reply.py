"""Parses a streamed chat reply into reasoning, content and tool calls, wherever its chunks happen to end."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property, partial
from typing import NamedTuple

from baton.text.arguments import ArgumentReader, ValueTypes
from baton.text.detokenizer import start_of_partial
from baton.text.reply_formats import NAME, REASONING_FORMATS, TOOL_FORMATS, ReasoningFormat, ToolFormat


class Thinking(Enum):
    """Whether a reply opens with reasoning."""

    NEVER = auto()
    MAYBE = auto()
    ALWAYS = auto()
    BEGUN = auto()  # the prompt has opened it


class CallableTool(NamedTuple):
    schema: str  # JSON
    types: ValueTypes


@dataclass(frozen=True)
class ReplyShape:
    """What to look for in one request's reply. The request's grammar holds its calls to the same format."""

    thinking: Thinking = Thinking.NEVER
    reasoning: ReasoningFormat = REASONING_FORMATS["think"]
    tools: dict[str, CallableTool] = field(default_factory=dict)
    calls: ToolFormat = TOOL_FORMATS["hermes"]
    has_calls_amid_text: bool = False  # if False, calls can only come before any content
    lead: str = ""  # white space that the model writes before its reply

    @property
    def marks(self) -> list[str]:
        """The texts that the parser looks for. It must be shown any special token in them."""
        reasoning = self.reasoning.marks if self.thinking is not Thinking.NEVER else []
        return [*reasoning, *(self.calls.marks if self.tools else [])]

    @cached_property
    def heads(self) -> dict[str, str]:
        """Each text that can open a call, after any trigger, with its tool's name."""
        return {head.replace(NAME, name): name for name in self.tools for head in self.calls.heads}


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


State = Callable[[Reply, bool], bool]


class ReplyParser:
    """A state machine over a reply's text. Each state method consumes held text, and returns whether to continue."""

    def __init__(self, shape: ReplyShape) -> None:
        self.call_schemas: list[str] = []
        self.reasoned_chars = 0  # how much of the text has been seen to be reasoning, with its marks
        self._shape = shape
        self._held = ""
        self._pushed_chars = 0
        self._trims_start = shape.thinking is Thinking.BEGUN
        self._is_in_marked_answer = False
        self._state: State = self._reasoning if shape.thinking is Thinking.BEGUN else self._opening

    def push(self, text: str, last: bool) -> Reply:
        self._held += text
        self._pushed_chars += len(text)
        reply = Reply()
        while self._held and self._state(reply, last):
            pass
        return reply

    def _opening(self, reply: Reply, last: bool) -> bool:
        text, begin = self._held.lstrip(), self._shape.reasoning.begin
        may_reason = self._shape.thinking is not Thinking.NEVER
        if may_reason and text.startswith(begin):
            self._held, self._trims_start, self._state = text.removeprefix(begin), True, self._reasoning
            self.reasoned_chars = self._pushed_chars - len(self._held)
        elif last or not (may_reason and begin.startswith(text)):
            self._held, self._state = self._held.removeprefix(self._shape.lead), self._answer
        return self._state != self._opening

    def _reasoning(self, reply: Reply, last: bool) -> bool:
        text, marker = self._take_until([self._shape.reasoning.end], last)
        reply.reasoning += text
        self.reasoned_chars = self._pushed_chars - (len(self._held) if marker else 0)
        if marker:
            self._trims_start, self._state = False, self._after_reasoning
        return bool(marker)

    def _after_reasoning(self, reply: Reply, last: bool) -> bool:
        if self._held == "\n" and not last:
            return False
        self._held = re.sub(r"\A\n\n?", "", self._held)
        self._state = self._opening if self._shape.reasoning.has_channels else self._answer
        return True

    def _answer(self, reply: Reply, last: bool) -> bool:
        """Looks at the start of what follows any reasoning: a mark that opens the content, a call, or plain text."""
        shape = self._shape
        marks = shape.reasoning.answer_begins if shape.thinking is not Thinking.NEVER else ()
        heads = shape.heads if not shape.calls.triggers else {}
        triggers = shape.calls.triggers if shape.tools and not shape.has_calls_amid_text else ()
        if (found := self._take_longest([*marks, *heads, *triggers], last)) is None:
            return False
        self._is_in_marked_answer = found in marks
        if found in heads:
            self._begin_call(reply, heads[found])
        else:
            self._state = self._after_trigger(found) if found in triggers else self._text
        return True

    def _text(self, reply: Reply, last: bool) -> bool:
        shape = self._shape
        triggers = shape.calls.triggers if shape.has_calls_amid_text else ()
        ends = [shape.reasoning.answer_end] if self._is_in_marked_answer else []
        text, marker = self._take_until([*triggers, *ends], last)
        reply.content += text
        if marker:
            self._state = self._after_trigger(marker) if marker in triggers else self._opening
        return bool(marker)

    def _after_trigger(self, trigger: str) -> State:
        if listed := self._shape.calls.call_list:
            return partial(self._skip, listed.begin.pattern, partial(self._head, ""))
        return partial(self._head, trigger)

    def _head(self, trigger: str, reply: Reply, last: bool) -> bool:
        head = self._take_longest(list(self._shape.heads), last=False)  # a name that is cut off names no tool
        if head:
            self._begin_call(reply, self._shape.heads[head])
        elif head is not None and trigger:  # a response format may begin as a call does
            reply.content += trigger
            self._state = self._text
        else:
            return False
        return True

    def _begin_call(self, reply: Reply, name: str) -> None:
        calls, tool = self._shape.calls, self._shape.tools[name]
        reply.calls.append(CallPart(len(self.call_schemas), name))
        self.call_schemas.append(tool.schema)
        arguments = partial(self._arguments, calls.arguments.reader(tool.types))
        self._state = partial(self._skip, calls.gap.pattern, arguments)

    def _arguments(self, reader: ArgumentReader, reply: Reply, last: bool) -> bool:
        written, self._held, has_ended = reader.read(self._held, last)
        if written:
            reply.add(Reply(calls=[CallPart(len(self.call_schemas) - 1, None, written)]))
        if has_ended:
            calls = self._shape.calls
            separator = ""
            after: State = self._after_call
            if calls.call_list:
                separator, after = re.escape(calls.call_list.separator), partial(self._head, "")
            self._state = partial(self._skip, rf"\s*{calls.end.pattern}{separator}", after)
        return has_ended

    def _after_call(self, reply: Reply, last: bool) -> bool:
        self._held = self._held.lstrip()
        if self._held:
            self._state = self._answer
        return True

    def _skip(self, pattern: str, then: State, reply: Reply, last: bool) -> bool:
        """Drops a call's punctuation. What closes a list of calls never matches, and so is never shown."""
        if found := re.match(pattern, self._held):
            self._held, self._state = self._held[found.end() :], then
        return bool(found)

    def _take_longest(self, options: Sequence[str], last: bool) -> str | None:
        """Consumes the longest option that the text begins with. Returns "" for none, and None if it is too early."""
        held = self._held
        if not last and any(len(option) > len(held) and option.startswith(held) for option in options):
            return None
        found = max((option for option in options if held.startswith(option)), key=len, default="")
        self._held = held[len(found) :]
        return found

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
