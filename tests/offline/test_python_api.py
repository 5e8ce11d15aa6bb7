import gc
import json
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from baton import LLM, RequestError, SamplingParams, SetupError
from tests.support.requests import EXACT, PERSON, guided_by
from tests.support.servers import wait_until
from tests.support.tiny_model import some_tokens, write_tokenizer

HELLO = [{"role": "user", "content": "Grüße"}]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"n": 3, "stop": ["a", "b", "c"]},
        {"use_beam_search": True, "n": 2},
        {"response_format": guided_by(PERSON)},
        {"prompt_adapter": "pirate"},
    ],
    ids=str,
)
def test_it_gives_a_servers_bits(llm, plain, options):
    prompts, options = ["some text", some_tokens(70)], {"seed": 4, "max_tokens": 50, **options}
    for prompt, result in zip(prompts, llm.generate(prompts, SamplingParams(logprobs=3, **options)), strict=True):
        choices = plain.complete(prompt=prompt, **EXACT, **options)["choices"]
        assert [(o.text, o.token_ids, o.logprobs, o.finish_reason) for o in result.outputs] == [
            (c["text"], c["token_ids"], c["logprobs"]["token_logprobs"], c["finish_reason"]) for c in choices
        ]
    (chat,) = llm.generate(HELLO, SamplingParams(**options))
    assert chat.text == plain.complete(messages=HELLO, **options)["choices"][0]["message"]["content"]


def test_a_stream_adds_up_to_the_whole(llm):
    params = SamplingParams(seed=2, n=2, max_tokens=60, ignore_eos=True)
    stream = llm.stream("x", params)
    parts, (whole,) = list(stream), llm.generate("x", params)
    assert ["".join(part.text for part in parts if part.index == i) for i in (0, 1)] == [o.text for o in whole.outputs]
    assert stream.result().outputs == whole.outputs and len(parts) == 120


@pytest.mark.parametrize("how", ["cancel", "with", "drop"])
def test_a_cancelled_stream_stops_computing_and_frees_its_blocks(llm, how):
    lengths, may_go_on = [], threading.Event()

    def gate(name, logits, tokens):
        lengths.append(len(tokens))
        assert len(tokens) < 3 or may_go_on.wait(60)

    stream = llm.stream([1], SamplingParams(max_tokens=2000, ignore_eos=True, logits_processors=gate))
    first = [next(stream), next(stream)]
    if how == "drop":
        del stream
    else:
        stream.cancel() if how == "cancel" else stream.__exit__()
    may_go_on.set()
    if how != "drop":
        (output,) = stream.result().outputs
        assert list(stream) == [] and output.finish_reason == "cancelled"
        assert output.token_ids[:2] == [part.token_ids[0] for part in first]
    wait_until(lambda: llm._model.driver.engine.kv.reserved_blocks == 0, "its blocks are back")
    assert len(lengths) <= 4  # the step that was running, and the one that overlap had planned


def test_threads_share_one_llm(llm):
    def text(seed):
        return llm.generate(some_tokens(30, seed), SamplingParams(seed=seed))[0].text

    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(text, range(24))) == [text(seed) for seed in range(24)]


def test_a_bad_prompt_fails_alone(llm):
    results = llm.generate(["", "fine", [10**30], [1.5], None, "x" * 5000, "\ud800", [{"role": "user"}], b"bytes"])
    named = [
        "empty",
        None,
        "token ids",
        "must be text",
        "must be text",
        "2048",
        "UTF-8",
        "needs a content",
        "must be text",
    ]
    for result, cause in zip(results, named, strict=True):
        assert cause in result.error if cause else result.error is None
    with pytest.raises(RequestError, match="empty"):
        next(llm.stream(""))
    for whole in ({"input_ids": [1]}, {"role": "user", "content": "hi"}, b"hello"):
        assert ["must be text" in result.error for result in llm.generate(whole)] == [True]
    assert [result.prompt_token_ids for result in llm.generate(torch.tensor([1, 2]))] == [[1, 2]]
    assert "not plain JSON" in llm.generate("x", SamplingParams(guided_json={"enum": {1}}))[0].error
    assert llm.generate([]) == []
    assert llm.generate("x", SamplingParams(max_tokens=0))[0].outputs[0].finish_reason == "length"


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"temprature": 1}, "did you mean 'temperature'"),
        ({"top_p": 2}, "top_p"),
        ({"logits_processors": [3]}, "function"),
    ],
)
def test_bad_parameters_are_refused_when_they_are_made(options, named):
    with pytest.raises(RequestError, match=named):
        SamplingParams(**options)


def test_bad_settings(tiny):
    with pytest.raises(SetupError, match="did you mean 'max_batch_size'"):
        LLM(tiny, max_batchsize=1)
    with pytest.warns(UserWarning, match="over a quarter"):
        LLM(tiny, max_batch_size=8, max_num_tokens=9).close()


def test_another_tokenizer_and_template(tiny, tmp_path):
    write_tokenizer(tmp_path)
    swapped = json.loads((tmp_path / "tokenizer.json").read_text())
    vocabulary = swapped["model"]["vocab"]
    vocabulary["x"], vocabulary["y"] = vocabulary["y"], vocabulary["x"]
    (tmp_path / "tokenizer.json").write_text(json.dumps(swapped))
    (tmp_path / "mine.jinja").write_bytes("{% for m in messages %}\r\nx{% endfor %}".encode("utf-8-sig"))
    with LLM(tiny, tokenizer=tmp_path, chat_template=tmp_path / "mine.jinja") as llm:
        assert llm.generate(HELLO)[0].prompt_token_ids == [vocabulary["x"]]


def test_closing_ends_the_streams_and_the_threads(tiny):
    gc.collect()
    before, llm = set(threading.enumerate()), LLM(tiny, num_threads=2, max_batch_size=1)
    streams = [llm.stream([1], SamplingParams(max_tokens=16000, ignore_eos=True)) for _ in range(20)]
    llm.close()
    assert "closed" in streams[-1].result().error
    with pytest.raises(RequestError, match="closed"):
        llm.generate("x")
    del streams
    wait_until(lambda: gc.collect() >= 0 and set(threading.enumerate()) <= before, "its threads have ended")


def test_closing_frees_the_model_without_the_cycle_collector(tiny):
    gc.disable()
    try:
        with LLM(tiny) as llm:
            stream = llm.stream("x", SamplingParams(guided_regex="a+"))
            stream.result()
            pool = weakref.ref(llm._model.driver.executor.cache.data)
        assert pool() is None
    finally:
        gc.enable()


def test_the_default_max_tokens_does_not_depend_on_n(tiny):
    with LLM(tiny, max_seq_len=512, max_batch_size=4) as llm:
        (result,) = llm.generate("abc", SamplingParams(n=32, ignore_eos=True, request_id="mine"))
    assert {len(output.token_ids) for output in result.outputs} == {16} and result.request_id == "mine"


def test_a_forked_child_is_told_instead_of_hanging(llm, monkeypatch):
    monkeypatch.setattr("os.getpid", lambda: 0)
    with pytest.raises(RequestError, match="fork"):
        llm.generate("x")


def test_importing_baton_is_light_and_a_script_may_end_mid_stream(tiny):
    script = (
        "import sys, baton; assert 'torch' not in sys.modules;"
        f"s = baton.LLM({str(tiny)!r}).stream([1], baton.SamplingParams(max_tokens=16000, ignore_eos=True)); next(s);"
        "assert not {'xgrammar', 'ray', 'nixl'} & set(sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
