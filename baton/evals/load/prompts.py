"""Fills a call's segments: with token ids, whose count is exact under any tokenizer, or with common words."""

import hashlib
import itertools
import json
from dataclasses import dataclass
from typing import Literal

import numpy as np

from baton.evals.client import Client, Json, RequestFailed
from baton.evals.load.workloads import Call, Recording, Segment

Form = Literal["ids", "text", "chat", "tools"]
_ORDINARY_TEXT = "Zebras, the quartermaster said, outnumber our 17 kayaks in {every} weatherproof inventory!"
_IDS_OF_MOST_VOCABULARIES = range(1000, 30000)
# After a space, each is one token of most vocabularies.
_WORDS = """
    the and for are but not you all can was one our out day get has him his how man new now old see two way who did its
    let put say she too use that with have this will your from they know want been good much some time very when come
    here just like long make many more only over such take than them well were work back call each even find give hand
    high keep last left life live look made most move must name need next open part play said same show side tell turn
    year water house world light point place small great night group state under
""".split()  # noqa: SIM905
_ROLES = {"prefix": "system", "answer": "assistant"}  # by the first word of a segment's name
_TOOLS = ("search", "read_file", "write_file", "run_command")
_PARAMETERS = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
_DESCRIPTION_TOKENS, _SALT_TOKENS = 24, 6


@dataclass(frozen=True)
class Prompts:
    ids: range
    salt: str  # prompts with different salts share no prefix
    form: Form = "ids"

    @property
    def path(self) -> str:
        return "/v1/chat/completions" if self.form in ("chat", "tools") else "/v1/completions"

    @property
    def offers_tools(self) -> bool:
        return self.form == "tools"

    def fields(self, call: Call) -> Json:
        if call.recording:
            return self._recorded(call.recording)
        if self.form in ("ids", "text"):
            return {"prompt": self.tokens(call) if self.form == "ids" else self._text(call.prompt)}
        turns = itertools.groupby(call.prompt, lambda segment: _ROLES.get(segment[0].partition(" ")[0], "user"))
        messages = [{"role": role, "content": self._text(tuple(segments))} for role, segments in turns]
        return self._as_tool_loop(messages) if self.offers_tools else {"messages": messages}

    def _as_tool_loop(self, plain: list[dict[str, str]]) -> Json:
        """Turns each answer into a tool call, and the question after it into that call's result."""
        messages: list[Json] = []
        for index, message in enumerate(plain):
            if message["role"] == "assistant":
                arguments = json.dumps({"input": message["content"]})
                function = {"name": _TOOLS[index // 2 % len(_TOOLS)], "arguments": arguments}
                call = {"id": f"call{index:05}", "type": "function", "function": function}
                messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
            elif messages and "tool_calls" in messages[-1]:
                messages.append({**message, "role": "tool", "tool_call_id": messages[-1]["tool_calls"][0]["id"]})
            else:
                messages.append(message)
        functions = [
            {"name": name, "description": self._text(((name, _DESCRIPTION_TOKENS),)), "parameters": _PARAMETERS}
            for name in _TOOLS
        ]
        return {"messages": messages, "tools": [{"type": "function", "function": each} for each in functions]}

    def _recorded(self, recording: Recording) -> Json:
        """Returns a recording with a few salted words at its start, so that it meets no earlier trial's cache."""
        first, *rest = recording.messages[: recording.length]
        words, content = self._text((("recording", _SALT_TOKENS),)), first.get("content") or ""
        salted = [{"type": "text", "text": words}, *content] if isinstance(content, list) else f"{words}\n{content}"
        tools = {"tools": recording.tools} if recording.tools else {}
        return {"messages": [{**first, "content": salted}, *rest], **tools}

    def tokens(self, call: Call) -> list[int]:
        return (self._noise(call.prompt) % len(self.ids) + self.ids.start).tolist()

    def _text(self, segments: tuple[Segment, ...]) -> str:
        return " ".join(map(_WORDS.__getitem__, (self._noise(segments) % len(_WORDS)).tolist()))

    def _noise(self, segments: tuple[Segment, ...]) -> np.ndarray:
        noise = b"".join(hashlib.shake_128(f"{self.salt}/{name}".encode()).digest(4 * n) for name, n in segments)
        return np.frombuffer(noise, "<u4")


async def ordinary_ids(client: Client) -> range:
    """A range of ids without special tokens. Those lie at a vocabulary's ends, outside the ids of plain text."""
    body: dict[str, object] = {"prompt": _ORDINARY_TEXT, "add_special_tokens": False}
    body |= {} if client.is_baton else {"content": _ORDINARY_TEXT}  # llama-server's name for it
    try:
        ids = (await client.ask("/tokenize", body))["tokens"]
        return range(min(ids), max(ids) + 1)
    except (RequestFailed, LookupError, TypeError, ValueError):
        return _IDS_OF_MOST_VOCABULARIES
