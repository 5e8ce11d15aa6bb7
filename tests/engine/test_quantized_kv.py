"""Whole models with 8-bit KV: close to their 16-bit selves, and the same bits whatever the engine does."""

import pytest
import torch

from baton import LLM, SamplingParams
from baton.kernels.interface import TokenSpan
from baton.kernels.reference.backend import ReferenceKernels
from baton.kv_cache.layout import QUANTIZED_KV_DTYPES
from baton.models.config import read_model_config
from baton.planner import roofline
from baton.runner.settings import SpeculationSettings
from baton.text.tokenizer import Tokenizer
from benchmarks import kv_dtypes
from tests.engine.test_invariance import by_choice, each_alone, family_requests
from tests.kernels.state_cases import assert_drafts_roll_back_and_snapshots_resume
from tests.support.families import write_family
from tests.support.in_process import generate, load_executor, run_engine, span_after
from tests.support.prediction import write_predicting
from tests.support.tiny_encoders import tokens_of
from tests.support.tiny_model import PROSE, some_tokens

# With windows and sinks, with layers of other sizes that share KV, with a recurrent state, and with latents.
FAMILIES = ["gpt_oss", "gemma4", "qwen3_5", "deepseek_v3"]
TOLERANCES = {"int8": 0.025, "fp8": 0.12}


def typical_error(logits, exact):
    """The median over the tokens, since rounding now and then leads a router to another expert."""
    return ((logits - exact).norm(dim=1) / exact.norm(dim=1)).median()


@pytest.mark.parametrize("name", FAMILIES)
def test_logits_are_close_to_those_of_fp32_kv_and_closer_to_the_reference(tmp_path, name):
    folder, tokens = write_family(tmp_path, name, dtype="float32"), some_tokens(150)

    def logits(dtype, kernels=None):
        executor = load_executor(folder, kernels, kv_dtype=dtype)
        executor.cache.data.view(torch.uint8).fill_(0xFF)
        return executor.forward([span_after(executor.layout, tokens, 0, len(tokens), len(tokens))]).clone()

    exact = logits("float32")
    for dtype, tolerance in TOLERANCES.items():
        ours = logits(dtype)
        assert typical_error(ours, logits(dtype, ReferenceKernels())) < typical_error(ours, exact) / 2 < tolerance / 2


@pytest.mark.parametrize(("name", "dtype"), list(zip(FAMILIES, QUANTIZED_KV_DTYPES * 2, strict=True)))
def test_chunks_reuse_and_preemption_change_no_bit(tmp_path, name, dtype):
    model, requests = write_family(tmp_path, name), family_requests()[:4]
    expected, layout = each_alone(model, requests, kv_dtype=dtype), read_model_config(model).kv_layout(16, dtype)
    for chunk in (7, 50):
        blocks = 24 * layout.groups + 6 * layout.state_blocks()
        settings = {"max_num_tokens": chunk, "num_blocks": blocks, "tokens_per_block": 16, "kv_dtype": dtype}
        assert by_choice(generate(model, requests, 2, overcommits=True, **settings)) == expected


def test_a_recurrent_state_stays_fp32_and_rolls_back(tmp_path):
    executor = load_executor(write_family(tmp_path, "granite_hybrid"), kv_dtype="int8")
    assert executor.cache.of_layer(executor.layout.specs.index(executor.layout.state)).dtype == torch.float32
    assert_drafts_roll_back_and_snapshots_resume(executor, 40)


@pytest.mark.parametrize(("kind", "dtype"), [("DraftTarget", "fp8"), ("Eagle3", "int8"), ("MTP", "fp8")])
def test_drafts_change_no_bit(deep, drafters, tmp_path, kind, dtype):
    model = write_predicting(tmp_path, "deepseek_v3") if kind == "MTP" else deep
    requests, drafts = family_requests()[::4], SpeculationSettings(kind, 2, drafters.get(kind, ""), adapts=False)
    outcomes, engine = run_engine(model, [requests], kv_dtype=dtype, speculation=drafts, max_num_tokens=50)
    assert by_choice(outcomes) == each_alone(model, requests, kv_dtype=dtype)
    assert engine.accepted_draft_tokens


@pytest.mark.parametrize("dtype", QUANTIZED_KV_DTYPES)
def test_t5_quantizes_its_cross_attention_and_not_its_encoder(t5, dtype):
    usual, small = (load_executor(t5, **keys).runner for keys in ({}, {"kv_dtype": dtype}))
    source = TokenSpan(tokens_of(70), 0, range(3), 0, source=70)
    (encode_and_store, _), (encode, _) = usual.encoder.passes[0], small.encoder.passes[0]
    assert torch.equal(encode([source]), encode_and_store([source]))

    prompts, params = [tokens_of(count) for count in (1, 32, 150)], {"max_tokens": 9, "ignore_eos": True, "seed": 1}

    def logits(groups, kv_dtype):
        with LLM(t5, kv_cache_config={"dtype": kv_dtype}) as llm:
            results = [llm.generate(each, SamplingParams(return_generation_logits=True, **params)) for each in groups]
        return torch.stack([each.outputs[0].generation_logits for group in results for each in group])

    together = logits([prompts], dtype)
    assert torch.equal(together, logits([[prompt] for prompt in prompts], dtype))
    assert 0 < typical_error(together[:, 0], logits([prompts], "auto")[:, 0]) < TOLERANCES[dtype]


def test_each_dtype_has_its_own_numerics_id_and_its_own_cost(tiny):
    dtypes, config = ("bfloat16", *QUANTIZED_KV_DTYPES), read_model_config(tiny)
    assert len({load_executor(tiny, kv_dtype=dtype).numerics_id for dtype in dtypes}) == 3
    usual, *small = (roofline.estimate("h100", "", config, "bfloat16", dtype, 1).steps.key_seconds for dtype in dtypes)
    assert small == [pytest.approx(usual * (2 * 24 + 4) / (4 * 24))] * 2


@pytest.mark.slow
def test_int8_costs_the_real_model_under_a_hundredth_of_its_perplexity(real):
    executors = {dtype: load_executor(real, threads=2, kv_dtype=dtype) for dtype in ("bfloat16", "int8")}
    tokens = Tokenizer(real).encode_plain(PROSE.read_text())
    scores = kv_dtypes.accuracy(executors, [tokens[first : first + 512] for first in range(0, 2048, 512)])
    (usual, _), (perplexity, divergence) = scores.values()
    assert perplexity == pytest.approx(usual, rel=0.01) and 0 < divergence < 0.003
