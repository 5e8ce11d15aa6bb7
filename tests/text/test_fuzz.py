"""Whatever a model writes, its reply is sorted the same however the tokens divide it."""

import itertools
import json

from baton.frontend.chat import CALL_FORMATS
from baton.text.reply import THINK_BEGIN, THINK_END, Reply, ReplyParser, ReplyShape, Thinking
from tests.support.mutations import fuzz

BITS = [THINK_BEGIN, THINK_END, "\n", "\n\n", " ", "\u3000", "text", "é", "<", "{", "}", '"', "\\"]


def some_reply(rng):
    form = rng.choice(list(CALL_FORMATS.values()))
    begins = {form.begin_of(name): (name, "{}") for name in ("f", "f2")}
    bits = [*BITS, *begins, form.trigger, form.end]

    def piece():
        if rng.random() < 0.25:
            arguments = {"".join(rng.choices(bits, k=2)): [{"a": "".join(rng.choices(bits, k=3))}]}
            return rng.choice(list(begins)) + json.dumps(arguments, ensure_ascii=False) + form.end
        return (bit := rng.choice(bits))[: rng.choice([len(bit), rng.randrange(len(bit) + 1)])]

    text = "".join(piece() for _ in range(rng.randrange(9)))
    edges = sorted(rng.choices(range(len(text) + 1), k=rng.randrange(12)))
    return ReplyShape(rng.choice(list(Thinking)), begins, form.end, rng.random() < 0.5), text, edges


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
