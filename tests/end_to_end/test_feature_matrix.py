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

from tests.support.drafters import DEEP, DRAFTERS
from tests.support.requests import EXACT, bits, cached_tokens, guided_by
from tests.support.servers import Server, wait_until
from tests.support.tiny_model import FAMILIES, some_tokens, write_tiny_model

BACKENDS = ["xgrammar", "llguidance"]
ALWAYS = ["split", "chunked prefill", "KV reuse", "sliding window", *BACKENDS, "logits processor", "prompt tuning"]
ALWAYS += ["n > 1", "preemption", "failover", "overlap"]
QUANTIZED = "quantized weights"
FEATURES = [*ALWAYS, "tensor parallel", "pipeline parallel", *DRAFTERS, QUANTIZED]
# The generation worker's drafter and other features, and the drafter of the context worker that takes over from it.
CASES = [
    ("NGram", {"tensor parallel", "pipeline parallel"}, "Eagle3"),
    ("DraftTarget", {"tensor parallel"}, "NGram"),
    ("DraftTarget", {"pipeline parallel"}, "Eagle3"),
    ("Eagle3", {"tensor parallel", "pipeline parallel"}, "Eagle3"),
    ("NGram", {QUANTIZED}, "NGram"),
    ("DraftTarget", {QUANTIZED}, "Eagle3"),
    ("Eagle3", {"tensor parallel", "pipeline parallel", QUANTIZED}, "Eagle3"),
]
ROWS = {"type": "array", "items": {"enum": [{"name": "abababab"}, {"name": "ababab"}]}, "minItems": 500}
ADAPTER_ROWS = 7
BLOCKS_OF_A_HANDOFF = 3  # those in the window, where none is cached
# A request grows from 5 blocks to 7 and at last 10. So two can begin to decode, and neither can end beside the other.
POOL_BLOCKS = 14


def pairs_covered():
    covered = set()
    for drafter, features, other in CASES:
        covered |= set(map(frozenset, itertools.combinations([*ALWAYS, *features, drafter], 2)))
        covered.add(frozenset([drafter, other]))
    return covered


def test_the_cases_cover_every_pair_and_the_docs_say_so():
    assert set(map(frozenset, itertools.combinations(FEATURES, 2))) <= pairs_covered()
    page = (Path(__file__).parents[2] / "docs" / "numerics.md").read_text()
    rows = [line.strip("| ").split(" | ") for line in page.splitlines() if re.match(r"\| \d+\. ", line)]
    assert [row[0].partition(". ")[2].replace("`", "") for row in rows] == FEATURES
    for row, feature in zip(rows, FEATURES, strict=True):
        earlier = FEATURES[: FEATURES.index(feature)]
        said = [cell for cell in row[1:] if cell.strip("| ")]
        assert said == ["Yes" if frozenset([feature, other]) in pairs_covered() else "No" for other in earlier]


@pytest.fixture(scope="module")
def windowed(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("windowed"), **FAMILIES["mistral"], **DEEP)


@pytest.fixture(scope="module")
def bodies():
    shared = {**EXACT, "max_tokens": 90, "temperature": 1, "n": 2, "prompt_adapter": "pirate"}
    shared |= {"response_format": guided_by(ROWS), "logits_processors": ["ramp", "gate", "sabotage"]}
    return [
        {**shared, "prompt": some_tokens(70) + some_tokens(3, seed), "seed": seed, "guided_decoding_backend": backend}
        for seed, backend in enumerate(BACKENDS * 2)
    ]


@pytest.fixture(scope="module")
def oracle(windowed, registered, bodies, tmp_path_factory):
    """Gives one plain worker's answers under a quantization."""
    return cache(partial(plain_answers, windowed, registered, bodies, tmp_path_factory.mktemp("oracle")))


def plain_answers(windowed, registered, bodies, folder, quantization):
    keys = {**registered, "kv_cache_config": {"enable_block_reuse": False}, "disable_overlap_scheduler": True}
    with Server.serve(folder, windowed, "--num_threads", 1, quantization=quantization, **keys) as plain:
        answers = [plain.ready().complete(**body) for body in bodies]
        for body, answer in zip(bodies, answers, strict=True):
            assert [choice["text"].lstrip()[0] for choice in answer["choices"]] == ["["] * 2
            assert answer["choices"][0] != answer["choices"][1]
            for feature in ("prompt_adapter", "logits_processors"):
                assert bits(plain.complete(**{**body, feature: None}))["choices"] != bits(answer)["choices"]
        return list(map(bits, answers))


@pytest.mark.slow
@pytest.mark.parametrize(("drafter", "features", "other"), CASES)
def test_all_together(windowed, drafters, registered, bodies, oracle, tmp_path, drafter, features, other):
    def section(kind):
        keys = {"decoding_type": kind, "speculative_model": drafters.get(kind) or None, "adaptive_draft_len": False}
        return {"speculative_config": keys}

    generation = {f"{name.replace(' ', '_')}_size": 2 for name in features - {QUANTIZED}} | section(drafter)
    expected = oracle(quantization := "q4_0" if QUANTIZED in features else "auto")
    settings = {
        "quantization": quantization,
        "disable_overlap_scheduler": False,
        "worker_timeout_seconds": 240,
        "max_num_tokens": 24,
        "scheduler_config": {"capacity_scheduler_policy": "MAX_UTILIZATION"},
        "context_servers": {**section(other), "kv_cache_config": {"tokens_per_block": 16}},
        "generation_servers": {**generation, "kv_cache_config": {"max_tokens": POOL_BLOCKS * 16}},
    }
    with Server.cluster(tmp_path, windowed, **settings, **registered) as server, ThreadPoolExecutor(4) as clients:
        # The first decode waits for a second request's KV, so that one of the two must be preempted as they grow.
        prompt_tokens = ADAPTER_ROWS + len(bodies[0]["prompt"])
        (gate := tmp_path / f"gate-{prompt_tokens + 1}").touch()
        server.ready()
        for body in bodies[: len(BACKENDS)]:  # a request that still waits for its grammar would prevent the overlap
            server.complete(**{**body, "prompt": [5], "max_tokens": 2})
        blocks, steps = server.total("blocks_received"), server.total("overlapped_steps", "generation")
        answers = [clients.submit(server.complete, **body) for body in bodies]
        wait_until(lambda: server.total("blocks_received") > blocks + BLOCKS_OF_A_HANDOFF, "two have been handed over")
        wait_until(lambda: server.total("overlapped_steps", "generation") > steps, "a second step is under way")
        gate.unlink()
        assert [bits(answer.result()) for answer in answers] == expected
        assert any(cached_tokens(answer.result()) for answer in answers)
        (worker,) = server.workers("generation")
        assert worker["pauses"] and worker["accepted_draft_tokens"]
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
