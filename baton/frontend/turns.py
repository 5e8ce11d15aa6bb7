"""Regroups a conversation for a template that wants user and assistant to alternate, as Gemma's and Mistral's do."""

import itertools
from typing import Any

Message = dict[str, Any]


def alternating(messages: list[Message], has_system_role: bool) -> list[Message]:
    """Returns the same text in the same order, with neighbours of one role joined and the user speaking first.

    With `has_system_role`, leading system messages keep their role. All other system messages become the user's.
    """
    leading = len(list(itertools.takewhile(_is_system, messages))) if has_system_role else 0
    rest = [{**message, "role": "user"} if _is_system(message) else message for message in messages[leading:]]
    if not rest or rest[0]["role"] == "assistant":
        rest.insert(0, {"role": "user", "content": ""})
    turns: list[Message] = []
    for role, group in itertools.groupby([*messages[:leading], *rest], lambda message: message["role"]):
        neighbours = list(group)
        turns += neighbours if role == "tool" else [_joined(neighbours)]
    return turns


def _is_system(message: Message) -> bool:
    return message["role"] == "system"


def _joined(messages: list[Message]) -> Message:
    joined = {**messages[-1], "content": "\n\n".join(message["content"] for message in messages if message["content"])}
    if calls := [call for message in messages for call in message.get("tool_calls", [])]:
        joined["tool_calls"] = calls
    return joined
