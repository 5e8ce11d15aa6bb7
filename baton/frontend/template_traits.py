"""Finds out what a chat template can write, by having it write small conversations."""

from dataclasses import dataclass
from typing import Any, get_args

from baton.errors import RequestError
from baton.frontend.history import Message, with_arguments
from baton.frontend.parameters import Effort
from baton.text.arguments import json_text
from baton.text.chat_template import CLOCK, ChatTemplate

_USER, _ANSWER = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}
_ID = "a1b2c3d4e"
_ARGUMENTS = {"key": "probe_value"}
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key"}}, "required": ["key"]}
_BARE_TOOL = {"type": "function", "function": {"name": "probe_listed"}}
_TOOL = {"type": "function", "function": {"name": "probe_listed", "description": "A tool", "parameters": _PARAMETERS}}


@dataclass(frozen=True)
class CallTraits:
    """The shape of an assistant message whose calls a template writes."""

    has_arguments_as_text: bool
    has_no_content: bool

    def shaped(self, message: Message) -> Message:
        if self.has_arguments_as_text:
            message = with_arguments(message, json_text)
        return {**message, "content": None} if self.has_no_content else message


class TemplateTraits:
    def __init__(self, template: ChatTemplate, has_tools: bool) -> None:
        """`has_tools` says that every request will offer tools, as some templates require."""
        self._template, self._always_tools = template, [_TOOL] if has_tools else None
        self.wants_alternation = bool(self._text([_USER])) and not self._text([_USER, _USER])
        systems = [{"role": "system", "content": f"probe_system_{number}"} for number in range(3)]
        written = self._text([*systems[:2], _USER, _ANSWER, systems[2], _USER])
        self.keeps_later_systems = all(each["content"] in written for each in systems)
        asked, answered = self._text([systems[0], _USER]), self._text([systems[0], _USER, _ANSWER])
        self.drops_system_unless_asked = "probe_system" in asked and bool(answered) and "probe_system" not in answered
        self.lists_tools = "probe_listed" in self._text([_USER], [_TOOL])
        self.needs_whole_tools = self.lists_tools and not self._text([_USER], [_BARE_TOOL])
        shapes = (CallTraits(as_text, no_content) for no_content in (False, True) for as_text in (False, True))
        self.calls = next(filter(self._writes_call, shapes), None)  # None if it writes none
        self.writes_results = "probe_result" in self._exchange(self.calls or CallTraits(False, False))
        unset, off = self._text([_USER]), self._text([_USER], enable_thinking=False, thinking=False)
        self.has_thinking_switch = off != self._text([_USER], enable_thinking=True, thinking=True)
        self.thinks_by_default = unset != off
        by_effort = {effort: self._text([_USER], reasoning_effort=effort) for effort in get_args(Effort)}
        self.efforts = [effort for effort, text in by_effort.items() if text]  # those that it takes
        if set(by_effort.values()) <= {"", unset}:
            self.efforts = []

    def _writes_call(self, shape: CallTraits) -> bool:
        text = self._exchange(shape)
        is_intact = "probe_value" in text and not any(f"{quote}probe_value" in text for quote in ('\\"', "'"))
        return "probe_called" in text and is_intact

    def _exchange(self, shape: CallTraits) -> str:
        call = {"id": _ID, "type": "function", "function": {"name": "probe_called", "arguments": _ARGUMENTS}}
        calling = shape.shaped({"role": "assistant", "content": "", "tool_calls": [call]})
        return self._text([_USER, calling, {"role": "tool", "tool_call_id": _ID, "content": "probe_result"}], [_TOOL])

    def _text(self, messages: list[Message], tools: list[dict[str, Any]] | None = None, **variables: Any) -> str:
        try:
            return self._template.render(
                messages, tools or self._always_tools, True, {CLOCK: "2000-01-01", **variables}
            )
        except RequestError:
            return ""
