"""Reads a body of Anthropic's Messages API: its blocks, tools and options."""

import base64
import hashlib
import re
from collections.abc import Iterator
from typing import Any, Literal

from pydantic import Field

from baton.api.bodies import Json
from baton.api.conversation import Conversation, unsupported
from baton.api.generating import GeneratingBody
from baton.errors import RequestError
from baton.frontend.formats import ResponseFormat
from baton.frontend.messages import MAX_MESSAGES, MAX_TOOLS, ChatMessage, ToolOptions
from baton.frontend.parameters import MAX_STOP_STRINGS, Effort, StopString
from baton.frontend.strict import OpenObject
from baton.text.arguments import json_text
from baton.text.image_marks import MarkedImage, join_parts

NO_THREADS = "thread_unsupported_request"  # at this code, the tool runner of Anthropic's client goes on without one
_HIDDEN_THINKING = "thinking-v1:"
# Claude Code opens its system prompt with this line, and a hash that changes with each request.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n?")
_TOOL_KEYS = {"name": "name", "description": "description", "input_schema": "parameters", "strict": "strict"}
_CHOICES = {"auto": "auto", "any": "required", "none": "none"}


class Turn(OpenObject):
    refused_keys = ("tool_calls",)
    role: Literal["user", "assistant", "system"]
    content: Any


class ThinkingOptions(OpenObject):
    type: Literal["enabled", "disabled", "adaptive"]
    budget_tokens: int | None = Field(None, ge=0, lt=2**31)
    display: str | None = None


class ToolChoice(OpenObject):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool = False


class OutputFormat(OpenObject):
    type: Literal["json_schema"]
    schema_: dict[str, Any] = Field(alias="schema")


class OutputConfig(OpenObject):
    effort: Effort | None = None
    format: OutputFormat | None = None


class Metadata(OpenObject):
    user_id: str | None = None


class MessagesBody(GeneratingBody):
    messages: list[Turn] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    system: Any = ""
    stop_sequences: list[StopString] = Field([], max_length=MAX_STOP_STRINGS)
    tools: list[dict[str, Any]] = Field([], max_length=MAX_TOOLS)
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: ThinkingOptions | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # where the beta had it
    metadata: Metadata = Metadata()
    context_management: dict[str, Any] = Field(default_factory=dict)
    thread: Any = None

    def as_chat(self) -> tuple[list[ChatMessage], ToolOptions]:
        """Returns the conversation and its tools, and sets the parameters that this API spells in its own way."""
        self._translate_options()
        messages = self._conversation().messages()
        if messages[-1].role == "assistant" and not messages[-1].tool_calls:
            self.continue_final_message = bool(messages[-1].content)
            if messages[-1].reasoning_content and not messages[-1].content:
                raise RequestError("the last block of an assistant's final message cannot be thinking", "messages")
            if not messages[-1].content and messages[1:]:
                del messages[-1]
        choice: str | Json = _CHOICES.get(self.tool_choice.type, "")
        if self.tool_choice.type == "tool":
            choice = {"type": "function", "function": {"name": self.tool_choice.name or ""}}
        tools = [_as_function(tool, f"tools.{index}") for index, tool in enumerate(self.tools)]
        is_parallel = not self.tool_choice.disable_parallel_tool_use
        return messages, ToolOptions.checked(
            {"tools": tools, "tool_choice": choice, "parallel_tool_calls": is_parallel}
        )

    def _translate_options(self) -> None:
        if self.thread is not None:
            raise RequestError("threads are not supported; send the whole conversation", "thread", code=NO_THREADS)
        self.stop = self.stop_sequences or self.stop
        self.user = self.metadata.user_id or self.user
        self.reasoning_effort = self.output_config.effort or self.reasoning_effort
        if self.thinking and self.thinking.type == "disabled":
            self.reasoning_effort = "none"
        elif self.thinking:
            self.chat_template_kwargs = {"enable_thinking": True, **(self.chat_template_kwargs or {})}
            if self.thinking.budget_tokens is not None:
                self.thinking_token_budget = self.thinking.budget_tokens
        if wanted := self.output_config.format or self.output_format:
            if self.response_format:
                raise RequestError("give output_config.format or another format, not both", "output_config.format")
            self.response_format = ResponseFormat.checked({"type": "json", "schema": wanted.schema_})
        edits = self.context_management.get("edits") or []
        if not isinstance(edits, list) or not all(map(_keeps_everything, edits)):
            raise RequestError(
                "context_management is not supported, other than to keep all thinking", "context_management"
            )

    def _conversation(self) -> Conversation:
        conversation = Conversation("messages")
        texts = filter(None, (_BILLING_LINE.sub("", text) for text in _texts_of(self.system, "system")))
        if system := "\n".join(texts):
            conversation.say("system", system)
        for index, turn in enumerate(self.messages):
            _add_turn(conversation, turn, f"messages.{index}.content")
        return conversation


def signature_of(thinking: str, is_hidden: bool) -> str:
    """Returns a thinking block's signature. That of hidden thinking holds its text, so that a later turn has it."""
    if is_hidden:
        return _HIDDEN_THINKING + base64.b64encode(thinking.encode()).decode()
    return base64.b64encode(hashlib.sha256(thinking.encode()).digest()).decode()


def _thinking_in(signature: Any, place: str) -> str:
    if not (isinstance(signature, str) and signature.startswith(_HIDDEN_THINKING)):
        return ""
    try:
        return base64.b64decode(signature.removeprefix(_HIDDEN_THINKING), validate=True).decode()
    except ValueError:
        raise RequestError(f"{place}: the signature is damaged", place) from None


def _keeps_everything(edit: Any) -> bool:
    return isinstance(edit, dict) and edit.get("keep") in ("all", {"type": "all"})


def _as_function(tool: Json, place: str) -> Json:
    if tool.get("type") not in (None, "custom"):
        raise unsupported(tool, place, "custom")
    if "input_schema" not in tool:
        raise RequestError(f"{place}: needs an input_schema", place)
    function = {ours: tool[theirs] for theirs, ours in _TOOL_KEYS.items() if tool.get(theirs) is not None}
    if examples := tool.get("input_examples"):
        function["description"] = (
            f"{function.get('description', '')}\nExamples of input: {json_text(examples)}".lstrip()
        )
    return {"type": "function", "function": function}


def _add_turn(conversation: Conversation, turn: Turn, place: str) -> None:
    texts: list[str | MarkedImage] = []  # neighbouring texts and images are one message

    def say_texts() -> None:
        if texts:
            conversation.say(turn.role, join_parts(texts))
            texts.clear()

    for index, block in enumerate(_blocks_of(turn.content, place) or [{"type": "text", "text": ""}]):
        match turn.role, _image_in(block, f"{place}.{index}") or _as_text(block):
            case _, {"type": "text", "text": str(text)}:
                texts.append(text)
            case "user", MarkedImage() as image:
                texts.append(image)
            case "assistant", {"type": "tool_use", "id": str(call_id), "name": str(name), "input": dict(arguments)}:
                say_texts()
                conversation.call(call_id, name, arguments)
            case "assistant", {"type": "thinking", "thinking": str(text)}:
                say_texts()
                conversation.reason(text or _thinking_in(block.get("signature"), f"{place}.{index}"))
            case "assistant", {"type": "redacted_thinking"}:  # another vendor's, which no model here can read
                pass
            case "user", {"type": "tool_result", "tool_use_id": str(call_id)}:
                # Results go before the message's texts, to follow their calls.
                result = join_parts(_result_parts(block.get("content") or "", f"{place}.{index}.content"))
                conversation.answer_call(call_id, f"Error: {result}" if block.get("is_error") else result)
            case role, _:
                others = {"assistant": ", tool_use, thinking", "user": ", image, tool_result"}.get(role, "")
                raise unsupported(block, f"{place}.{index}", f"text{others}")
    say_texts()


def _as_text(block: Any) -> Any:
    """Returns a text block for a block that only holds text, and any other as it is."""
    match block:
        case {"type": "document", "source": {"type": "text", "data": str(text)}}:
            heading = [part for key in ("title", "context") if isinstance(part := block.get(key), str)]
            return {"type": "text", "text": "\n".join([*heading, text])}
        case {"type": "tool_reference", "tool_name": str(name)}:  # every tool is in the prompt already
            return {"type": "text", "text": name}
    return block


def _image_in(block: Any, place: str) -> MarkedImage | None:
    match block:
        case {"type": "image", "source": {"type": "base64", "data": str(data)}}:
            return MarkedImage(f"data:;base64,{data}")
        case {"type": "image", "source": {"type": "url", "url": str(url)}}:
            return MarkedImage(url.strip())
        case {"type": "image", "source": source}:
            raise unsupported(source, f"{place}.source", "base64, url")
    return None


def _result_parts(content: Any, place: str) -> Iterator[str | MarkedImage]:
    for index, block in enumerate(_blocks_of(content, place)):
        yield _image_in(block, f"{place}.{index}") or _text_of(block, f"{place}.{index}", "text, image")


def _blocks_of(content: Any, place: str) -> list[Any]:
    if not isinstance(content, str | list):
        raise RequestError(f"{place}: must be a text or a list of blocks", place)
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _texts_of(content: Any, place: str) -> list[str]:
    return [_text_of(block, f"{place}.{index}", "text") for index, block in enumerate(_blocks_of(content, place))]


def _text_of(block: Any, place: str, supported: str) -> str:
    match _as_text(block):
        case {"type": "text", "text": str(text)}:
            return text
    raise unsupported(block, place, supported)
