"""Cache tiers and peers as users run them: the same bits from wherever the KV comes."""

import signal
from concurrent.futures import Future

import pytest

from baton import LLM, SamplingParams
from tests.end_to_end.cases import assert_same_alone_and_together
from tests.end_to_end.operator_calls import ADMIN_KEY, Metrics, call, timeline
from tests.support.prediction import write_predicting
from tests.support.requests import EXACT, bits, cached_tokens
from tests.support.servers import ALWAYS_LOADS, Server, wait_until, wait_until_saved
from tests.support.tiny_model import FAMILIES, some_tokens, write_tiny_model

BODY = {
    **EXACT,
    "prompt": some_tokens(300, seed=77),
    "max_tokens": 100,
    "ignore_eos": True,
    "temperature": 1,
    "seed": 1,
}
AS_ADMIN = {"Authorization": f"Bearer {ADMIN_KEY}"}


def hits(server, plain, body):
    """Returns the answer, which equals the plain worker's, and where its cached tokens came from."""
    answer = server.complete(**body)
    tiers = timeline(server, answer["id"])["cached_tokens_by_tier"]
    assert bits(answer) == bits(plain.complete(**body)) and sum(tiers.values()) == cached_tokens(answer)
    wait_until_saved(server)
    return answer, tiers


def test_every_feature_with_small_pools_and_then_from_disk_after_a_restart(tiny, registered, cases, plain, tmp_path):
    cache = {"disk_cache_path": "kv", "disk_cache_size": "50 MB", "max_tokens": 2048}
    keys = {**registered, "kv_cache_config": cache, "admin_key": ADMIN_KEY}
    with Server.cluster(
        tmp_path, tiny, **keys, context_servers={"kv_cache_config": {"host_cache_size": "9MB"}}
    ) as server:
        answer, tiers = hits(server.ready(), plain, BODY)
        assert not tiers and f"disk tier: up to 47.7 MiB in {tmp_path / 'kv'}" in server.output
        assert_same_alone_and_together(server, cases)
        assert hits(server, plain, BODY)[1] == {"host": 288}
        assert Metrics(server)("worker_cache_tier_hit_tokens_total", tier="host", worker="context-0") >= 288
        server.process.send_signal(signal.SIGTERM)
        server.process.wait()

    with Server.cluster(tmp_path, tiny, **keys) as server:
        chat = {**BODY, "prompt": BODY["prompt"] + answer["choices"][0]["token_ids"]}
        answer, tiers = hits(server.ready(), plain, chat)
        spans = [span["name"] for span in timeline(server, answer["id"])["spans"]]
        assert tiers == {"disk": 384} and spans[:4] == ["queued", "load", "queued", "prefill"]
        assert not hits(server, plain, {**chat, "cache_salt": "another tenant"})[1]

        files = list(tmp_path.glob("kv/*/*/*.kv"))
        for file in files:
            file.write_bytes(file.read_bytes()[:-9] + b"bit rot !")
        assert_same_alone_and_together(server, cases)
        metrics = Metrics(server)
        assert metrics("worker_cache_tier_faults_total", tier="disk", kind="corrupt") > 5
        assert server.output.count("context-0: disk cache fault (corrupt)") == 1
        assert 0 < metrics("worker_cache_tier_used_bytes", worker="context-0", tier="disk") <= 50e6

        assert call(server, "/admin/cache/reset", method="POST")[0] == 401
        status, reset, _ = call(server, "/admin/cache/reset", method="POST", **AS_ADMIN)
        assert (status, reset) == (200, {"workers": ["context-0", "generation-0"]})
        assert not list(tmp_path.glob("kv/*/*/*")) and server.total("cached_blocks") == 0
        assert not hits(server, plain, {**chat, "cache_prompt": False})[1] and not list(tmp_path.glob("kv/*/*/*"))
        assert not hits(server, plain, chat)[1]


def test_a_chats_next_turn_pulls_the_last_answer_from_the_generation_worker(split, plain):
    first = {**BODY, "cache_salt": "a chat"}
    answer, _ = hits(split, plain, first)
    second = {**first, "prompt": first["prompt"] + answer["choices"][0]["token_ids"] + [5, 6]}
    assert hits(split, plain, second)[1] == {"pool": 288, "peer": 96}


def is_saving(llm):
    driver, answer = llm._opened().driver, Future()
    driver._calls.put(lambda: answer.set_result(any(tier.is_saving for tier in driver.engine.kv.tiers)))
    return answer.result()


def generated(model, prompts, **keys):
    """Returns the bits of each answer, and its cached tokens."""
    results = []
    with LLM(model, num_threads=1, **keys) as llm:
        for prompt in prompts:
            wait_until(lambda: not is_saving(llm), "all is saved")  # or this prompt could evict the last one first
            results += llm.generate([prompt], SamplingParams(max_tokens=40, seed=1, logprobs=2))
    answers = [(each.outputs[0].token_ids, each.outputs[0].logprobs) for each in results]
    return answers, [each.cached_tokens for each in results]


def test_the_python_api_saves_before_it_closes_and_dtypes_of_one_size_share_no_file(tiny, tmp_path):
    for dtype in "int8", "fp8":
        cache = {"disk_cache_path": tmp_path, "dtype": dtype, **ALWAYS_LOADS}
        (first, none), (second, found) = (generated(tiny, [some_tokens(200)], kv_cache_config=cache) for _ in range(2))
        assert first == second and (none, found) == ([0], [192])


MTP = {"speculative_config": {"decoding_type": "MTP", "num_nextn_predict_layers": 2, "adaptive_draft_len": False}}
BY_REQUESTS = {"tensor_parallel_size": 2, "enable_attention_dp": True}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("gemma3", {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}),
        ("qwen3_5", BY_REQUESTS | MTP),
        ("deepseek_v3", {"tensor_parallel_size": 2} | MTP),
    ],
    ids=["windows", "state", "latents"],
)
def test_each_rank_and_a_draft_head_keep_their_part_of_every_kind_of_cache(tmp_path, name, keys):
    model = tmp_path / "model"
    write_tiny_model(model, **FAMILIES[name]) if name in FAMILIES else write_predicting(model, name)
    prompts = [some_tokens(330, seed=seed % 16) for seed in range(17)]
    expected, _ = generated(model, prompts, kv_cache_config={"enable_block_reuse": False})
    keys = keys | {"max_batch_size": 1}

    with_host = {"max_tokens": 1024, "host_cache_size": "200MB", **ALWAYS_LOADS}
    assert generated(model, prompts, **keys, kv_cache_config=with_host) == (expected, [0] * 16 + [320])
    on_disk = {"disk_cache_path": tmp_path / "kv", **ALWAYS_LOADS}
    for found in 0, 320:
        assert generated(model, prompts[:2], **keys, kv_cache_config=on_disk) == (expected[:2], [found] * 2)
