"""The promise: the same request and seed give the same bits as on one plain worker, whatever the cluster does.

A new feature adds a case to `cases` or a layout to `LAYOUTS`.
"""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from baton.protocol.request import GrammarSpec, Request, Sampling
from tests.conftest import TRANSPORTS
from tests.support.in_process import generate
from tests.support.requests import EXACT, PERSON, bits, guided_by
from tests.support.servers import Server
from tests.support.tiny_model import EOS, some_tokens

LAYOUTS = {
    "1x1": {
        "context_servers": {"max_num_tokens": 7, "num_threads": 3},
        "generation_servers": {"num_threads": 2},
    },
    # Pools and batches so small that requests queue for room on both sides.
    "2x2": {
        "kv_cache_config": {"tokens_per_block": 16, "max_tokens": 700},
        "context_servers": {"num_instances": 2, "max_num_tokens": 50},
        "generation_servers": {"num_instances": 2, "max_batch_size": 5, "max_num_tokens": 3},
    },
}


@pytest.fixture(scope="module")
def cases(plain):
    """Each request by name, with the plain worker's answer to it alone."""
    base = {**EXACT, "prompt": some_tokens(40), "max_tokens": 24, "seed": 0, "temperature": 0}
    bodies = {}
    for length in (1, 15, 16, 17, 31, 32, 33, 49, 50, 51, 127, 128, 129, 300):
        prompt = some_tokens(length, seed=length)
        bodies[f"greedy {length}"] = {"prompt": prompt}
        bodies[f"sampled {length}"] = {"prompt": prompt, "temperature": 1.2, "seed": length}
    bodies |= {
        "top_k and top_p": {"temperature": 0.8, "top_k": 20, "top_p": 0.9, "seed": -5},
        "long answer": {"temperature": 1, "max_tokens": 300, "ignore_eos": True},
        "guided greedy": {"response_format": guided_by(PERSON), "max_tokens": 300},
        "guided sampled": {"response_format": guided_by(PERSON), "max_tokens": 300, "temperature": 1, "seed": 3},
        "json_object": {"response_format": {"type": "json_object"}, "temperature": 1},
        "guided one token": {"response_format": guided_by(PERSON), "max_tokens": 1},
        "one token": {"max_tokens": 1, "temperature": 1},
        "two tokens": {"max_tokens": 2, "temperature": 1},
        "grammar ends at once": {"response_format": {"type": "json", "schema": {"enum": [1, 2, 3]}}, "temperature": 1},
        "chat": {"prompt": None, "messages": [{"role": "user", "content": "Grüße 🦉"}], "logprobs": True},
    }

    def seed_where_first(is_wanted):
        def first(seed):
            return plain.complete(**{**base, "max_tokens": 1, "temperature": 50, "seed": seed})["choices"][0]

        return {"temperature": 50, "seed": next(seed for seed in range(5000) if is_wanted(first(seed)))}

    bodies["EOS at once"] = seed_where_first(lambda choice: choice["token_ids"] == [EOS])
    bodies["EOS ignored"] = {**bodies["EOS at once"], "ignore_eos": True}
    bodies["stop string at once"] = {**seed_where_first(lambda choice: choice["text"] == "the"), "stop": "h"}
    text = plain.complete(**{**base, **bodies["long answer"]})["choices"][0]["text"]
    bodies["stop string later"] = {**bodies["long answer"], "stop": text[30:33]}
    return {name: ({**base, **body}, bits(plain.complete(**{**base, **body}))) for name, body in bodies.items()}


def test_the_edge_cases_are_what_they_claim(cases):
    def ending(name):
        (choice,) = cases[name][1]["choices"]
        return len(choice["token_ids"]), choice["finish_reason"]

    assert ending("EOS at once") == ending("stop string at once") == ending("grammar ends at once") == (1, "stop")
    assert ending("one token") == ending("guided one token") == (1, "length")
    assert ending("EOS ignored") == (24, "length")
    assert ending("guided sampled")[1] == ending("stop string later")[1] == "stop"
    assert cases["stop string at once"][1]["choices"][0]["text"] == "t"
    assert cases["greedy 32"][1]["choices"] != cases["sampled 32"][1]["choices"]


def assert_same_alone_and_together(server, cases):
    for name, (body, expected) in cases.items():
        assert bits(server.complete(**body)) == expected, name
    with ThreadPoolExecutor(len(cases)) as clients:
        answers = clients.map(lambda case: bits(server.complete(**case[0])), cases.values())
        assert dict(zip(cases, answers, strict=True)) == {name: expected for name, (_, expected) in cases.items()}
    server.wait_until_idle()


def test_one_worker_in_a_mixed_batch(plain, cases):
    assert_same_alone_and_together(plain, cases)


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_split_cluster(tiny, cases, tmp_path, layout, transport):
    with Server.cluster(tmp_path, tiny, cache_transceiver_config={"backend": transport}, **LAYOUTS[layout]) as server:
        assert_same_alone_and_together(server.ready(), cases)
        assert {worker["transport"] for worker in server.workers()} == {transport}
        # A recompute gives the same bits too, so it would hide a broken transfer.
        for worker in server.workers("generation"):
            assert worker["prompt_tokens_computed"] == worker["recomputed_requests"] == 0
            assert worker["blocks_received"] > 0
        prompt_tokens = 2 * sum(expected["usage"]["prompt_tokens"] for _, expected in cases.values())
        assert server.total("prompt_tokens_computed", "context") == prompt_tokens
        assert server.total("tokens_generated", "context") == 2 * len(cases)
        assert all(worker["tokens_generated"] for worker in server.workers("context"))


def test_every_chunk_size_and_thread_count(tiny):
    requests = [
        Request(str(seed), some_tokens(length, seed), Sampling(8, temperature, seed=seed, logprobs=2), grammar)
        for seed, (length, temperature, grammar) in enumerate(
            [(140, 0.0, None), (33, 1.0, None), (64, 1.0, GrammarSpec(json.dumps(PERSON))), (1, 0.0, None)]
        )
    ]
    expected = {request.id: generate(tiny, [request])[request.id] for request in requests}
    for chunk in [*range(1, 36), 63, 64, 65, 127, 128, 129]:
        tokens_per_block = (16, 32, 64, 128)[chunk % 4]
        assert (
            generate(tiny, requests, 1 + chunk % 5, max_num_tokens=chunk, tokens_per_block=tokens_per_block) == expected
        )
