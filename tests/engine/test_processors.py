import json

import pytest
import torch

from baton import LLM, BatchedLogitsProcessor, SamplingParams, SetupError
from tests.support.requests import guided_by
from tests.support.servers import Server
from tests.support.tiny_model import CONFIG, some_tokens, write_tiny_model

LONG_PROMPTS = [some_tokens(8176, 1), some_tokens(18810, 2)]


class Recorder(BatchedLogitsProcessor):
    def __init__(self):
        self.calls = []

    def __call__(self, request_ids, logits, tokens):
        assert logits.shape == (len(request_ids), CONFIG["vocab_size"])
        self.calls.append(dict(zip(request_ids, map(len, tokens), strict=True)))


def favour(token):
    return lambda request_id, logits, tokens: logits.index_fill(0, torch.tensor(token), 1000.0)


@pytest.fixture(scope="module")
def long_context(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("long"), max_position_embeddings=32768)


def test_three_new_tokens_are_three_calls_however_many_chunks(long_context):
    calls, batched = [], Recorder()
    processors = [lambda name, logits, tokens: calls.append((name, len(tokens))), batched]
    with LLM(long_context, max_num_tokens=4096) as llm:
        llm.generate(LONG_PROMPTS, SamplingParams(max_tokens=3, ignore_eos=True, logits_processors=processors))
    assert [length for _, length in calls] == [8176, 8177, 8178, 18810, 18811, 18812]
    assert [call for step in batched.calls for call in step.items()] == calls and len(dict(calls)) == 2


def test_across_a_split_one_call_is_the_context_workers_and_two_the_others(long_context, registered, tmp_path):
    with Server.cluster(tmp_path, long_context, max_num_tokens=4096, **registered) as server:
        (context, generation), expected = server.ready().workers(), []
        for prompt in LONG_PROMPTS:
            answer = server.complete(prompt=prompt, max_tokens=3, ignore_eos=True, logits_processors=["Logged"])
            name = answer["id"].removeprefix("cmpl-")
            expected += [
                f"{w['pid']} {name} {len(prompt) + i}" for i, w in enumerate([context, generation, generation])
            ]
    assert (tmp_path / "calls.log").read_text().splitlines() == expected


def test_a_batched_processor_gets_one_call_a_step_with_those_who_chose_it(llm):
    batched = Recorder()
    each = [SamplingParams(max_tokens=count, ignore_eos=True, logits_processors=[batched]) for count in (1, 3, 2)]
    llm.generate([[1], [1, 2], [1, 2, 3], [4]], [*each, SamplingParams()])
    assert [list(call.values()) for call in batched.calls] == [[1, 2, 3], [3, 4], [4]]


def test_processors_run_in_order_before_the_grammar_and_leave_logprobs_raw(llm):
    def first(**options):
        (result,) = llm.generate(
            [1, 2], SamplingParams(max_tokens=1, logprobs=0, return_generation_logits=True, **options)
        )
        return result.outputs[0]

    def shift(name, logits, tokens):
        return logits.roll(1)

    steered, raw = first(logits_processors=[favour(65), shift]), first().generation_logits
    assert steered.token_ids == [66] and torch.equal(steered.generation_logits, raw)
    assert steered.logprobs == pytest.approx([raw.log_softmax(1)[0, 66].item()], abs=1e-5)
    assert first(logits_processors=[favour(65)], response_format=guided_by({"const": 7})).text == "7"


class FailsTogether(BatchedLogitsProcessor):
    def __call__(self, request_ids, logits, tokens):
        raise ValueError("all of mine")


def vandal(name, logits, tokens):
    tokens.clear()
    logits.resize_(0)


@pytest.mark.parametrize(
    ("processor", "named"),
    [
        (lambda *_: 1 / 0, "'<lambda>' failed: ZeroDivisionError"),
        (lambda *_: exit(3), "SystemExit"),
        (lambda *_: "text", "failed: TypeError"),
        (vandal, "returned the shape (0,)"),
        (lambda name, logits, tokens: logits.index_fill(0, torch.tensor(3), torch.nan), "NaN"),
        (lambda name, logits, tokens: logits - torch.inf, "left no token"),
        (FailsTogether(), "'FailsTogether' failed: ValueError: all of mine"),
    ],
)
def test_a_processor_that_goes_wrong_fails_only_its_requests(llm, processor, named):
    good, bad = (SamplingParams(seed=1, logprobs=1, logits_processors=[p]) for p in (lambda *_: None, processor))
    first, second, third = llm.generate(["a", "b", "c"], [bad, good, bad])
    assert named in first.error and named in third.error and first.outputs[0].finish_reason == "error"
    assert second.outputs == llm.generate("b", SamplingParams(seed=1, logprobs=1))[0].outputs


def test_a_server_reports_a_failed_processor_and_goes_on(split):
    for prompt in ([1, 2, 3], [1]):  # on the context worker, and on the other
        status, text = split.http(
            "/v1/completions", {"prompt": prompt, "ignore_eos": True, "logits_processors": ["broken"]}
        )
        assert status == 500 and "'broken' failed: KeyError" in json.loads(text)["error"]["message"]
    split.wait_until_idle()
    assert "starting it again" not in split.output


def test_what_cannot_be_registered_or_combined(tiny, llm):
    for path, named in [("nowhere:thing", "No module named 'nowhere'"), ("math:pi", "is not callable")]:
        with pytest.raises(SetupError, match=named):
            LLM(tiny, logits_processors={"p": path})
    assert (
        "at most one batched" in llm.generate("a", SamplingParams(logits_processors=[Recorder(), Recorder()]))[0].error
    )
