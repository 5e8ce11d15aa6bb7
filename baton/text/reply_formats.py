"""How each model family writes tool calls and reasoning, as data. Grammars, parsers and prompts all read these."""
# ruff: noqa: RUF001
# (DeepSeek's marks have full-width bars.)

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, TypeVar

from baton.text.arguments import ArgumentSyntax, GemmaArguments, JsonArguments, TaggedArguments

NAME = "NAME"  # stands for the tool's name in a call's head


class Piece(NamedTuple):
    """A part of a call that may have several spellings. No spelling may be the start of another."""

    text: str  # the one that Baton writes
    pattern: str  # all that a model may write


def exactly(text: str) -> Piece:
    return Piece(text, re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", text).replace("\n", r"\n"))


NOTHING = exactly("")


class CallList(NamedTuple):
    """The punctuation of calls that share one trigger. The list ends the reply."""

    begin: Piece
    separator: str
    end: Piece


@dataclass(frozen=True)
class ReasoningFormat:
    sign: str  # a regex that is found in the chat templates of this format
    begin: str
    end: str
    answer_begins: tuple[str, ...] = ()  # marks that open the content
    answer_end: str = ""
    has_channels: bool = False  # all content is so marked: an answer by the first, a remark before a call by the last
    history_key: str = "reasoning_content"
    efforts: tuple[str, ...] = ()  # if the model knows only these

    @property
    def marks(self) -> list[str]:
        return [self.begin, self.end, *self.answer_begins, self.answer_end]


@dataclass(frozen=True)
class ToolFormat:
    """A call is a trigger, a head, a gap, the arguments and an end. With no trigger, the call is the whole reply."""

    sign: str  # a regex that is found in the chat templates of this format
    triggers: tuple[str, ...]  # Baton writes the first trigger and the first head, and a model may write any
    heads: tuple[str, ...]
    end: Piece = NOTHING
    gap: Piece = NOTHING
    arguments: ArgumentSyntax = JsonArguments()  # noqa: RUF009
    call_list: CallList | None = None
    separator: str = "\n"  # between calls that each have a trigger
    other_marks: tuple[str, ...] = ()  # special tokens that only a pattern has
    ids: Literal["any", "nine_characters", "numbered"] = "any"  # what the template needs of a call's id
    before_reasoning: str = ""  # the line breaks that the family's models write around their reasoning
    after_reasoning: str = "\n\n"
    channels: ReasoningFormat | None = None  # if its calls cannot be read apart from its reasoning
    lists_tools_in_system_message: bool = False  # under that message's `tools` key

    @property
    def marks(self) -> list[str]:
        listed = [self.call_list.begin.text, self.call_list.end.text] if self.call_list else []
        parts = [*self.triggers, *self.heads, self.gap.text, self.end.text]
        return [*parts, *listed, *self.arguments.marks, *self.other_marks]

    def write(self, calls: list[tuple[str, str]]) -> str:
        """Returns the text of these calls, each given as its name and its written arguments."""
        texts = [self.heads[0].replace(NAME, name) + self.gap.text + each + self.end.text for name, each in calls]
        trigger = "".join(self.triggers[:1])
        if listed := self.call_list:
            return trigger + listed.begin.text + listed.separator.join(texts) + listed.end.text
        return self.separator.join(trigger + text for text in texts)


_NEXT_MESSAGE = "<|end|><|start|>assistant"
_THINK = ReasoningFormat("think>", "<think>", "</think>")
# `auto` picks the first whose sign is in the template, here and in `TOOL_FORMATS`.
REASONING_FORMATS = {
    "gpt_oss": ReasoningFormat(
        r"<\|channel\|>",
        "<|channel|>analysis<|message|>",
        _NEXT_MESSAGE,
        ("<|channel|>final<|message|>", "<|channel|>commentary<|message|>"),
        _NEXT_MESSAGE,
        has_channels=True,
        history_key="thinking",
        efforts=("low", "medium", "high"),
    ),
    "gemma4": ReasoningFormat(r"<\|channel>", "<|channel>thought\n", "<channel|>"),
    "mistral": ReasoningFormat(r"\[THINK\]", "[THINK]", "[/THINK]"),
    "granite": replace(_THINK, sign="<response>", answer_begins=("<response>",), answer_end="</response>"),
    "think": _THINK,
}

_JSON_HEAD = '{"name": "NAME", "arguments": '
_JSON_LIST = CallList(Piece("[", r" ?\["), ", ", exactly("]"))
_MISTRAL_ID = "[a-zA-Z0-9]{9}"
_GRANITE = ToolFormat(r"<\|tool_call\|>", ("<|tool_call|>", "<tool_call>"), (_JSON_HEAD,), exactly("}"))
_GRANITE = replace(_GRANITE, call_list=_JSON_LIST)
_DEEPSEEK_CALLS = CallList(NOTHING, "", exactly("<｜tool▁calls▁end｜>"))
TOOL_FORMATS = {
    "gpt_oss": ToolFormat(
        r"<\|channel\|>",
        (),
        (
            " to=functions.NAME<|channel|>commentary",
            "<|channel|>commentary to=functions.NAME",
            "<|channel|>analysis to=functions.NAME",
        ),
        gap=Piece(" json<|message|>", r"( ?<\|constrain\|>json| json| code)?<\|message\|>"),
        other_marks=("<|constrain|>",),
        channels=REASONING_FORMATS["gpt_oss"],
        after_reasoning="",
    ),
    "gemma4": ToolFormat(
        r"<\|tool_call>",
        ("<|tool_call>",),
        ("call:NAME",),
        exactly("<tool_call|>"),
        arguments=GemmaArguments(),
        separator="",
        after_reasoning="",
    ),
    "kimi_k2": ToolFormat(
        r"<\|tool_calls_section_begin\|>",
        ("<|tool_calls_section_begin|>",),
        ("<|tool_call_begin|>functions.NAME:",),
        exactly("<|tool_call_end|>"),
        Piece("0<|tool_call_argument_begin|>", r"[0-9]{1,6}<\|tool_call_argument_begin\|>"),
        call_list=CallList(NOTHING, "", exactly("<|tool_calls_section_end|>")),
        ids="numbered",
        after_reasoning="",
    ),
    "deepseek_v3": ToolFormat(
        r"(?s)<｜tool▁sep｜>.*```json",
        ("<｜tool▁calls▁begin｜>",),
        ("<｜tool▁call▁begin｜>function<｜tool▁sep｜>NAME\n```json\n",),
        exactly("\n```<｜tool▁call▁end｜>"),
        call_list=_DEEPSEEK_CALLS._replace(separator="\n"),
    ),
    "deepseek_v31": ToolFormat(
        "<｜tool▁sep｜>",
        ("<｜tool▁calls▁begin｜>",),
        ("<｜tool▁call▁begin｜>NAME<｜tool▁sep｜>",),
        exactly("<｜tool▁call▁end｜>"),
        call_list=_DEEPSEEK_CALLS,
        after_reasoning="",
    ),
    "mistral_v11": ToolFormat(
        r"\[ARGS\]",
        ("[TOOL_CALLS]",),
        ("NAME",),
        gap=Piece("[ARGS]", rf"(\[CALL_ID\]{_MISTRAL_ID})?\[ARGS\]"),
        call_list=CallList(NOTHING, "[TOOL_CALLS]", NOTHING),
        other_marks=("[CALL_ID]",),
        ids="nine_characters",
        after_reasoning="",
    ),
    "mistral": ToolFormat(
        r"\[TOOL_CALLS\]",
        ("[TOOL_CALLS]",),
        (_JSON_HEAD,),
        Piece("}", rf'(, "id": "{_MISTRAL_ID}")?\}}'),
        call_list=_JSON_LIST,
        ids="nine_characters",
        after_reasoning="",
    ),
    "phi4_mini": ToolFormat(
        r"<\|/tool\|>",
        ("<|tool_call|>",),
        (_JSON_HEAD,),
        exactly("}"),
        call_list=_JSON_LIST._replace(end=exactly("]<|/tool_call|>")),
        lists_tools_in_system_message=True,
    ),
    # Granite 3.1 writes `<tool_call>` whatever its template says, and drops the tag if its history has the other.
    "granite31": replace(
        _GRANITE, sign=r"(?s)\A(?!.*thinking)(?=.*<\|tool_call\|>).*>tools<", triggers=_GRANITE.triggers[::-1]
    ),
    "granite": _GRANITE,
    "qwen3_coder": ToolFormat(
        "<function=",
        ("<tool_call>",),
        ("\n<function=NAME>\n",),
        exactly("</function>\n</tool_call>"),
        arguments=TaggedArguments("<parameter=", ">\n", "\n", "</parameter>", "\n"),
    ),
    "glm47": ToolFormat(
        r"</arg_key><arg_value>",
        ("<tool_call>",),
        ("NAME",),
        exactly("</tool_call>"),
        arguments=TaggedArguments("<arg_key>", "</arg_key><arg_value>", "", "</arg_value>", ""),
        separator="",
        after_reasoning="",
    ),
    "glm45": ToolFormat(
        "<arg_key>",
        ("<tool_call>",),
        ("NAME\n",),
        exactly("</tool_call>"),
        arguments=TaggedArguments("<arg_key>", "</arg_key>\n<arg_value>", "", "</arg_value>", "\n"),
        before_reasoning="\n",
        after_reasoning="\n",
    ),
    "hermes": ToolFormat("<tool_call>", ("<tool_call>",), (f"\n{_JSON_HEAD}",), exactly("}\n</tool_call>")),
    "llama3": ToolFormat(
        '"parameters"',
        (),
        tuple(
            f'{tag}{{{kind}"name": "NAME", "{key}": '
            for tag in ("", "<|python_tag|>")
            for kind in ("", '"type": "function", ')
            for key in ("parameters", "arguments")
        ),
        exactly("}"),
    ),
}

Format = TypeVar("Format", ToolFormat, ReasoningFormat)


def format_in(template: str, formats: Mapping[str, Format]) -> Format | None:
    return next((each for each in formats.values() if re.search(each.sign, template)), None)
