"""The promise: the same request and seed give the same bits as on one plain worker, whatever the cluster does.

A new feature adds a case to `cases` or a layout to `LAYOUTS`.
"""

import os
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from baton.models.config import read_model_config
from baton.protocol.request import Request, Sampling
from tests.conftest import TRANSPORTS
from tests.support.in_process import generate
from tests.support.requests import EXACT, HELLO, PERSON, TOOLS, as_base64, bits, cached_tokens, guided_by, schema_spec
from tests.support.servers import Server, free_port_range, frozen, wait_until
from tests.support.tiny_model import CONFIG, EOS, FAMILIES, noise, some_tokens, write_tiny_model

LAYOUTS = {
    "1x1": {
        "context_servers": {"max_num_tokens": 7, "num_threads": 3},
        "generation_servers": {"num_threads": 2},
    },
    # Pools and batches so small that requests queue for room on both sides.
    "2x2": {
        "kv_cache_config": {"tokens_per_block": 16, "max_tokens": 700},
        "context_servers": {"num_instances": 2, "max_num_tokens": 50},
        "generation_servers": {"num_instances": 2, "max_batch_size": 5, "max_num_tokens": 4},
    },
}
RANKS = {
    "tp1pp1": {},
    "tp1pp2": {"pipeline_parallel_size": 2},
    "tp2pp1": {"tensor_parallel_size": 2},
    "tp2pp2": {"tensor_parallel_size": 2, "pipeline_parallel_size": 2},
}
DIVIDED = [
    ("tp2pp1", "tp1pp2", "default"),
    *(
        pytest.param(*case, marks=pytest.mark.slow)
        for case in [("tp1pp2", "tp1pp2", "zmq"), ("tp2pp1", "tp2pp1", "default"), ("tp2pp2", "tp2pp2", "zmq")]
    ),
]
UNIQUE = {"properties": {"a": {"type": "array", "items": {"type": "boolean"}, "uniqueItems": True}}, "required": ["a"]}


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
        "salted": {"cache_salt": "tenant"},
        "prompt logprobs": {"prompt": some_tokens(300), "prompt_logprobs": 2},
        "n": {"n": 6, "temperature": 1, "stop": list("abcdefgh")},
        "n guided": {"n": 3, "temperature": 1, "response_format": guided_by(PERSON), "max_tokens": 100},
        "n of one token": {"n": 3, "temperature": 1, "max_tokens": 1},
        "beams": {"use_beam_search": True, "best_of": 5, "n": 2},
        "beams guided": {"use_beam_search": True, "n": 3, "response_format": guided_by(PERSON), "max_tokens": 100},
        "processors": {"logits_processors": ["ramp", "no_repeats"], "temperature": 1, "n": 2},
        "beams with a processor": {"logits_processors": ["no_repeats"], "use_beam_search": True, "best_of": 3},
        "penalties": {"repetition_penalty": 1.3, "frequency_penalty": 0.7, "presence_penalty": -0.2, "temperature": 1},
        "bias and min_p": {"logit_bias": {"5": 4.5, str(EOS): 100}, "min_tokens": 9, "min_p": 0.1, "temperature": 1},
        "beams with penalties": {"use_beam_search": True, "best_of": 3, "repetition_penalty": 2, "min_tokens": 5},
        "echo": {"echo": True, "max_tokens": 3},
        "xgrammar": {"response_format": guided_by(PERSON), "guided_decoding_backend": "xgrammar", "max_tokens": 200},
        "regex": {"guided_regex": "[a-f]{3,9}-\\d+", "temperature": 1},
        "ebnf": {"guided_grammar": 'root ::= "(" root ")" | "x"', "temperature": 1},
        "tools": {
            "prompt": None,
            "messages": HELLO,
            "logprobs": True,
            "tools": TOOLS,
            "tool_choice": "required",
            "max_tokens": 150,
        },
        "a relaxed tool": {
            "prompt": None,
            "messages": HELLO,
            "logprobs": True,
            "tools": [{"type": "function", "function": {"name": "f", "parameters": UNIQUE}}],
            "tool_choice": "required",
            "max_tokens": 90,
        },
        "a seed for each prompt": {"prompt": ["Once", "Once"], "seed": [1, 2], "temperature": 1},
        "a special stop": {"stop": "<|start|>", "logit_bias": {str(EOS - 1): 5}, "temperature": 1, "n": 3},
        "adapter": {"prompt_adapter": "pirate"},
    }
    for seed in (1, 2):
        table, virtual = as_base64(noise(20, CONFIG["hidden_size"], seed=seed)), CONFIG["vocab_size"]
        bodies[f"table {seed}"] = {
            "prompt": [5, *range(virtual, virtual + 20), *some_tokens(20), virtual],
            "prompt_embedding_table": table,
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
    """Returns how many prompt tokens came from the cache."""
    alone = {name: server.complete(**body) for name, (body, _) in cases.items()}
    with ThreadPoolExecutor(len(cases)) as clients:
        together = dict(zip(cases, clients.map(lambda case: server.complete(**case[0]), cases.values()), strict=True))
    for name, (_, expected) in cases.items():
        assert bits(alone[name]) == bits(together[name]) == expected, name
    server.wait_until_idle()
    return sum(map(cached_tokens, [*alone.values(), *together.values()]))


def test_one_worker_in_a_mixed_batch(plain, cases):
    assert assert_same_alone_and_together(plain, cases) == 0


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_split_cluster(tiny, registered, cases, tmp_path, layout, transport):
    settings = {**registered, **LAYOUTS[layout]}
    with Server.cluster(tmp_path, tiny, cache_transceiver_config={"backend": transport}, **settings) as server:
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
    settings = {"context_servers": {**RANKS[context], "max_num_tokens": 140}, "generation_servers": RANKS[generation]}
    with Server.cluster(
        tmp_path, tiny, cache_transceiver_config={"backend": transport}, **settings, **registered
    ) as server:
        assert assert_same_alone_and_together(server.ready(), cases) > 0
        assert server.total("prompt_tokens_computed", "generation") == 0 < server.total("blocks_received")


@pytest.mark.slow
def test_on_ray_through_the_proxy_and_each_routers_own_port(tiny, registered, cases, tmp_path):
    first, threads = free_port_range(2), {"num_threads": os.cpu_count()}  # so far more in all than there are cores
    settings = {"launcher": "ray", "ray": {"router_replicas": 2, "direct_ingress_ports": [first, first + 1]}}
    settings |= {"context_servers": {"num_instances": 2, "max_num_tokens": 50}, **threads, **registered}
    settings["generation_servers"] = {"tensor_parallel_size": 2, "num_threads": 1}
    with Server.cluster(tmp_path, tiny, **settings) as server:
        assert assert_same_alone_and_together(server.ready(), cases) > 0
        direct = re.findall(r"direct +(http://\S+)", server.output)
        assert direct == [f"http://127.0.0.1:{port}" for port in (first, first + 1)]
        for server.url in direct:
            for name in ("long answer", "n guided", "beams"):
                assert bits(server.complete(**cases[name][0])) == cases[name][1]
        assert server.total("recomputed_requests") == 0 < server.total("blocks_received")


def test_idle_workers_that_lend_and_short_prompts_that_stay_local(tiny, registered, cases, tmp_path):
    settings = {"lend_idle_workers": True, "conditional_disagg_config": {"max_local_prefill_length": 16}}
    with Server.cluster(tmp_path, tiny, max_num_tokens=32, max_batch_size=8, **settings, **registered) as server:
        assert_same_alone_and_together(server.ready(), cases)
        assert server.router_info()["moves"] > 0 and server.total("prompt_tokens_computed", "generation") > 0
        assert server.total("recomputed_requests") == 0


def family_requests():
    stem = some_tokens(150)
    kinds = [{}, {"n": 3}, {"beam_width": 3, "n": 2}, {"prompt_logprobs": 1}]
    return [
        Request(
            str(index), stem[:shared] + some_tokens(5, 1 + index), Sampling(40, 1.0, logprobs=2, **kinds[index % 4])
        )
        for index, shared in enumerate([150, 150, 70, 131, 3, 149, 64, 100])
    ]


def by_choice(outcomes):
    return {name: sorted(tokens, key=lambda token: token.choice) for name, tokens in outcomes.items()}


def each_alone(model, requests):
    return by_choice({request.id: generate(model, [request], reuses_blocks=False)[request.id] for request in requests})


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_with_reuse_in_a_small_pool(tmp_path, family):
    model, requests = write_tiny_model(tmp_path, **FAMILIES[family]), family_requests()
    expected, groups = each_alone(model, requests), read_model_config(model).kv_layout(16, "bfloat16").groups
    for chunk, stretches in [(1, 22), (16, 22), (50, 30), (1024, 999)]:
        settings = {"max_num_tokens": chunk, "num_blocks": stretches * groups, "tokens_per_block": 16}
        assert by_choice(generate(model, requests, 2, overcommits=True, **settings)) == expected


@pytest.mark.parametrize(("family", "transport", "blocks"), [("mistral", "zmq", 3), ("gemma3", "default", 10 + 3 * 2)])
def test_sliding_windows_with_reuse_across_a_split(tmp_path, family, transport, blocks):
    model, requests = write_tiny_model(tmp_path / "model", **FAMILIES[family]), family_requests()
    expected, reused, pulled = each_alone(model, requests), [], []
    settings = {"kv_cache_config": {"tokens_per_block": 16}, "cache_transceiver_config": {"backend": transport}}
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
        assert pulled[0] == blocks  # of the prompt's 10 stretches, a sliding layer sends only those in its window
        assert server.total("prompt_tokens_computed", "generation") == 0


def test_paused_requests_across_a_split(tiny, plain, tmp_path):
    bodies = [
        {**EXACT, "prompt": some_tokens(20, seed), "seed": seed, "max_tokens": 900, "ignore_eos": True}
        for seed in range(6)
    ]
    settings = {
        "kv_cache_config": {"max_tokens": 1000},
        "scheduler_config": {"capacity_scheduler_policy": "MAX_UTILIZATION"},
        "worker_timeout_seconds": 240,
    }
    with Server.cluster(tmp_path, tiny, **settings) as server, ThreadPoolExecutor(len(bodies)) as clients:
        (context,) = server.ready().workers("context")
        with frozen(context["pid"]):  # so that all are admitted before any has grown
            answers = [clients.submit(server.complete, **body) for body in bodies]
            wait_until(lambda: server.total("active_requests", "generation") == len(bodies), "all are admitted")
        assert [bits(answer.result()) for answer in answers] == [bits(plain.complete(**body)) for body in bodies]
        assert server.total("pauses") > 0


def test_every_chunk_size_and_thread_count(tiny):
    requests = [
        Request(str(seed), some_tokens(length, seed), Sampling(8, temperature, seed=seed, logprobs=2), grammar)
        for seed, (length, temperature, grammar) in enumerate(
            [(140, 0.0, None), (33, 1.0, None), (64, 1.0, schema_spec(PERSON)), (1, 0.0, None)]
        )
    ]
    expected = {request.id: generate(tiny, [request])[request.id] for request in requests}
    for chunk in [*range(1, 36), 63, 64, 65, 127, 128, 129]:
        tokens_per_block = (16, 32, 64, 128)[chunk % 4]
        assert (
            generate(tiny, requests, 1 + chunk % 5, max_num_tokens=chunk, tokens_per_block=tokens_per_block) == expected
        )
