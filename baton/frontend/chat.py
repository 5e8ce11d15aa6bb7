"""A chat's prompt, and the grammar of its reply: reasoning first, then text, a format or tool calls."""

import contextlib
import itertools
import json
import re
from dataclasses import dataclass
from typing import Any

from baton.errors import RequestError
from baton.frontend.formats import as_json
from baton.frontend.messages import ToolOptions
from baton.frontend.parameters import PromptOptions
from baton.grammars import tree
from baton.text.chat_template import ChatTemplate
from baton.text.reply import AFTER_THINKING, THINK_BEGIN, THINK_END, ReplyShape, Thinking

Message = dict[str, Any]


@dataclass(frozen=True)
class CallFormat:
    trigger: str
    begin: str  # NAME stands for the tool's name
    end: str
    is_whole_reply: bool  # a reply is one call, or text

    def begin_of(self, name: str) -> str:
        return self.begin.replace("NAME", name)


CALL_FORMATS = {
    "hermes": CallFormat("<tool_call>", '<tool_call>\n{"name": "NAME", "arguments": ', "}\n</tool_call>", False),
    "llama3": CallFormat('{"name":', '{"name": "NAME", "parameters": ', "}", True),
}


class ChatRenderer:
    def __init__(self, template: ChatTemplate, tool_parser: str, reasoning_parser: str) -> None:
        source = template.source
        # GLM and Qwen3-Coder have the same tags around calls that are not JSON.
        is_hermes = "<tool_call>" in source and not re.search("<arg_key>|<function=", source)
        known = "hermes" if is_hermes else "llama3" if '"parameters"' in source else None
        self._template = template
        self._calls = CALL_FORMATS.get(tool_parser) or CALL_FORMATS[known or "hermes"]
        self._template_has_tools = bool(re.search(r"\btools\b", source)) and (bool(known) or tool_parser != "auto")
        self._wants_alternation = self._takes("user") and not self._takes("user", "user")
        self._finds_calls = tool_parser != "off"
        self._thinks = reasoning_parser == "think" or (reasoning_parser == "auto" and "think>" in source)

    def render(self, messages: list[Message], options: PromptOptions, tools: ToolOptions) -> str:
        offered = tools.tools if tools.tool_choice != "none" else []
        if not self._template_has_tools:
            messages, offered = self._tools_as_text(messages, offered), []
        settings = offered or None, options.add_generation_prompt, options.chat_template_kwargs
        if not self._wants_alternation:
            with contextlib.suppress(RequestError):
                return self._template.render(messages, *settings)
        for has_system_role in (True, False):
            with contextlib.suppress(RequestError):
                return self._template.render(_alternating(messages, has_system_role), *settings)
        return self._template.render(messages, *settings)  # raises the error about the messages as they were sent

    def _takes(self, *roles: str) -> bool:
        try:
            self._template.render([{"role": role, "content": "Hi"} for role in roles])
        except RequestError:
            return False
        return True

    def reply(
        self, prompt: str, wanted: tree.Node | None, tools: ToolOptions, drops_space: bool
    ) -> tuple[tree.Node | None, ReplyShape]:
        """Returns the reply's grammar and how to parse it, given the response format `wanted`."""
        schemas, is_required, is_single = tools.choice()
        if not (self._finds_calls or is_required):
            schemas = {}
        strict = tools.strict_tools()
        calls, thinking = self._calls, self._thinking_after(prompt, wanted)
        tags = [
            tree.tag(calls.begin_of(name), tree.arguments_of(name, schema, name in strict), calls.end)
            for name, schema in schemas.items()
        ]
        some = {"tags": tags, "stop_after_first": is_single or calls.is_whole_reply}
        only_calls = {"type": "tags_with_separator", "separator": "\n", "at_least_one": True, **some}
        is_amid_text = bool(tags) and not (is_required or wanted or calls.is_whole_reply)
        if is_amid_text:
            # Where the model may reason, this text must not stand in for the reasoning.
            excludes = [THINK_BEGIN] if thinking is Thinking.MAYBE else []
            triggered = {"type": "triggered_tags", "triggers": [calls.trigger], "at_least_one": False}
            grammar = {**triggered, "excludes": excludes, **some}
        elif tags and is_required:
            grammar = only_calls
        elif tags:
            grammar = tree.either(only_calls, wanted or _not_starting(calls.trigger, drops_space))
        else:
            grammar = wanted or {}
        if grammar and thinking is not Thinking.NEVER:
            begin = "" if thinking is Thinking.BEGUN else THINK_BEGIN
            reasoning = tree.tag(begin, {"type": "any_text"}, THINK_END)
            thought = tree.sequence(reasoning, tree.literal(AFTER_THINKING), grammar)
            grammar = tree.either(thought, grammar) if thinking is Thinking.MAYBE else thought
        begins = {calls.begin_of(name): (name, as_json(schema, "tools")) for name, schema in schemas.items()}
        return grammar or None, ReplyShape(thinking, begins, calls.end, is_amid_text)

    def _thinking_after(self, prompt: str, wanted: tree.Node | None) -> Thinking:
        tail = prompt[-100:].rstrip()
        if not self._thinks or tail.endswith(THINK_END):
            return Thinking.NEVER
        if tail.endswith(THINK_BEGIN):
            return Thinking.BEGUN
        if wanted and wanted["type"] != "json_schema":  # such a format might itself begin with the marker
            return Thinking.ALWAYS if "enable_thinking" in self._template.source else Thinking.NEVER
        return Thinking.MAYBE

    def _tools_as_text(self, messages: list[Message], tools: list[dict[str, Any]]) -> list[Message]:
        """Writes tools, calls and results as ordinary text, for a template that knows no tools."""
        plain = []
        for message in messages:
            calls = [call["function"] for call in message.get("tool_calls", [])]
            if message["role"] == "tool":
                message = {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}
            elif calls:
                texts = [self._calls.begin_of(c["name"]) + _json(c["arguments"]) + self._calls.end for c in calls]
                message = {"role": message["role"], "content": "\n".join(filter(None, [message["content"], *texts]))}
            plain.append(message)
        if not tools:
            return plain
        listed = "\n".join(_json(tool["function"]) for tool in tools)
        example = f"{self._calls.begin}{{...}}{self._calls.end}"
        guide = f"These functions are available:\n{listed}\nTo call one, write:\n{example}"
        if plain[0]["role"] == "system":
            return [{**plain[0], "content": f"{plain[0]['content']}\n\n{guide}"}, *plain[1:]]
        return [{"role": "system", "content": guide}, *plain]


def _alternating(messages: list[Message], has_system_role: bool) -> list[Message]:
    """Regroups a chat for a template that wants user and assistant to alternate, as Gemma's and Mistral's do.

    The text keeps its order, neighbours of one role are joined, and the user speaks first. With `has_system_role`,
    leading system messages keep their role. All other system messages become the user's.
    """
    leading = list(itertools.takewhile(lambda each: has_system_role and each["role"] == "system", messages))
    rest = [{**each, "role": "user"} if each["role"] == "system" else each for each in messages[len(leading) :]]
    if not rest or rest[0]["role"] == "assistant":
        rest.insert(0, {"role": "user", "content": ""})
    turns: list[Message] = []
    for role, group in itertools.groupby(leading + rest, lambda each: each["role"]):
        neighbours = list(group)
        turns += neighbours if role == "tool" else [_joined(neighbours)]
    return turns


def _joined(messages: list[Message]) -> Message:
    joined = {**messages[-1], "content": "\n\n".join(message["content"] for message in messages if message["content"])}
    if calls := [call for message in messages for call in message.get("tool_calls", [])]:
        joined["tool_calls"] = calls
    return joined


def _not_starting(prefix: str, drops_space: bool) -> tree.Node:
    """Returns the grammar of any text that does not begin with `prefix`, even once a first space is dropped."""

    def text(nor_with: str) -> str:
        departures = [re.escape(prefix[:end]) + f"[^{re.escape(prefix[end])}]" for end in range(1, len(prefix))]
        return f"(([^{re.escape(prefix[0])}{nor_with}]|{'|'.join(departures)})(.|\\n|\\r)*)?"

    return tree.regex(f"( {text('')}|{text(' ')})" if drops_space else text(""))


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
