import random
from dataclasses import replace

import pytest

from baton.text.reply import CallableTool, CallPart, Reply, ReplyParser, ReplyShape, Thinking
from baton.text.reply_formats import REASONING_FORMATS, ToolFormat, exactly

CALLS = ToolFormat("", ("<c>",), ("NAME:",), exactly("}</c>"))
AMID = ReplyShape(
    Thinking.MAYBE, tools=dict.fromkeys("fg", CallableTool("{}", {})), calls=CALLS, has_calls_amid_text=True
)
GRANITE = replace(AMID, reasoning=REASONING_FORMATS["granite"])
WHOLE = replace(AMID, has_calls_amid_text=False)
TRICKY = '{"a": "}\\\\\\"</c>", "b": {}}'


@pytest.mark.parametrize(
    ("shape", "text", "expected"),
    [
        (AMID, " plain <c text \n", Reply(content=" plain <c text \n")),
        (AMID, "<thin", Reply(content="<thin")),
        (AMID, "\n<think>\nhm <c>f: \n</think>\n\n answer", Reply("hm <c>f:", " answer")),
        (AMID, "<think>cut </thi", Reply("cut </thi")),
        (replace(AMID, thinking=Thinking.BEGUN), "a</think>b</think>", Reply("a", "b</think>")),
        (replace(AMID, thinking=Thinking.NEVER), "<think>a</think>", Reply(content="<think>a</think>")),
        (
            AMID,
            f"Sure. \n<c>f:{TRICKY}}}</c>\n<c>g:{{}}}}</c>\n",
            Reply("", "Sure.", [CallPart(0, "f", TRICKY), CallPart(1, "g", "{}")]),
        ),
        (AMID, '<c>g:{"cut', Reply(calls=[CallPart(0, "g", '{"cut')])),
        (AMID, "Now <c>g", Reply(content="Now")),
        (AMID, "<c>g:{}}</c> Done. <c>f:{}}</c>", Reply("", "Done.", [CallPart(0, "g", "{}"), CallPart(1, "f", "{}")])),
        (GRANITE, "<think>a</think><response>b</response>", Reply("a", "b")),
        (GRANITE, "b</response>", Reply("", "b</response>")),
        (WHOLE, '"<c>f:{}}</c>" ', Reply(content='"<c>f:{}}</c>" ')),
        (WHOLE, " <c>f:{}}</c>", Reply(content=" <c>f:{}}</c>")),
        (WHOLE, "<c><c>f:{}}</c>", Reply(content="<c><c>f:{}}</c>")),
        (
            WHOLE,
            "<think></think>\n\n<c>f:{}}</c>\n<c>f:{}}</c>",
            Reply(calls=[CallPart(0, "f", "{}"), CallPart(1, "f", "{}")]),
        ),
    ],
    ids=range(16),
)
def test_a_reply_is_parsed_the_same_however_it_is_divided(shape, text, expected):
    rng = random.Random(0)
    for count in [0, len(text) - 1, *(rng.randrange(len(text)) for _ in range(100))]:
        edges = [0, *sorted(rng.sample(range(1, len(text)), count)), len(text)]
        parser, whole = ReplyParser(shape), Reply()
        for index in range(count + 1):
            whole.add(parser.push(text[edges[index] : edges[index + 1]], last=False))
        whole.add(parser.push("", last=True))
        assert whole == expected
