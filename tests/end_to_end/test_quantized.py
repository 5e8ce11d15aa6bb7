"""Quantized models as users serve and compare them."""

import pytest

from tests.end_to_end.cases import answered_cases, assert_same_alone_and_together
from tests.end_to_end.test_drop_in import refusal, router
from tests.evals import harness
from tests.evals.public_sets import write_sets
from tests.models.quantized.write_gguf import HERE, MIXED, SOURCES
from tests.support.requests import EXACT, HELLO, PERSON, bits, guided_by
from tests.support.servers import Server


@pytest.fixture(scope="module")
def rounded(tiny, registered, tmp_path_factory):
    """`plain` with 4-bit weights."""
    folder, flags = tmp_path_factory.mktemp("rounded"), ["--num_threads", 1, "--quantization", "q4_0"]
    with Server.serve(folder, tiny, *flags, kv_cache_config={"enable_block_reuse": False}, **registered) as server:
        yield server.ready()


def test_every_feature_across_a_split_equals_one_plain_worker(tiny, registered, rounded, tmp_path):
    drafts = {"decoding_type": "NGram", "adaptive_draft_len": False}
    settings = {"context_servers": {"max_num_tokens": 50}, "generation_servers": {"speculative_config": drafts}}
    with Server.cluster(tmp_path, tiny, quantization="q4_0", **settings, **registered) as server:
        cases = answered_cases(rounded)
        assert assert_same_alone_and_together(server.ready(), cases) > 0
        assert server.total("recomputed_requests") == 0 < server.total("blocks_received")
        assert "q4_0 weights" in server.output


def test_workers_of_different_formats_are_refused(plain, rounded, tmp_path):
    assert "its model (weights, config, dtype, quantization" in refusal(router(tmp_path, [rounded.url], [plain.url]))


def test_a_gguf_file_is_served_alone_and_across_a_split(tmp_path):
    body = {**EXACT, "messages": HELLO, "logprobs": True, "seed": 1, "max_tokens": 60, "temperature": 1}
    with Server.serve(tmp_path / "one", MIXED) as one, Server.cluster(tmp_path / "two", f"{HERE}:Q4_K_M") as two:
        for each in body, {**body, "response_format": guided_by(PERSON)}:
            assert bits(two.ready().complete(**each)) == bits(one.ready().complete(**each))
        assert two.total("blocks_received") and "GGUF Q4_K_M weights" in one.output


@pytest.mark.parametrize(
    "flags", [("--model", HERE / "llama-Q8_0.gguf"), pytest.param(("--quantization", "q8_0"), marks=pytest.mark.slow)]
)
def test_one_command_compares_a_quantized_model_with_its_original(tmp_path, flags):
    models = [*flags, "--original", SOURCES["llama"](tmp_path / "source")]
    ran = harness.run("eval", tmp_path / "out", *models, "--data_dir", write_sets(tmp_path / "data"))
    original, quantized = (ran.verdict(target, "wikitext") for target in ("original", "quantized"))
    one, other = (each["scores"]["perplexity"]["value"] for each in (original, quantized))
    assert ran.code == 0 and one != other == pytest.approx(one, rel=0.02), ran.printed
    assert 0 < quantized["kl_divergence"]["mean"] < 0.01 and "KL divergence from the original" in ran.printed
    assert ran.verdict("quantized", "piqa")["scores"]


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        (["--original", "a", "--model", "b", "--require", "exact"], "a second target to compare with, besides"),
        (["--original", "a"], "needs the quantized model too"),
        (["--url", "localhost:1", "--quantization", "q8_0"], "goes with --original alone"),
    ],
)
def test_a_comparison_that_would_ignore_a_flag_is_refused(tmp_path, flags, problem):
    assert problem in harness.refusal("eval", tmp_path, *flags)
