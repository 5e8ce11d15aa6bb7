"""Reads a body of OpenAI's Responses API: its items, tools and text format."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from baton.api.bodies import Json
from baton.api.conversation import Conversation, image_at, unsupported
from baton.api.generating import GeneratingBody
from baton.errors import RequestError
from baton.frontend.formats import ResponseFormat
from baton.frontend.messages import MAX_MESSAGES, MAX_TOOLS, ChatMessage, ToolOptions
from baton.frontend.parameters import Effort, TopLogprobs, Verbosity
from baton.frontend.strict import OpenObject
from baton.grammars.dialects import without_anchors
from baton.text.image_marks import MarkedImage, has_marks, join_parts

MAX_ITEMS = 4 * MAX_MESSAGES
_CALL_TYPES = {"function": "function_call", "custom": "custom_tool_call"}
_ITEM_TYPES = "message, function_call, function_call_output, custom_tool_call, custom_tool_call_output, reasoning"
_FUNCTION_KEYS = ("name", "description", "parameters", "strict")


class ReasoningOptions(OpenObject):
    effort: Effort | None = None
    summary: str | None = None  # the whole reasoning is returned in any case


class TextOptions(OpenObject):
    format: dict[str, Any] = Field(default_factory=lambda: {"type": "text"})
    verbosity: Verbosity | None = None


class ResponsesBody(GeneratingBody):
    input: list[dict[str, Any]] = Field([], max_length=MAX_ITEMS, fail_fast=True)
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=1, lt=2**63)
    tools: list[dict[str, Any]] = Field([], max_length=MAX_TOOLS)
    tool_choice: Literal["auto", "none", "required"] | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    include: list[str] = Field([], max_length=64)
    top_logprobs: TopLogprobs = 0
    store: bool = True
    previous_response_id: str | None = None  # its items are in `input` by now
    metadata: dict[str, Annotated[str, Field(max_length=512)]] = Field({}, max_length=64)

    @field_validator("input", mode="before")
    @classmethod
    def _text_as_item(cls, given: Any) -> Any:
        return [{"role": "user", "content": given}] if isinstance(given, str) else given

    def translate_options(self) -> None:
        """Sets the parameters that this API spells in its own way."""
        self.reasoning_effort = self.reasoning.effort or self.reasoning_effort
        self.verbosity = self.text.verbosity or self.verbosity
        if (wanted := self.text.format) != {"type": "text"}:
            if self.response_format:
                raise RequestError("give text.format or another format, not both", "text.format")
            if wanted.get("type") == "json_schema":
                if not isinstance(wanted.get("schema"), dict):
                    raise RequestError("text.format of type 'json_schema' needs a 'schema'", "text.format.schema")
                wanted = {"type": "json", "schema": wanted["schema"]}
            try:
                self.response_format = ResponseFormat.checked(wanted)
            except RequestError as error:
                raise RequestError(f"text.format.{error.for_operator}", "text.format", private=error.private) from None

    def messages(self) -> list[ChatMessage]:
        if not self.input:
            raise RequestError("input is missing or empty", "input")
        conversation = Conversation("input")
        if self.instructions:
            conversation.say("system", self.instructions)
        for index, item in enumerate(self.input):
            _add_item(conversation, item, f"input.{index}")
        return conversation.messages()

    def tool_options(self) -> tuple[ToolOptions, dict[str, Json]]:
        """Returns the tools in a chat's form, and for each one's name there, the fields that its calls begin with."""
        functions, call_heads = [], {}
        for tool, place in self._flat_tools():
            if str(tool.get("type")) not in _CALL_TYPES or not isinstance(tool.get("name"), str):
                if "function" in tool:
                    raise RequestError("here a tool's name stands beside its type, not in 'function'", place)
                raise unsupported(tool, place, "function, custom, namespace")
            functions.append({**_function(tool), "name": _full_name(tool)})
            named = {key: tool[key] for key in ("namespace", "name") if tool.get(key)}
            call_heads[_full_name(tool)] = {"type": _CALL_TYPES[tool["type"]], **named}
        tools = [{"type": "function", "function": function} for function in functions]
        options = {"tools": tools, "tool_choice": self._choice(), "parallel_tool_calls": self.parallel_tool_calls}
        return ToolOptions.checked(options), call_heads

    def _flat_tools(self) -> Iterator[tuple[Json, str]]:
        for index, tool in enumerate(self.tools):
            match tool:
                case {"type": "namespace", "name": str(namespace), "tools": list(inner)}:
                    for each in inner:
                        yield {**each, "namespace": namespace} if isinstance(each, dict) else {}, f"tools.{index}.tools"
                case _:
                    yield tool, f"tools.{index}"

    def _choice(self) -> str | Json:
        match self.tool_choice:
            case str():
                return self.tool_choice
            case {"type": "allowed_tools", "tools": list(some)}:
                allowed = {"mode": self.tool_choice.get("mode", "auto"), "tools": list(map(_named_function, some))}
                return {"type": "allowed_tools", "allowed_tools": allowed}
        return _named_function(self.tool_choice)


def _function(tool: Json) -> Json:
    """Returns a tool as a function. A custom tool takes one text, which a regex can limit."""
    if tool["type"] == "function":
        return {key: tool[key] for key in _FUNCTION_KEYS if tool.get(key) is not None}
    text: Json = {"type": "string"}
    match tool.get("format"):
        case {"type": "grammar", "syntax": "regex", "definition": str(pattern)}:
            text["pattern"] = f"^(?:{without_anchors(pattern)})$"
        case {"type": "grammar", "syntax": "lark", "definition": str(rules)}:
            text["description"] = f"A text of this Lark grammar:\n{rules}"
        case None | {"type": "text"}:
            pass
        case other:
            raise unsupported(other, "tools.format", "text, grammar")
    parameters = {"type": "object", "properties": {"input": text}, "required": ["input"]}
    return {"description": tool.get("description"), "parameters": parameters}


def _full_name(named: Json) -> str:
    return f"{named['namespace']}.{named['name']}" if named.get("namespace") else named["name"]


def _named_function(choice: Any) -> Json:
    match choice:
        case {"type": "function" | "custom", "name": str()}:
            return {"type": "function", "function": {"name": _full_name(choice)}}
    raise unsupported(choice, "tool_choice", "function, custom, allowed_tools")


def _add_item(conversation: Conversation, item: Json, place: str) -> None:
    match item if item.get("type") else {**item, "type": "message"}:
        case {"type": "message", "role": "system" | "developer" | "user" | "assistant" as role, "content": content}:
            conversation.say(role, _text_of(content, f"{place}.content"))
        case {"type": "function_call", "call_id": str(call_id), "name": str(), "arguments": str(arguments)}:
            conversation.call(call_id, _full_name(item), arguments)
        case {"type": "custom_tool_call", "call_id": str(call_id), "name": str(), "input": str(text)}:
            conversation.call(call_id, _full_name(item), {"input": text})
        case {"type": "function_call_output" | "custom_tool_call_output", "call_id": str(call_id), "output": output}:
            conversation.answer_call(call_id, _text_of(output, f"{place}.output"))
        case {"type": "reasoning"}:
            if has_marks(text := _text_of(item.get("content") or item.get("summary") or "", f"{place}.content")):
                raise RequestError(f"{place}: reasoning cannot hold an image", place)
            conversation.reason(text)
        case typed:
            raise unsupported(typed, place, _ITEM_TYPES)


def _text_of(content: Any, place: str) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise RequestError(f"{place}: must be a text or a list of parts", place)
    texts: list[str | MarkedImage] = []
    for index, part in enumerate(content):
        match part:
            case {"type": "input_text" | "output_text" | "reasoning_text" | "summary_text" | "text", "text": str(text)}:
                texts.append(text)
            case {"type": "refusal", "refusal": str(text)}:
                texts.append(text)
            case {"type": "input_image", "image_url": str(url)}:
                texts.append(image_at(url, part.get("detail"), f"{place}.{index}"))
            case {"type": "input_image", "file_id": str()}:
                raise RequestError(f"{place}.{index}: give an image_url; files are not stored here", f"{place}.{index}")
            case _:
                raise unsupported(part, f"{place}.{index}", "input_text, input_image, output_text, refusal")
    return join_parts(texts)
