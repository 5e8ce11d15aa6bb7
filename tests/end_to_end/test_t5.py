"""T5 gives one plain worker's bits across a split."""

import json
import re
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.end_to_end.sabotage import pids
from tests.support.requests import EXACT, PERSON, bits, cached_tokens, guided_by
from tests.support.servers import Server
from tests.support.tiny_encoders import tokens_of

_LONG = {"max_tokens": 70, "ignore_eos": True, "seed": 3, **EXACT}
BODIES = {
    "greedy": {**_LONG, "prompt": "the cat sat", "temperature": 0},
    "one token": {**_LONG, "prompt": [9]},
    "whole blocks": {**_LONG, "prompt": tokens_of(64), "frequency_penalty": 0.5, "repetition_penalty": 1.2},
    "long": {**_LONG, "prompt": tokens_of(700), "top_p": 0.9},
    "n": {**_LONG, "prompt": tokens_of(31), "n": 3},
    "beams": {**_LONG, "prompt": tokens_of(40), "use_beam_search": True, "best_of": 3, "max_tokens": 9},
    "processor": {**_LONG, "prompt": tokens_of(50), "logits_processors": ["no_repeats"]},
    **{
        name: {**EXACT, "seed": 1, "prompt": "who?", "max_tokens": 99, "guided_regex": "[a-z]{9} [0-9]{5}"}
        | {"guided_decoding_backend": name}
        for name in ("xgrammar", "llguidance")
    },
}


@pytest.fixture(scope="module")
def whole(t5, registered, tmp_path_factory):
    folder, processors = tmp_path_factory.mktemp("whole"), {"logits_processors": registered["logits_processors"]}
    with Server.serve(folder, t5, num_threads=1, kv_cache_config={"enable_block_reuse": False}, **processors) as server:
        yield server.ready()


@pytest.fixture(scope="module")
def halves(t5, registered, tmp_path_factory):
    keys = {"logits_processors": registered["logits_processors"]}
    drafts = {"decoding_type": "NGram", "max_draft_len": 3, "adaptive_draft_len": False}
    keys["generation_servers"] = {"speculative_config": drafts}
    with Server.cluster(tmp_path_factory.mktemp("halves"), t5, **keys) as server:
        yield server.ready()


def assert_same_bits(cluster, whole):
    with ThreadPoolExecutor(len(BODIES)) as clients:
        answers = list(clients.map(lambda body: cluster.complete(**body), BODIES.values()))
    for (name, body), answer in zip(BODIES.items(), answers, strict=True):
        assert bits(answer) == bits(whole.complete(**body)), name
    cluster.wait_until_idle()


def test_a_split_gives_the_same_bits_cold_and_cached(halves, whole):
    for _ in range(2):
        assert_same_bits(halves, whole)
    assert halves.total("blocks_received") > 700 // 32 and halves.total("draft_tokens")
    assert halves.total("prompt_tokens_computed", "generation") == halves.total("recomputed_requests") == 0


def test_only_a_whole_input_is_reused(halves, whole):
    """Every token of an input sees the later ones, so a shared beginning shares no KV."""
    body, longer = ({**_LONG, "prompt": tokens_of(count, 5)} for count in (100, 101))
    answers = [halves.complete(**each) for each in (body, body, longer)]
    assert list(map(cached_tokens, answers)) == [0, 100, 0] and answers[0]["usage"]["prompt_tokens"] == 100
    assert bits(answers[2]) == bits(whole.complete(**longer))


def test_text_begins_with_no_space_and_a_grammar_sees_it_so(halves):
    def text(**body):
        return halves.complete(prompt="well?", seed=0, max_tokens=200, **body)["choices"][0]["text"]

    assert text(guided_choice=["yes", "no"]) in ("yes", "no")
    assert re.fullmatch("[a-c]{3} x", text(guided_grammar='root ::= [a-c] [a-c] [a-c] " x"'))
    ages = {"type": "array", "items": PERSON["properties"]["age"], "minItems": 2, "maxItems": 2}
    assert len(json.loads(text(response_format=guided_by(ages)))) == 2
    chunks = halves.client.completions.create(model=halves.model, prompt="well?", seed=0, max_tokens=200, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == text()


@pytest.mark.parametrize(
    ("body", "problem"),
    [
        ({"prompt": tokens_of(2049)}, "the encoder takes 2048"),
        ({"prompt": "a", "prompt_logprobs": 1}, "no logits for its prompt"),
        ({"prompt": "a", "echo": True, "logprobs": 1}, "no logits for its prompt"),
        ({"prompt": "a", "guided_regex": "ABC"}, "token"),  # its vocabulary has no capitals
    ],
)
def test_refusals(halves, body, problem):
    status, text = halves.http("/v1/completions", body)
    assert 400 <= status < 500 and problem in text


@pytest.mark.parametrize("backend", ["llguidance", "xgrammar"])
def test_a_json_object_is_refused_before_its_stream_begins(halves, backend):
    body = {"prompt": "a", "response_format": {"type": "json_object"}, "guided_decoding_backend": backend}
    status, text = halves.http("/v1/completions", {**body, "stream": True})
    assert status == 400 and "tokens can spell" in text


def test_a_long_input_is_truncated_on_request(halves):
    answer = halves.complete(prompt=tokens_of(2100), truncate_prompt_tokens=-1, max_tokens=2)
    assert answer["usage"]["prompt_tokens"] == 2048


def test_a_stream_outlives_its_worker(halves, whole):
    body = {**BODIES["xgrammar"], "guided_regex": "[a-z]{60}", "logits_processors": ["sabotage"], "request_id": "t5"}
    (halves.folder / "sabotage-t5.json").write_text(json.dumps([30, pids(halves)["generation"], signal.SIGKILL]))
    ours, expected = ([json.loads(event)["choices"] for event in each.events(**body)] for each in (halves, whole))
    assert ours == expected and halves.router_info()["failovers"] == 1


@pytest.mark.slow
def test_ranks_give_the_same_bits(t5, whole, registered, tmp_path):
    keys = {"logits_processors": registered["logits_processors"], "cache_transceiver_config": {"backend": "zmq"}}
    keys |= {"context_servers": {"tensor_parallel_size": 2}, "generation_servers": {"pipeline_parallel_size": 2}}
    with Server.cluster(tmp_path, t5, **keys) as cluster:
        assert_same_bits(cluster.ready(), whole)
        assert cluster.total("blocks_received") and not cluster.total("recomputed_requests")
