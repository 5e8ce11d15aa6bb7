"""Every two features work together. A few clusters with most features on cover all the pairs.

Where there is a GPU the workers use it, with their CUDA graphs.
"""

import itertools
import json
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path

import pytest

from baton.models.config import read_model_config
from tests.support.drafters import DEEP, DRAFTERS
from tests.support.families import write_family
from tests.support.prediction import write_predicting
from tests.support.requests import EXACT, bits, cached_tokens, guided_by
from tests.support.servers import Server, wait_until
from tests.support.tiny_model import FAMILIES, some_tokens, write_tiny_model

BACKENDS = ["xgrammar", "llguidance"]
ALWAYS = ["split", "chunked prefill", "KV reuse", *BACKENDS, "logits processor", "prompt tuning"]
ALWAYS += ["n > 1", "preemption", "failover", "overlap"]
TENSOR, PIPELINE, ATTENTION_DP, QUANTIZED = "tensor parallel", "pipeline parallel", "attention DP", "quantized weights"
WINDOW, EXPERTS, STATE, LATENT = "sliding window", "experts", "hybrid state", "latent attention"
FEATURES = [*ALWAYS, TENSOR, PIPELINE, ATTENTION_DP, *DRAFTERS, "MTP", QUANTIZED, WINDOW, EXPERTS, STATE, LATENT]
MODELS = {
    "mistral": {WINDOW},
    "mixtral": {WINDOW, EXPERTS},
    "qwen3_5_moe": {STATE, EXPERTS},
    "deepseek_v3": {LATENT, EXPERTS},
}
# No model has both, or, of the two heads, a context worker must have the generation worker's.
NEVER = [(WINDOW, STATE), (WINDOW, LATENT), (WINDOW, "MTP"), (STATE, LATENT), ("Eagle3", "MTP")]
# The generation worker's drafter and other features, and the drafter of the context worker that takes over from it.
CASES = [
    ("mistral", "NGram", {TENSOR, PIPELINE}, "Eagle3"),
    ("mistral", "DraftTarget", {TENSOR}, "NGram"),
    ("mistral", "DraftTarget", {PIPELINE, QUANTIZED}, "Eagle3"),
    ("mistral", "Eagle3", {TENSOR, PIPELINE, QUANTIZED}, "Eagle3"),
    ("mixtral", "NGram", {TENSOR, ATTENTION_DP, QUANTIZED}, "NGram"),
    ("qwen3_5_moe", "MTP", {TENSOR, PIPELINE, QUANTIZED}, "MTP"),
    ("qwen3_5_moe", "NGram", set(), "MTP"),
    ("qwen3_5_moe", "DraftTarget", {TENSOR, ATTENTION_DP}, "MTP"),
    ("qwen3_5_moe", "Eagle3", set(), "Eagle3"),
    ("deepseek_v3", "MTP", {TENSOR, PIPELINE, ATTENTION_DP, QUANTIZED}, "MTP"),
    ("deepseek_v3", "NGram", {TENSOR}, "NGram"),
    ("deepseek_v3", "DraftTarget", set(), "NGram"),
    ("deepseek_v3", "Eagle3", {TENSOR, ATTENTION_DP}, "Eagle3"),
]
ROWS = {"type": "array", "items": {"enum": [{"name": "abababab"}, {"name": "ababab"}]}, "minItems": 500}
ADAPTER_ROWS = 7
SEQUENCES = 8
_SMALL_STATE = {
    "layer_types": ["full_attention", "linear_attention"] * 3 + ["full_attention"],
    "linear_num_value_heads": 2,
}
_SMALL_STATE |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}


def blocks_of(layout):
    """Returns the blocks of a handoff where none is cached, and those of KV to give a generation worker's pool.

    A request grows from 7 blocks to 17 or, behind a window, from 5 to 10, and has a state for each of its two choices.
    So two requests can begin to decode, and neither can end beside the other.
    """
    if layout.expiring:
        return 3, 14
    return 5 + layout.state_blocks(), 20 + (4 - SEQUENCES) * layout.state_blocks(3)


def pairs_covered():
    covered = set()
    for model, drafter, features, other in CASES:
        covered |= set(map(frozenset, itertools.combinations([*ALWAYS, *MODELS[model], *features, drafter], 2)))
        covered.add(frozenset([drafter, other]))
    return covered


def test_the_cases_cover_every_pair_and_the_docs_say_so():
    assert set(map(frozenset, itertools.combinations(FEATURES, 2))) - pairs_covered() == set(map(frozenset, NEVER))
    page = (Path(__file__).parents[2] / "docs" / "numerics.md").read_text()
    rows = [line.strip("| ").split(" | ") for line in page.splitlines() if re.match(r"\| \d+\. ", line)]
    assert [row[0].partition(". ")[2].replace("`", "") for row in rows] == FEATURES
    for row, feature in zip(rows, FEATURES, strict=True):
        earlier = FEATURES[: FEATURES.index(feature)]
        said = [cell for cell in row[1:] if cell.strip("| ")]
        assert said == ["Yes" if frozenset([feature, other]) in pairs_covered() else "—" for other in earlier]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    writers = {
        "mistral": partial(write_tiny_model, **FAMILIES["mistral"]),
        "mixtral": partial(write_family, name="mixtral"),
        "qwen3_5_moe": partial(write_predicting, name="qwen3_5_moe", **_SMALL_STATE),
        "deepseek_v3": partial(write_predicting, name="deepseek_v3"),
    }
    return cache(lambda name: writers[name](tmp_path_factory.mktemp(name), **DEEP))


@pytest.fixture(scope="module")
def bodies():
    shared = {**EXACT, "max_tokens": 90, "temperature": 1, "n": 2, "prompt_adapter": "pirate"}
    shared |= {"response_format": guided_by(ROWS), "logits_processors": ["ramp", "gate", "sabotage"]}
    return [
        {**shared, "prompt": some_tokens(70) + some_tokens(3, seed), "seed": seed, "guided_decoding_backend": backend}
        for seed, backend in enumerate(BACKENDS * 2)
    ]


@pytest.fixture(scope="module")
def oracle(registered, bodies, tmp_path_factory):
    """Gives one plain worker's answers for a model and a quantization."""
    return cache(partial(plain_answers, registered, bodies, tmp_path_factory.mktemp("oracle")))


def plain_answers(registered, bodies, folder, model, quantization):
    keys = {**registered, "kv_cache_config": {"enable_block_reuse": False}, "disable_overlap_scheduler": True}
    with Server.serve(folder, model, "--num_threads", 1, quantization=quantization, **keys) as plain:
        answers = [plain.ready().complete(**body) for body in bodies]
        for body, answer in zip(bodies, answers, strict=True):
            assert [choice["text"].lstrip()[0] for choice in answer["choices"]] == ["["] * 2
            assert answer["choices"][0] != answer["choices"][1]
            for feature in ("prompt_adapter", "logits_processors"):
                assert bits(plain.complete(**{**body, feature: None}))["choices"] != bits(answer)["choices"]
        return list(map(bits, answers))


@pytest.mark.slow
@pytest.mark.parametrize(("model", "drafter", "features", "other"), CASES)
def test_all_together(models, drafters, registered, bodies, oracle, tmp_path, model, drafter, features, other):
    def section(kind):
        keys = {"decoding_type": kind, "speculative_model": drafters.get(kind) or None, "adaptive_draft_len": False}
        return {"speculative_config": keys}

    generation = {f"{name.replace(' ', '_')}_size": 2 for name in features & {TENSOR, PIPELINE}} | section(drafter)
    generation |= {"enable_attention_dp": ATTENTION_DP in features, "max_batch_size": SEQUENCES}
    handoff_blocks, pool_blocks = blocks_of(read_model_config(folder := models(model)).kv_layout(16, "bfloat16"))
    expected = oracle(folder, quantization := "q4_0" if QUANTIZED in features else "auto")
    settings = {
        "quantization": quantization,
        "disable_overlap_scheduler": False,
        "worker_timeout_seconds": 240,
        "max_num_tokens": 24,
        "scheduler_config": {"capacity_scheduler_policy": "MAX_UTILIZATION"},
        "context_servers": {**section(other), "kv_cache_config": {"tokens_per_block": 16}},
        "generation_servers": {**generation, "kv_cache_config": {"max_tokens": pool_blocks * 16}},
    }
    with Server.cluster(tmp_path, folder, **settings, **registered) as server, ThreadPoolExecutor(4) as clients:
        # An early decode waits for a second request's KV, so that one of the two must be preempted as they grow.
        # It is not the first, which copies a state for each choice: no read begins until that step ends.
        prompt_tokens = ADAPTER_ROWS + len(bodies[0]["prompt"])
        (gate := tmp_path / f"gate-{prompt_tokens + 6}").touch()
        server.ready()
        for body in bodies[: len(BACKENDS)]:  # so that no request waits for its grammar while another runs
            server.complete(**{**body, "prompt": [5], "max_tokens": 2})
        blocks, steps = server.total("blocks_received"), server.total("overlapped_steps", "generation")
        answers = [clients.submit(server.complete, **body) for body in bodies]
        blocks += handoff_blocks * (2 if ATTENTION_DP in features else 1)
        wait_until(lambda: server.total("blocks_received") > blocks, "one pool has been handed two")
        gate.unlink()
        assert [bits(answer.result()) for answer in answers] == expected
        assert any(cached_tokens(answer.result()) for answer in answers)
        (worker,) = server.workers("generation")
        assert worker["pauses"] and worker["accepted_draft_tokens"] and worker["overlapped_steps"] > steps
        assert worker["accepted_draft_tokens"] < worker["draft_tokens"] and not worker["recomputed_requests"]
        tensor, pipeline = (generation.get(f"{kind}_parallel_size", 1) for kind in ("tensor", "pipeline"))
        assert tensor == pipeline == 1 or f"tp{tensor}pp{pipeline}" in server.output
        assert ("q4_0 weights" in server.output) == (QUANTIZED in features)

        # The generation worker dies once a choice is 30 tokens in.
        at = prompt_tokens + 30
        (tmp_path / "sabotage-doomed.json").write_text(json.dumps([at, worker["pid"], signal.SIGKILL]))
        answers = [
            clients.submit(server.complete, **body, request_id=name)
            for body, name in zip(bodies, ["doomed", "spared"], strict=False)
        ]
        assert [bits(answer.result()) for answer in answers] == expected[:2]
        assert server.router_info()["failovers"] and server.total("accepted_draft_tokens", "context")
