"""Reads recorded conversations as sessions, in which each turn of the assistant's is one request."""

import itertools
from pathlib import Path

from baton.evals.load.workloads import Call, Recording, UserSession
from baton.rows import DataRow, read_jsonl

_CHARS_PER_TOKEN = 4


def read_conversations(path: Path, output_tokens: int, most_requests: int) -> tuple[UserSession, ...]:
    sessions = []
    for number, row in enumerate(read_jsonl(path, ("messages", "tools"))):
        if most_requests <= 0:
            break
        sessions.append(UserSession(_calls(row, number, output_tokens)[:most_requests]))
        most_requests -= len(sessions[-1].calls)
    return tuple(sessions)


def _calls(row: DataRow, number: int, output_tokens: int) -> tuple[Call, ...]:
    messages = row.get("messages", list, "a list of messages")
    tools = row.get("tools", list, "a list of tools") if "tools" in row.fields else []
    if not all(isinstance(message, dict) and isinstance(message.get("role"), str) for message in messages):
        row.refuse("each message should be an object with a role")
    roles = [*(message["role"] for message in messages), "assistant"]  # a last question is asked too
    ends = [end for end in range(1, len(roles)) if roles[end] == "assistant" and roles[end - 1] != "assistant"]
    if not ends:
        row.refuse("it has no message for the assistant to answer")
    chars = list(itertools.accumulate((len(str(message)) for message in messages), initial=len(str(tools))))
    return tuple(
        Call(((f"row {number}", chars[end] // _CHARS_PER_TOKEN),), output_tokens, Recording(messages, end, tools))
        for end in ends
    )
