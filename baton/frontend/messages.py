"""Chat messages and tools, as clients send them."""

import contextlib
from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator, model_validator
from pydantic_core import from_json

from baton.errors import RequestError
from baton.frontend.strict import OpenObject, StrictObject
from baton.text.image_marks import MarkedImage, join_parts

MAX_MESSAGES = 16384
MAX_TOOLS = 512
_DETAILS = None, "auto", "low", "high", "original"
_SHOWN_KEYS = "name", "description", "parameters"


class CalledFunction(OpenObject):
    name: str
    arguments: str | dict[str, Any] = Field(default_factory=dict)

    @field_validator("arguments")
    @classmethod
    def _as_templates_take_them(cls, arguments: Any) -> Any:
        """Parses the arguments, as far as they go if `max_tokens` cut them off. Text that is not JSON stays text."""
        if isinstance(arguments, str):
            with contextlib.suppress(ValueError, TypeError):
                arguments = _json_or_its_start(arguments.strip() or "{}")
        return {} if arguments is None else arguments


class ToolCall(OpenObject):
    id: str | None = None
    type: Literal["function"] = "function"
    function: CalledFunction


class ChatMessage(OpenObject):
    refused_keys = ("function_call", "audio", "images", "prefix", "partial", "tools")
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str = ""
    name: str | None = None
    reasoning_content: str | None = None
    tool_call_id: str | None = None
    tool_calls: list[ToolCall] | None = None

    @field_validator("role")
    @classmethod
    def _as_templates_call_it(cls, role: str) -> str:
        return "system" if role == "developer" else role

    @field_validator("content", mode="before")
    @classmethod
    def _join_parts(cls, content: Any) -> Any:
        if not isinstance(content, list):
            return content
        return join_parts(map(_text_or_image, content))

    @model_validator(mode="after")
    def _says_something(self) -> "ChatMessage":
        if self.role not in ("assistant", "tool") and "content" not in self.model_fields_set:
            raise ValueError("needs a content")
        self.tool_calls = self.tool_calls or None  # a template may only ask whether the key is there
        return self

    def for_template(self) -> dict[str, Any]:
        return self.model_dump(exclude_none=True, warnings=False)


Messages = Annotated[list[ChatMessage], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]


class FunctionDefinition(OpenObject):
    refused_keys = ("input_schema", "inputSchema", "schema", "arguments", "params")  # a schema under the wrong name
    name: str = Field(pattern=r"^[a-zA-Z0-9_.-]{1,128}$")
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False  # its whole schema is enforced, or it is refused


class Tool(OpenObject):
    refused_keys = ("parameters",)
    type: Literal["function"]
    function: FunctionDefinition
    strict: bool = False  # where some clients put it


class ToolOptions(StrictObject):
    tools: list[dict[str, Any]] = Field(default=[], max_length=MAX_TOOLS)
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True

    @field_validator("tools")
    @classmethod
    def _are_functions(cls, tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
        names = [Tool.model_validate(tool).function.name for tool in tools]
        if len(set(names)) < len(names):
            raise ValueError("two tools have the same name")
        return tools

    @cached_property
    def offered(self) -> list[dict[str, Any]]:
        """The tools as a prompt shows them. Keys and their order are fixed, so that every API gives the same tokens."""
        functions = [tool["function"] for tool in self.tools] if self.tool_choice != "none" else []
        shown = [{key: each[key] for key in _SHOWN_KEYS if each.get(key) is not None} for each in functions]
        return [{"type": "function", "function": function} for function in shown]

    def strict_tools(self) -> set[str]:
        return {tool["function"]["name"] for tool in self.tools if tool["function"].get("strict") or tool.get("strict")}

    def choice(self) -> tuple[dict[str, Any], bool, bool]:
        """Returns the schemas of the callable tools, whether a call is required, and whether only one is allowed."""
        schemas = {tool["function"]["name"]: _arguments_schema(tool["function"]) for tool in self.tools}
        match self.tool_choice:
            case "none":
                return {}, False, False
            case "auto" | "required" as mode:
                names, is_single = list(schemas), False
            case {"type": "function", "function": {"name": str(name)}}:
                mode, names, is_single = "required", [name], True
            case {"type": "allowed_tools", "allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(some)}}:
                names, is_single = list(map(_name_in, some)), False
            case _:
                problem = "tool_choice must be none, auto, required, a function or allowed_tools"
                raise RequestError(problem, "tool_choice")
        if unknown := [name for name in names if name not in schemas]:
            raise RequestError(f"tool_choice names {unknown[0][:200]!r}, which is not among the tools", "tool_choice")
        if mode == "required" and not names:
            raise RequestError("tool_choice requires a tool, and there is none", "tool_choice")
        return {name: schemas[name] for name in names}, mode == "required", is_single or not self.parallel_tool_calls


def marked_image(url: str, detail: Any) -> MarkedImage:
    if detail not in _DETAILS:
        raise ValueError("an image's detail must be auto, low, high or original")
    return MarkedImage(url.strip(), detail == "low")


def _text_or_image(part: Any) -> str | MarkedImage:
    match part:
        case {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": "image_url", "image_url": {"url": str(url)} as image}:
            return marked_image(url, image.get("detail"))
        case {"type": "image_url", "image_url": str(url)}:
            return marked_image(url, part.get("detail"))
    raise ValueError(
        'only parts like {"type": "text", "text": "..."} and {"type": "image_url", "image_url": {"url": "..."}} '
        "are supported"
    )


def _json_or_its_start(text: str) -> Any:
    try:
        return from_json(text)
    except ValueError as error:
        if not (text.startswith("{") and str(error).startswith("EOF")):
            raise
    return from_json(text, allow_partial="trailing-strings")


def _name_in(tool: Any) -> str:
    match tool:
        case {"function": {"name": str(name)}}:
            return name
    raise RequestError("each of tool_choice's allowed tools must name a function", "tool_choice")


def _arguments_schema(function: dict[str, Any]) -> dict[str, Any]:
    schema = {"type": "object", **(function.get("parameters") or {})}
    if str(schema["type"]).lower() not in ("object", "dict", "none"):  # as Gemini and Python spell it, or null
        raise RequestError(f"the parameters of tool {function['name']!r} must be of type object", "tools")
    schema["type"] = "object"
    takes_none = schema.keys() <= {"type", "properties", "required", "title", "description"} and not (
        schema.get("properties") or schema.get("required")
    )
    return {**schema, "additionalProperties": False} if takes_none else schema
