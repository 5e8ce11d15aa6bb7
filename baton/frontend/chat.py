"""Makes a chat's prompt with the model's template, in the model's own formats for tools and reasoning."""

import contextlib
import re
from typing import Any, get_args

from baton.errors import RequestError
from baton.frontend import history
from baton.frontend.history import Message
from baton.frontend.messages import ToolOptions
from baton.frontend.parameters import Effort, PromptOptions
from baton.frontend.template_traits import TemplateTraits
from baton.text.arguments import JsonArguments
from baton.text.chat_template import ChatTemplate
from baton.text.reply import Thinking
from baton.text.reply_formats import REASONING_FORMATS, TOOL_FORMATS, ReasoningFormat, format_in

_EFFORTS = get_args(Effort)
_EFFORT_BUDGETS = {"minimal": 256, "low": 1024, "medium": 8192}  # for a template that knows no efforts
_VERBOSITY = {"low": "Keep your answers brief.", "high": "Give thorough, detailed answers."}
_END_OF_PREFILL = "\ue000end of prefill\ue000"
_EMPTY_TOOL = {"name": "", "description": "", "parameters": {"type": "object", "properties": {}}}


class ChatRenderer:
    """One chat template, with the formats that its model uses."""

    def __init__(self, template: ChatTemplate, tool_parser: str, reasoning_parser: str, has_tools: bool) -> None:
        """`has_tools` says that it serves the requests that offer tools."""
        self._template, self._traits = template, TemplateTraits(template, has_tools)
        known = format_in(template.source, TOOL_FORMATS)
        self.calls = TOOL_FORMATS.get(tool_parser) or known or TOOL_FORMATS["hermes"]
        # A template of an unknown format would teach the model calls that nothing here reads.
        self._uses_own_tools = bool(
            known or (tool_parser != "auto" and (self._traits.lists_tools or self._traits.calls))
        )
        self.finds_calls = tool_parser != "off"
        self.reasoning = REASONING_FORMATS.get(reasoning_parser)
        if reasoning_parser == "auto":
            self.reasoning = format_in(template.source, REASONING_FORMATS)
        if has_tools and self.calls.channels:
            self.reasoning = self.calls.channels
        known_efforts = (self.reasoning and self.reasoning.efforts) or _EFFORTS
        self._efforts = [effort for effort in self._traits.efforts if effort in known_efforts]

    def render(self, messages: list[Message], options: PromptOptions, tools: ToolOptions) -> str:
        if options.verbosity in _VERBOSITY:  # a new system message would displace the template's own
            messages = history.with_instruction(messages, _VERBOSITY[options.verbosity], "user")
        if not options.continue_final_message:
            return self._render(messages, options, tools.offered, options.add_generation_prompt)
        if "tool_calls" in (last := messages[-1]):
            raise RequestError("a message with tool calls cannot be continued", "continue_final_message")
        if (marks := self.reasoning) and messages[1:] and _is_open_reasoning(last["content"], marks):
            # A template would write it as an answer, after a reasoning of its own.
            prompt = self._render(messages[:-1], options, tools.offered, True)
            if not prompt.rstrip().endswith(marks.end):
                return re.sub(rf"{re.escape(marks.begin)}\s*\Z", "", prompt) + last["content"]
        marked = [*messages[:-1], {**last, "content": last["content"] + _END_OF_PREFILL}]
        prompt, mark, _ = self._render(marked, options, tools.offered, False).rpartition(_END_OF_PREFILL)
        if not mark:
            raise RequestError("the model's chat template leaves the final message out", "continue_final_message")
        return prompt

    def thinking_after(self, prompt: str, options: PromptOptions, prefill: str, may_look_alike: bool) -> Thinking:
        """Says whether the reply reasons. Under a format that `may_look_alike` reasoning, the model cannot choose."""
        if not (marks := self.reasoning):
            return Thinking.NEVER
        if options.continue_final_message:
            return Thinking.BEGUN if prefill.rfind(marks.begin) > prefill.rfind(marks.end) else Thinking.NEVER
        if marks.has_channels:
            return Thinking.MAYBE
        tail = prompt[-100:].rstrip()
        if tail.endswith(marks.end):
            return Thinking.NEVER
        if tail.endswith(marks.begin.rstrip()):
            return Thinking.BEGUN
        if not may_look_alike:
            return Thinking.MAYBE
        is_on = self._variables(options).get("enable_thinking", self._traits.thinks_by_default)
        return Thinking.ALWAYS if self._traits.has_thinking_switch and is_on else Thinking.NEVER

    def thinking_budget(self, options: PromptOptions, given: int | None) -> int | None:
        if options.reasoning_effort == "none":
            return 0
        if given is not None:
            return given if given >= 0 else None
        return None if self._efforts else _EFFORT_BUDGETS.get(options.reasoning_effort or "")

    def _render(
        self, messages: list[Message], options: PromptOptions, tools: list[dict[str, Any]], opens_turn: bool
    ) -> str:
        traits = self._traits
        if not traits.keeps_later_systems:
            messages = history.with_one_system_message(messages)
        if tools and not (self._uses_own_tools and traits.lists_tools):
            messages, tools = history.with_tools_described(messages, tools, self.calls), []
        elif traits.needs_whole_tools:
            tools = [{**tool, "function": _EMPTY_TOOL | tool["function"]} for tool in tools]
        if traits.drops_system_unless_asked:
            messages = history.with_system_in_last_question(messages)
        messages = self._with_history_as_written(messages)
        settings = tools or None, opens_turn, self._variables(options)
        if not traits.wants_alternation:
            with contextlib.suppress(RequestError):
                return self._template.render(messages, *settings)
        for has_system_role in (True, False):
            with contextlib.suppress(RequestError):
                return self._template.render(history.alternating(messages, has_system_role), *settings)
        return self._template.render(messages, *settings)  # raises the error about the messages as they were sent

    def _with_history_as_written(self, messages: list[Message]) -> list[Message]:
        messages = list(history.with_results_in_order(messages))
        if not self.calls.triggers:
            messages = list(history.one_call_each(messages))
        if self.calls.ids != "any":
            messages = list(history.with_native_ids(messages, self.calls))
        return list(map(self._as_written, messages))

    def _as_written(self, message: Message) -> Message:
        traits, has_calls = self._traits, "tool_calls" in message
        if self.reasoning and self.reasoning.has_channels and "reasoning_content" in message:
            # Its template has one place for all that comes before a call.
            thought = "\n\n".join(filter(None, [message["reasoning_content"], message["content"] if has_calls else ""]))
            message = {
                **message,
                self.reasoning.history_key: thought,
                "content": "" if has_calls else message["content"],
            }
        if message["role"] == "tool" and not (self._uses_own_tools and traits.writes_results):
            return history.result_as_text(message)
        if not has_calls:
            return message
        if self.calls.arguments != JsonArguments():  # only JSON can write arguments that are not an object
            message = history.with_arguments(message, lambda given: given if isinstance(given, dict) else {})
        if self._uses_own_tools and traits.calls:
            return traits.calls.shaped(message)
        return history.calls_as_text(message, self.calls)

    def _variables(self, options: PromptOptions) -> dict[str, Any]:
        """Returns the template's variables: those that `reasoning_effort` stands for, then the client's own."""
        given, variables = options.chat_template_kwargs or {}, dict[str, Any]()
        if effort := options.reasoning_effort:
            variables["enable_thinking"] = effort != "none"
        if effort and self._efforts:
            distances = {known: abs(_EFFORTS.index(known) - _EFFORTS.index(effort)) for known in self._efforts[::-1]}
            variables["reasoning_effort"] = min(distances, key=distances.__getitem__)
        variables |= given
        if "enable_thinking" in variables:  # DeepSeek's and Granite's name for it
            variables.setdefault("thinking", variables["enable_thinking"])
        return variables


def _is_open_reasoning(text: str, marks: ReasoningFormat) -> bool:
    return text.lstrip().startswith(marks.begin) and marks.end not in text
