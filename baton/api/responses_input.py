"""Reads a body of OpenAI's Responses API: its items, tools and text format."""

from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from baton.api.bodies import Json
from baton.api.conversation import Conversation, unsupported
from baton.api.generating import GeneratingBody
from baton.errors import RequestError
from baton.frontend.formats import ResponseFormat
from baton.frontend.messages import MAX_MESSAGES, MAX_TOOLS, ChatMessage, ToolOptions
from baton.frontend.parameters import Effort, TopLogprobs, Verbosity
from baton.frontend.strict import OpenObject

MAX_ITEMS = 4 * MAX_MESSAGES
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
                raise RequestError(f"text.format.{error}", "text.format") from None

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
        """Returns the tools in a chat's form, and how a call names each tool that is in a namespace."""
        functions, namespaced = [], {}
        for index, tool in enumerate(self.tools):
            match tool:
                case {"type": "function"}:
                    functions.append(_function(tool))
                case {"type": "namespace", "name": str(namespace), "tools": list(inner)}:
                    for each in inner:
                        if not isinstance(each, dict) or each.get("type") != "function":
                            raise unsupported(each, f"tools.{index}.tools", "function")
                        functions.append(
                            {**_function(each), "name": (name := _full_name({**each, "namespace": namespace}))}
                        )
                        namespaced[name] = {"namespace": namespace, "name": each.get("name")}
                case _:
                    raise unsupported(tool, f"tools.{index}", "function, namespace")
        tools = [{"type": "function", "function": function} for function in functions]
        options = {"tools": tools, "tool_choice": self._choice(), "parallel_tool_calls": self.parallel_tool_calls}
        return ToolOptions.checked(options), namespaced

    def _choice(self) -> str | Json:
        match self.tool_choice:
            case str():
                return self.tool_choice
            case {"type": "allowed_tools", "tools": list(some)}:
                allowed = {"mode": self.tool_choice.get("mode", "auto"), "tools": list(map(_named_function, some))}
                return {"type": "allowed_tools", "allowed_tools": allowed}
        return _named_function(self.tool_choice)


def _function(tool: Json) -> Json:
    if "function" in tool:
        raise RequestError("in this API a tool's name and parameters stand beside its type, not in 'function'", "tools")
    return {key: tool[key] for key in _FUNCTION_KEYS if tool.get(key) is not None}


def _full_name(named: Json) -> str:
    return f"{named['namespace']}.{named.get('name')}" if named.get("namespace") else named["name"]


def _named_function(choice: Any) -> Json:
    match choice:
        case {"type": "function", "name": str()}:
            return {"type": "function", "function": {"name": _full_name(choice)}}
    raise unsupported(choice, "tool_choice", "function, allowed_tools")


def _add_item(conversation: Conversation, item: Json, place: str) -> None:
    match item if item.get("type") else {**item, "type": "message"}:
        case {"type": "message", "role": "system" | "developer" | "user" | "assistant" as role, "content": content}:
            conversation.say(role, _text_of(content, f"{place}.content"))
        case {"type": "function_call", "call_id": str(call_id), "name": str(), "arguments": str(arguments)}:
            conversation.call(call_id, _full_name(item), arguments)
        case {"type": "function_call_output", "call_id": str(call_id), "output": output}:
            conversation.answer_call(call_id, _text_of(output, f"{place}.output"))
        case {"type": "reasoning"}:
            conversation.reason(_text_of(item.get("content") or item.get("summary") or "", f"{place}.content"))
        case typed:
            raise unsupported(typed, place, "message, function_call, function_call_output, reasoning, item_reference")


def _text_of(content: Any, place: str) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise RequestError(f"{place}: must be a text or a list of parts", place)
    texts = []
    for index, part in enumerate(content):
        match part:
            case {"type": "input_text" | "output_text" | "reasoning_text" | "summary_text" | "text", "text": str(text)}:
                texts.append(text)
            case {"type": "refusal", "refusal": str(text)}:
                texts.append(text)
            case _:
                raise unsupported(part, f"{place}.{index}", "input_text, output_text, refusal")
    return "\n".join(texts)
