"""Whatever a model writes, its reply is sorted the same however the tokens divide it."""

import itertools

from baton.text.arguments import ValueType
from baton.text.reply import CallableTool, Reply, ReplyParser, ReplyShape, Thinking
from baton.text.reply_formats import REASONING_FORMATS, TOOL_FORMATS
from tests.support.mutations import fuzz

BITS = ["\n", "\n\n", " ", "\u3000", "text", "é", "<", "{", "}", '"', "\\"]
TOOL = CallableTool("{}", {"s": ValueType(frozenset(["string"])), "o": ValueType(frozenset(["array"]))})


def some_reply(rng):
    calls, reasoning = rng.choice(list(TOOL_FORMATS.values())), rng.choice(list(REASONING_FORMATS.values()))
    is_amid_text = bool(calls.triggers) and rng.random() < 0.5
    tools, lead = dict.fromkeys(["f", "f2"], TOOL), calls.before_reasoning
    shape = ReplyShape(rng.choice(list(Thinking)), reasoning, tools, calls, is_amid_text, lead)
    bits = [*BITS, *filter(None, [*reasoning.marks, *calls.marks]), *shape.heads]

    def piece():
        if rng.random() < 0.25:
            arguments = {"s": "".join(rng.choices(bits, k=2)), "o": [{"a": "".join(rng.choices(bits, k=3))}]}
            return calls.write([(name, calls.arguments.write(arguments)) for name in rng.sample(sorted(tools), 2)])
        return (bit := rng.choice(bits))[: rng.choice([len(bit), rng.randrange(len(bit) + 1)])]

    text = "".join(piece() for _ in range(rng.randrange(9)))
    return shape, text, sorted(rng.choices(range(len(text) + 1), k=rng.randrange(12)))


def sort(shape, parts):
    parser, whole = ReplyParser(shape), Reply()
    for index, part in enumerate(parts):
        whole.add(parser.push(part, last=index == len(parts) - 1))
    assert len(parser.call_schemas) == len(whole.calls)
    return whole


def test_replies():
    def check(case):
        shape, text, edges = case
        whole = sort(shape, [text])
        assert sort(shape, [*text, ""]) == whole
        assert sort(shape, [text[start:end] for start, end in itertools.pairwise([0, *edges, len(text)])]) == whole
        return "calls" if whole.calls else "reasoning" if whole.reasoning else "text"

    assert fuzz(2000, some_reply, check).keys() == {"calls", "reasoning", "text"}
