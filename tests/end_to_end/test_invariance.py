"""The promise: the same request and seed give the same bits as on one plain worker, whatever the cluster does.

A new feature adds a request to `cases.py`, or a cluster here.
"""

import itertools
import json
import sys
from collections import Counter

import pytest

from tests.end_to_end.cases import assert_same_alone_and_together
from tests.end_to_end.operator_calls import ADMIN_KEY, operate
from tests.engine.test_invariance import each_alone, family_requests
from tests.support.requests import EXACT, bits, cached_tokens
from tests.support.servers import AS_SHIPPED, Server
from tests.support.tiny_model import FAMILIES, write_tiny_model

LAYOUTS = {
    "1x1": {
        "cache_transceiver_config": {"backend": "nixl" if sys.platform == "linux" else "zmq"},
        "context_servers": {"max_num_tokens": 7, "num_threads": 3},
        "generation_servers": {"num_threads": 2},
    },
    # Pools and batches so small that requests queue for room on both sides.
    "2x2": {
        "cache_transceiver_config": {"backend": "zmq"},
        "kv_cache_config": {"tokens_per_block": 16, "max_tokens": 700},
        "context_servers": {"num_instances": 2, "max_num_tokens": 50},
        "generation_servers": {"num_instances": 2, "max_batch_size": 5, "max_num_tokens": 4},
    },
}
TENSOR, PIPELINE = {"tensor_parallel_size": 2}, {"pipeline_parallel_size": 2}
NGRAM = {"decoding_type": "NGram", "max_draft_len": 3, "adaptive_draft_len": False}
# test_ray.py gives the same cases to a tensor-parallel generation worker.
DIVIDED = [
    pytest.param(TENSOR, PIPELINE, "default", id="tp2-pp2"),
    pytest.param(PIPELINE, PIPELINE, "zmq", id="pp2-pp2", marks=pytest.mark.slow),
]


def reasons(server):
    records = json.loads(server.http("/perf_metrics")[1])
    return Counter(decision["reason"] for record in records for decision in record["decisions"])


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


def test_one_worker_in_a_mixed_batch(plain, cases):
    assert assert_same_alone_and_together(plain, cases) == 0


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_split_cluster(tiny, registered, cases, tmp_path, layout):
    transport = LAYOUTS[layout]["cache_transceiver_config"]["backend"]
    with Server.cluster(tmp_path, tiny, **LAYOUTS[layout], **registered) as server:
        cached = assert_same_alone_and_together(server.ready(), cases)
        assert {worker["transport"] for worker in server.workers()} == {transport}
        # A recompute gives the same bits too, so it would hide a broken transfer.
        for worker in server.workers("generation"):
            assert worker["recomputed_requests"] == 0 < worker["blocks_received"]
            assert worker["prompt_tokens_computed"] == 0 or worker["pauses"]
        prompt_tokens = 2 * sum(expected["usage"]["prompt_tokens"] for _, expected in cases.values())
        assert server.total("prompt_tokens_computed", "context") == prompt_tokens - cached < prompt_tokens
        first_tokens = sum(len(answer["choices"]) for body, answer in cases.values() if "use_beam_search" not in body)
        assert server.total("tokens_generated", "context") == 2 * first_tokens
        assert all(worker["tokens_generated"] for worker in server.workers("context"))


@pytest.mark.parametrize(("context", "generation", "transport"), DIVIDED)
def test_divided_instances(tiny, registered, cases, tmp_path, context, generation, transport):
    settings = {"context_servers": {**context, "max_num_tokens": 140}, "generation_servers": generation}
    with Server.cluster(
        tmp_path, tiny, cache_transceiver_config={"backend": transport}, **settings, **registered
    ) as server:
        assert assert_same_alone_and_together(server.ready(), cases) > 0
        assert server.total("prompt_tokens_computed", "generation") == 0 < server.total("blocks_received")


def test_idle_workers_that_lend_and_short_prompts_that_stay_local(tiny, registered, cases, tmp_path):
    settings = {"lend_idle_workers": True, "conditional_disagg_config": {"max_local_prefill_length": 16}}
    with Server.cluster(tmp_path, tiny, max_num_tokens=32, max_batch_size=8, **settings, **registered) as server:
        assert_same_alone_and_together(server.ready(), cases)
        assert reasons(server)["max_local_prefill_length"] and server.total("prompt_tokens_computed", "generation") > 0
        assert server.total("recomputed_requests") == 0


@pytest.mark.parametrize("slo", [None, {"ttft_ms": 0.001, "itl_ms": 0.001}], ids=["as shipped", "never met"])
def test_the_latency_policy_on_shared_cores(tiny, registered, cases, tmp_path, slo):
    """Targets that no step can meet cut every prompt that can be cut, into the smallest chunks, on any machine."""
    with Server.cluster(tmp_path, tiny, **AS_SHIPPED | {"slo": slo}, **registered) as server:
        assert_same_alone_and_together(server.ready(), cases)
        assert server.total("recomputed_requests") == 0 and server.router_info()["slo"]["itl_ms"] > 0
        if slo:
            assert reasons(server)["first_gap"] > 20 and server.total("blocks_received") > 0


@pytest.fixture(scope="module")
def adapted_cases(cases, loras, retrained):
    """The cases in turn on the base model and on each adapter, with the answers of the other weights."""
    models = itertools.cycle([None, *loras])
    bodies = {name: body | {"model": next(models)} for name, (body, _) in cases.items()}
    bodies |= {f"one prompt on {model}": cases["greedy 300"][0] | {"model": model} for model in [None, *loras]}
    answers = {name: (body, bits(retrained.complete(**body))) for name, body in bodies.items()}
    assert len({str(answer["choices"]) for name, (_, answer) in answers.items() if "one prompt on" in name}) == 4
    return answers


@pytest.mark.parametrize(
    ("context", "generation"),
    [
        ({"max_num_tokens": 50}, {"speculative_config": NGRAM, "lora_config": {"max_loras": 2}}),
        pytest.param(TENSOR | {"enable_attention_dp": True}, TENSOR | PIPELINE, marks=pytest.mark.slow),
    ],
    ids=["more adapters than slots", "divided"],
)
def test_adapters_on_swapped_weights(
    tiny, trained, loras, registered, cases, adapted_cases, tmp_path, context, generation
):
    keys = {"context_servers": context, "generation_servers": generation, "lora_modules": loras, "admin_key": ADMIN_KEY}
    keys["kv_cache_config"] = {"host_cache_size": "8MB", "disk_cache_path": "blocks"}
    with Server.cluster(tmp_path, tiny, **keys, **registered) as server:
        assert_same_alone_and_together(server.ready(), cases)  # which also fills every cache with the old weights' KV
        operate(server, "/admin/weights", {"model": str(trained)})
        assert assert_same_alone_and_together(server, adapted_cases) > 0
        assert server.total("recomputed_requests") == 0 and server.total("adapter_loads", "context") == 3
        assert (server.total("adapter_loads", "generation") > 3) == ("lora_config" in generation)


def test_sliding_windows_with_reuse_across_a_split(tmp_path):
    model, requests = write_tiny_model(tmp_path / "model", **FAMILIES["gemma3"]), family_requests()
    expected, reused, pulled = each_alone(model, requests), [], []
    settings = {"kv_cache_config": {"tokens_per_block": 16}}
    with Server.cluster(tmp_path, model, context_servers={"max_num_tokens": 24}, **settings) as server:
        server.ready()
        for request in requests:
            body = {**EXACT, "prompt": request.prompt, "max_tokens": 40, "seed": 0, "n": request.params.n}
            answer = server.complete(
                **body, **{"use_beam_search": True, "best_of": 3} if request.params.beam_width else {}
            )
            got = [
                pair
                for c in answer["choices"]
                for pair in zip(c["token_ids"], c["logprobs"]["token_logprobs"], strict=True)
            ]
            assert got == [(token.id, token.logprob) for token in expected[request.id]]
            reused.append(cached_tokens(answer))
            pulled.append(server.total("blocks_received"))
        assert reused == [0, 150, 70, 131, 3, 149, 64, 100]
        assert pulled[0] == 10 + 3 * 2  # of 10 logical blocks, a sliding group sends only those in its window
        assert server.total("prompt_tokens_computed", "generation") == 0
