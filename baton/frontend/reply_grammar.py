"""The grammar of a chat's reply, and the shape that parses it: reasoning first, then text, a format or tool calls."""

import functools
import json
from collections.abc import Collection
from itertools import groupby
from typing import Any, NamedTuple

from baton.frontend.chat import ChatRenderer
from baton.frontend.formats import as_json
from baton.frontend.messages import ToolOptions
from baton.grammars import tree
from baton.grammars.tagged_arguments import value_types
from baton.grammars.tree import Node
from baton.text.arguments import TaggedArguments, ValueTypes
from baton.text.reply import CallableTool, ReplyShape, Thinking
from baton.text.reply_formats import NAME, Piece, ToolFormat, exactly

ANY_TEXT: Node = {"type": "any_text"}
_REST = r"(.|\n|\r)*"
_KEPT_SCHEMAS, _LONGEST_KEPT_SCHEMA = 1024, 1 << 14


class Opening(NamedTuple):
    """How the prompt leaves the reply to begin."""

    thinking: Thinking
    is_continued: bool
    drops_space: bool
    follows_results: bool  # of tool calls


def plan_reply(
    chat: ChatRenderer, opening: Opening, wanted: Node | None, tools: ToolOptions
) -> tuple[Node | None, ReplyShape]:
    """Returns the reply's grammar, if it needs one, and how to parse it, given the response format `wanted`."""
    schemas, is_required, is_single = tools.choice()
    thinking, is_continued = opening.thinking, opening.is_continued
    calls, reasoning = chat.calls, chat.reasoning or ReplyShape.reasoning
    if not is_required and (not chat.finds_calls or (is_continued and not calls.triggers)):
        schemas = {}
    is_amid_text = bool(schemas and calls.triggers) and not (is_required or wanted)
    callable_tools = {name: _callable(schema, calls) for name, schema in schemas.items()}
    lead = "" if wanted or is_continued else calls.before_reasoning
    shape = ReplyShape(thinking, reasoning, callable_tools, calls, is_amid_text, lead)
    if not (schemas or wanted):
        return None, shape

    strict = tools.strict_tools()
    one_call = [_call(calls, name, schema, name in strict) for name, schema in schemas.items()]
    has_channels = reasoning.has_channels and thinking is not Thinking.NEVER
    answer = wanted
    if has_channels:
        answer = tree.sequence(tree.literal(reasoning.answer_begins[0]), wanted or ANY_TEXT)
    elif schemas and not (wanted or calls.triggers):
        answer = _not_starting(shape, opening.drops_space)
    if not schemas:
        assert answer
        grammar = answer
    elif calls.triggers:
        grammar = _triggered_calls(shape, one_call, is_single)
    else:
        grammar = tree.either(*one_call)
    if schemas and has_channels:
        remark = tree.tag(reasoning.answer_begins[-1], ANY_TEXT, reasoning.answer_end)
        grammar = tree.sequence(tree.optional(remark), grammar)
    if schemas and answer and not is_required:
        # Before any result, prose is as likely to be the remark before a call.
        is_unforced = wanted and opening.follows_results and not has_channels
        grammar = tree.unforced(grammar, answer) if is_unforced else tree.either(grammar, answer)
    return _after_reasoning(shape, grammar), shape


def _callable(schema: dict[str, Any], calls: ToolFormat) -> CallableTool:
    text = as_json(schema, "tools")
    if not isinstance(calls.arguments, TaggedArguments):
        return CallableTool(text, {})
    return CallableTool(text, _types_in(text) if len(text) <= _LONGEST_KEPT_SCHEMA else value_types(schema))


@functools.lru_cache(_KEPT_SCHEMAS)
def _types_in(schema: str) -> ValueTypes:
    return value_types(json.loads(schema))


def _call(calls: ToolFormat, name: str, schema: dict[str, Any], is_strict: bool) -> Node:
    heads = [tree.literal(head.replace(NAME, name)) for head in calls.heads]
    arguments = tree.arguments_of(name, schema, is_strict, calls.arguments)
    return tree.sequence(tree.either(*heads) if heads[1:] else heads[0], *_of(calls.gap), arguments, *_of(calls.end))


def _of(piece: Piece) -> list[Node]:
    if piece != exactly(piece.text):
        return [tree.closed_regex(piece.pattern)]
    return [tree.literal(piece.text)] if piece.text else []


def _triggered_calls(shape: ReplyShape, one_call: list[Node], is_single: bool) -> Node:
    calls, content = shape.calls, tree.either(*one_call)
    if listed := calls.call_list:
        several = content if is_single else tree.repeated(content, listed.separator)
        content, is_single = tree.sequence(*_of(listed.begin), several, *_of(listed.end)), True
    tags = {"tags": [tree.tag(trigger, content, "") for trigger in calls.triggers], "stop_after_first": is_single}
    if not shape.has_calls_amid_text:
        return {"type": "tags_with_separator", "separator": calls.separator, "at_least_one": True, **tags}
    # Where the model may reason, this text must not stand in for the reasoning.
    excludes = [shape.reasoning.begin] if shape.thinking is Thinking.MAYBE else []
    return {"type": "triggered_tags", "triggers": calls.triggers, "excludes": excludes, "at_least_one": False, **tags}


def _after_reasoning(shape: ReplyShape, grammar: Node) -> Node:
    if shape.thinking is Thinking.NEVER:
        return grammar
    begin = "" if shape.thinking is Thinking.BEGUN else shape.calls.before_reasoning + shape.reasoning.begin
    thought = tree.tag(begin, ANY_TEXT, shape.reasoning.end)
    if shape.calls.after_reasoning and not shape.reasoning.has_channels:
        thought = tree.sequence(thought, tree.literal(shape.calls.after_reasoning))
    return tree.sequence(tree.optional(thought) if shape.thinking is Thinking.MAYBE else thought, grammar)


def _not_starting(shape: ReplyShape, drops_space: bool) -> Node:
    """Returns the grammar of any text that does not begin as a call or reasoning does, even without a first space.

    It is built from a head's three parts, so that it grows with the tools' names and not with their spellings too.
    """
    befores, afters = map(set, zip(*(head.split(NAME) for head in shape.calls.heads), strict=True))
    pattern = _departing({after[1:] for after in afters}, None)
    pattern = _departing({name + min(afters)[0] for name in shape.tools}, pattern)
    # A tag that only ever opens a call is never text.
    tags = {before.partition("{")[0] for before in befores} - {""}
    tags |= {shape.reasoning.begin} if shape.thinking is Thinking.MAYBE else set()
    befores = {before for before in befores if not before.startswith(tuple(tags))}
    spaces = ["", " "] if drops_space else [""]
    ends = {space + before for space in spaces for before in tags}
    return tree.regex(_departing({space + before for space in spaces for before in befores}, pattern, ends))


def _departing(texts: Collection[str], then: str | None, ends: Collection[str] = ()) -> str:
    """Returns a regex for what begins with none of `texts` and `ends`, or with one of `texts` and goes on as `then`."""
    departed = _trie(sorted([*texts, *ends]))
    whole = "|".join(exactly(text).pattern for text in sorted(texts))
    return f"({departed}|({whole}){then})" if then else f"({departed})"


def _trie(texts: list[str]) -> str:
    """Returns a regex for every text that begins with none of these, which are sorted."""
    firsts = {first: [text[1:] for text in group] for first, group in groupby(texts, lambda text: text[0])}
    banned = "".join(f"\\{first}" if first in "\\]^-[" else first for first in firsts)
    deeper = [exactly(first).pattern + _trie(rests) for first, rests in firsts.items() if "" not in rests]
    return f"({'|'.join([f'[^{banned}]{_REST}', *deeper])})?"
