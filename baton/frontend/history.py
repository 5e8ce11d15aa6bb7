"""Reshapes a conversation into one that a model's chat template can write without losing any of it."""

import hashlib
import itertools
import re
from collections.abc import Callable, Iterator
from typing import Any

from baton.text.arguments import JsonArguments, json_text
from baton.text.reply_formats import NAME, ToolFormat

Message = dict[str, Any]


def with_instruction(messages: list[Message], text: str, role: str = "system") -> list[Message]:
    """Adds text to the system message. If there is none, it becomes one, or joins the first message of `role`."""
    at = next((at for at, each in enumerate(messages) if each["role"] == "system" or each["role"] == role), None)
    if at is None or (at and role == "system"):
        return [{"role": "system", "content": text}, *messages]
    return [*messages[:at], {**messages[at], "content": f"{messages[at]['content']}\n\n{text}"}, *messages[at + 1 :]]


def with_one_system_message(messages: list[Message]) -> list[Message]:
    """Joins the leading system messages, and makes the later ones the user's."""
    leading, rest = _system_and_rest(messages, True)
    return [_joined(leading), *rest] if leading else rest


def with_tools_described(messages: list[Message], tools: list[dict[str, Any]], calls: ToolFormat) -> list[Message]:
    if calls.lists_tools_in_system_message:
        if messages[0]["role"] != "system":
            messages = with_instruction(messages, "You are a helpful assistant with some tools.")
        return [{**messages[0], "tools": json_text([tool["function"] for tool in tools])}, *messages[1:]]
    listed = "\n".join(json_text(tool["function"]) for tool in tools)
    arguments = "{...}" if calls.arguments == JsonArguments() else calls.arguments.write({"PARAMETER": "VALUE"})
    example = calls.write([(NAME, arguments)])
    return with_instruction(messages, f"These functions are available:\n{listed}\nTo call one, write:\n{example}")


def calls_as_text(message: Message, calls: ToolFormat) -> Message:
    functions = [call["function"] for call in message["tool_calls"]]
    written = calls.write([(each["name"], calls.arguments.write(each["arguments"])) for each in functions])
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return {**rest, "content": "\n".join(filter(None, [message["content"], written]))}


def with_arguments(message: Message, change: Callable[[Any], Any]) -> Message:
    calls = [
        {**call, "function": {**call["function"], "arguments": change(call["function"]["arguments"])}}
        for call in message["tool_calls"]
    ]
    return {**message, "tool_calls": calls}


def result_as_text(message: Message) -> Message:
    return {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}


def with_native_ids(messages: list[Message], calls: ToolFormat) -> Iterator[Message]:
    """Renames the calls as the template requires. A new turn renames no earlier call, so its KV stays cached."""
    numbers, renamed = itertools.count(), dict[str, str]()

    def native(given: str, name: str) -> str:
        if calls.ids == "numbered":
            return f"functions.{name}:{next(numbers)}"
        is_native = re.fullmatch("[a-zA-Z0-9]{9}", given)
        return given if is_native else hashlib.sha256(given.encode(errors="replace")).hexdigest()[:9]

    for message in messages:
        if "tool_calls" in message:
            given = [call.get("id", "") for call in message["tool_calls"]]
            own = [
                {**call, "id": native(call.get("id", ""), call["function"]["name"])} for call in message["tool_calls"]
            ]
            renamed |= {old: call["id"] for old, call in zip(given, own, strict=True)}
            message = {**message, "tool_calls": own}
        elif message["role"] == "tool":
            old = message.get("tool_call_id", "")
            message = {**message, "tool_call_id": renamed.get(old) or native(old, message.get("name", "unknown"))}
        yield message


def with_results_in_order(messages: list[Message]) -> Iterator[Message]:
    """Puts results in the order of their calls, since most templates show no ids."""
    places: dict[str | None, int] = {}
    for is_result, group in itertools.groupby(messages, lambda each: each["role"] == "tool"):
        neighbours = list(group)
        if is_result:
            neighbours.sort(key=lambda result: places.get(result.get("tool_call_id"), len(places)))
        else:
            places = {call.get("id"): at for at, call in enumerate(neighbours[-1].get("tool_calls", []))}
        yield from neighbours


def one_call_each(messages: list[Message]) -> Iterator[Message]:
    """Turns a message with several calls into one message for each, which its result follows."""
    at = 0
    while at < len(messages):
        message, first = messages[at], at + 1
        at = next((end for end in range(first, len(messages)) if messages[end]["role"] != "tool"), len(messages))
        if len(calls := message.get("tool_calls", [])) < 2:
            yield from messages[first - 1 : at]
            continue
        answered = {result.get("tool_call_id") for result in messages[first:at]}
        calls = sorted(calls, key=lambda call: call.get("id") not in answered)
        for call, result in itertools.zip_longest(calls, messages[first:at]):
            if call:
                yield {**message, "tool_calls": [call]}
                message = {"role": "assistant", "content": ""}
            if result:
                yield result


def ends_with_results(messages: list[Message]) -> bool:
    """Says whether a tool has answered since the assistant last spoke."""
    return next((each["role"] == "tool" for each in reversed(messages) if each["role"] in ("tool", "assistant")), False)


def with_system_in_last_question(messages: list[Message]) -> list[Message]:
    """Moves the system message to where Mistral's first templates write it, which they do only if that is the end."""
    at = next((at for at in reversed(range(len(messages))) if messages[at]["role"] == "user"), None)
    if at is None or at == len(messages) - 1 or messages[0]["role"] != "system":
        return messages
    return [*messages[1:at], _joined([messages[0], messages[at]]), *messages[at + 1 :]]


def alternating(messages: list[Message], has_system_role: bool) -> list[Message]:
    """Regroups a chat for a template that wants user and assistant to alternate, as Gemma's and Mistral's do.

    The text keeps its order, neighbours of one role are joined, and the user speaks first. With `has_system_role`,
    leading system messages keep their role. All other system messages become the user's.
    """
    leading, rest = _system_and_rest(messages, has_system_role)
    if not rest or rest[0]["role"] == "assistant":
        rest.insert(0, {"role": "user", "content": ""})
    turns: list[Message] = []
    for role, group in itertools.groupby(leading + rest, lambda each: each["role"]):
        neighbours = list(group)
        if role == "user" and turns and turns[-1]["role"] == "tool":
            turns.append({"role": "assistant", "content": ""})
        turns += neighbours if role == "tool" else [_joined(neighbours)]
    return turns


def _joined(messages: list[Message]) -> Message:
    joined = {**messages[-1], "content": "\n\n".join(message["content"] for message in messages if message["content"])}
    if calls := [call for message in messages for call in message.get("tool_calls", [])]:
        joined["tool_calls"] = calls
    return joined


def _system_and_rest(messages: list[Message], has_system_role: bool) -> tuple[list[Message], list[Message]]:
    leading = list(itertools.takewhile(lambda each: has_system_role and each["role"] == "system", messages))
    return leading, [
        {**each, "role": "user"} if each["role"] == "system" else each for each in messages[len(leading) :]
    ]
