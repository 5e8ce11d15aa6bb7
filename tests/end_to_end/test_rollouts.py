"""Rollouts over HTTP, on a mixture that is split between workers: exact scoring, and the routed experts."""

import base64
import io
import json
import signal

import numpy as np
import pytest

from baton import LLM, SamplingParams
from tests.support.families import write_family
from tests.support.requests import HELLO, PERSON, cached_tokens, guided_by
from tests.support.servers import Server
from tests.support.tiny_model import some_tokens

PROMPT = some_tokens(150)
SAMPLING = {"max_tokens": 30, "seed": 1, "ignore_eos": True, "return_routed_experts": True}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_family(tmp_path_factory.mktemp("model"), "glm4_moe")


@pytest.fixture(scope="module")
def oracle(model):
    with LLM(model, num_threads=1) as llm:
        yield lambda prompt, **fields: [
            output.routed_experts.tolist() for output in llm.generate(prompt, SamplingParams(**fields))[0].outputs
        ]


@pytest.fixture(scope="module")
def server(model, registered, tmp_path_factory):
    drafts = {"speculative_config": {"decoding_type": "NGram", "adaptive_draft_len": False}}
    sides = {"context_servers": {"max_num_tokens": 24}, "generation_servers": drafts}
    with Server.cluster(tmp_path_factory.mktemp("cluster"), model, **sides, **registered) as server:
        yield server.ready()


def experts_of(choice):
    return np.load(io.BytesIO(base64.b64decode(choice["routed_experts"]))).tolist()


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 1.3, "top_p": 0.8, "repetition_penalty": 1.4, "presence_penalty": 0.5, "n": 3},
        {"response_format": guided_by(PERSON), "max_tokens": 100},
        {"temperature": 0, "allowed_token_ids": [64, 65]},
    ],
    ids=["sampled", "guided", "drafted"],
)
def test_scoring_gives_the_log_probabilities_of_sampling(server, fields):
    body = {"prompt": PROMPT, "max_tokens": 30, "seed": 1, "logprobs": 2, "return_token_ids": True, **fields}
    for made in server.complete(**body)["choices"]:
        tokens, logprobs = made["token_ids"], made["logprobs"]
        scoring = {"prompt": PROMPT + tokens, "max_tokens": 0, "prompt_logprobs": 2, "echo": True, "logprobs": 2}
        (scored,) = server.complete(**scoring)["choices"]
        entries = zip(scored["prompt_logprobs"][len(PROMPT) :], tokens, strict=True)
        assert [entry[str(token)]["logprob"] for entry, token in entries] == logprobs["token_logprobs"]
        for key in "token_logprobs", "top_logprobs":
            assert scored["logprobs"][key][len(PROMPT) :] == logprobs[key]


def test_a_chats_prompt_logprobs_have_vllms_place_and_ranks(server):
    answer = server.complete(messages=HELLO, max_tokens=1, prompt_logprobs=2)
    first, *entries = answer["prompt_logprobs"]
    assert first is None and entries and answer["prompt_logprobs"] == answer["choices"][0]["prompt_logprobs"]
    for entry in entries:
        ranks = [each["rank"] for each in sorted(entry.values(), key=lambda each: -each["logprob"])]
        assert ranks in ([1, 2], [1, 2, None])


@pytest.mark.parametrize(
    ("prompt", "fields"),
    [
        (PROMPT, {"n": 3, "stop": list("abc")}),
        (PROMPT, {"use_beam_search": True, "best_of": 3, "n": 2}),
        (PROMPT, {"max_tokens": 0}),
        (HELLO, {"n": 2}),
    ],
    ids=["stop strings", "beams", "no tokens", "chat"],
)
def test_the_routed_experts_whole_and_streamed(server, oracle, prompt, fields):
    expected = oracle(prompt, **SAMPLING | fields)
    body = {"messages" if prompt is HELLO else "prompt": prompt, **SAMPLING, **fields}
    assert "routed_experts" not in server.complete(**body | {"return_routed_experts": False})["choices"][0]
    answer = server.complete(**body, return_token_ids=True)
    assert list(map(experts_of, answer["choices"])) == expected and not cached_tokens(answer)
    for choice, ids in zip(answer["choices"], expected, strict=True):
        assert np.shape(ids) == (answer["usage"]["prompt_tokens"] + len(choice["token_ids"][1:]), 2, 3)
    streamed = [[] for _ in expected]
    for event in server.events(**body):
        (choice,) = json.loads(event)["choices"]
        streamed[choice["index"]] += experts_of(choice)
    assert streamed == expected


@pytest.mark.slow
def test_the_routed_experts_through_a_failover(server, oracle):
    (worker,) = server.workers("generation")
    (server.folder / "sabotage-doomed.json").write_text(json.dumps([len(PROMPT) + 9, worker["pid"], signal.SIGKILL]))
    answer = server.complete(prompt=PROMPT, n=2, request_id="doomed", logits_processors=["sabotage"], **SAMPLING)
    assert list(map(experts_of, answer["choices"])) == oracle(PROMPT, n=2, **SAMPLING)
    assert server.router_info()["failovers"]
