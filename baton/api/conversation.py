"""Gathers the items or blocks of a conversation into chat messages."""

from typing import Any

from baton.api.bodies import Json
from baton.errors import RequestError
from baton.frontend.messages import MAX_MESSAGES, ChatMessage, marked_image
from baton.text.image_marks import MarkedImage


class Conversation:
    """An assistant's reasoning, text and calls arrive apart, and make one message."""

    def __init__(self, param: str) -> None:
        self._param = param
        self._messages: list[Json] = []

    @property
    def _is_open(self) -> bool:
        """Whether the last message is an assistant's, which can take more."""
        return bool(self._messages) and self._messages[-1]["role"] == "assistant"

    def say(self, role: str, text: str) -> None:
        last = self._messages[-1] if self._is_open else {}
        if role == "assistant" and last and ("tool_calls" in last or not last["content"]):
            last["content"] += text
        else:
            self._add({"role": role, "content": text})

    def reason(self, text: str) -> None:
        if text:
            if not self._is_open or self._messages[-1]["content"] or "tool_calls" in self._messages[-1]:
                self._add({"role": "assistant", "content": ""})
            last = self._messages[-1]
            last["reasoning_content"] = "\n\n".join(filter(None, [last.get("reasoning_content"), text]))

    def call(self, call_id: str, name: str, arguments: str | Json) -> None:
        if not self._is_open:
            self._add({"role": "assistant", "content": ""})
        function = {"name": name, "arguments": arguments}
        self._messages[-1].setdefault("tool_calls", []).append({"id": call_id, "function": function})

    def answer_call(self, call_id: str | None, text: str) -> None:
        self._add({"role": "tool", "content": text, "tool_call_id": call_id})

    def messages(self) -> list[ChatMessage]:
        if not self._messages:
            raise RequestError(f"{self._param} holds no message", self._param)
        return list(map(ChatMessage.checked, self._messages))

    def _add(self, message: Json) -> None:
        if len(self._messages) == MAX_MESSAGES:
            raise RequestError(f"{self._param} has more than the limit of {MAX_MESSAGES} messages", self._param)
        self._messages.append(message)


def image_at(url: str, detail: Any, place: str) -> MarkedImage:
    try:
        return marked_image(url, detail)
    except ValueError as error:
        raise RequestError(f"{place}: {error}", place) from None


def unsupported(given: Any, place: str, supported: str) -> RequestError:
    """Returns the error for a typed object that is of another type than those `supported`, or is malformed."""
    kind = given.get("type") if isinstance(given, dict) else None
    if not isinstance(kind, str):
        return RequestError(f"{place}: must be an object with a type; supported: {supported}", place)
    if kind in supported.split(", "):
        return RequestError(f"{place}: a field of this {kind} is missing or of the wrong type", place)
    return RequestError(f"{place}: the type {kind[:100]!r} is not supported; supported: {supported}", place)
