"""Checks decoders against `transformers`, since two of our own outputs can be equal and both wrong."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, Gemma3Config, Gemma3ForConditionalGeneration

from baton.kernels.reference.backend import ReferenceKernels
from baton.models.layers.rotary import rotary_tables
from baton.models.locate import locate_model
from baton.models.rope_config import RopeConfig
from baton.text.tokenizer import Tokenizer
from tests.support.in_process import last_logits, load_executor
from tests.support.tiny_model import FAMILIES, some_tokens, write_tiny_model

# Both sides of a block (32), a chunk (48) and a key tile (128).
CHUNK = 48
LENGTHS = [1, 2, 31, 32, 33, 47, 48, 49, 96, 97, 127, 128, 129]
TEXT = "The router hands each prompt to one worker, which passes 2,048 keys and values to another. " * 3
TEXT += "def add(a, b):\n    return a + b\n\nÜber allen Gipfeln ist Ruh, in allen Wipfeln spürest du. " * 3
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


def theirs(folder, tokens, dtype):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    with torch.inference_mode():
        return model(torch.tensor([tokens])).logits[0, [length - 1 for length in LENGTHS]].float()


def ours(runner, tokens):
    return torch.stack([last_logits(runner, tokens[:length], CHUNK) for length in LENGTHS])


def assert_within_its_own_bf16_error(folder, tokens):
    exact = theirs(folder, tokens, torch.float32)
    our_error = (ours(load_executor(folder, threads=2), tokens) - exact).abs()
    their_error = (theirs(folder, tokens, torch.bfloat16) - exact).abs()
    assert our_error.max() <= their_error.max()
    assert our_error.mean() <= their_error.mean()
    return our_error, their_error


def test_the_real_model(real):
    tokens = Tokenizer(real).encode(TEXT, True)[: LENGTHS[-1]]
    our_error, their_error = assert_within_its_own_bf16_error(real, tokens)
    # At each length by itself too, with a margin: their rounding differs from one CPU to the next.
    assert (our_error.amax(1) <= 1.5 * their_error.amax(1)).all()


def test_a_tiny_bf16_model(tiny):
    assert_within_its_own_bf16_error(tiny, some_tokens(LENGTHS[-1]))


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"tie_word_embeddings": True, "num_key_value_heads": 6, "shards": 3},
        {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 1},
        {"rope_scaling": LLAMA3_ROPE},
        {"rope_scaling": {"type": "linear", "factor": 4.0}},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}},
        *FAMILIES.values(),
        {**FAMILIES["mistral"], "sliding_window": None},
        {**FAMILIES["qwen2"], "use_sliding_window": True, "max_window_layers": 10, "num_hidden_layers": 13},
        {
            **FAMILIES["qwen3"],
            "attention_bias": True,
            "use_sliding_window": True,
            "sliding_window": 40,
            "max_window_layers": 1,
        },
        {
            **FAMILIES["gemma3"],
            "layer_types": ["full_attention", "sliding_attention"] * 2,
            "rope_scaling": None,
            "rope_parameters": {
                "full_attention": {"rope_type": "linear", "factor": 2.0, "rope_theta": 7000.0},
                "sliding_attention": {"rope_type": "default", "rope_theta": 90.0},
            },
        },
    ],
    ids=lambda changes: changes.get("model_type") or "-".join(changes),
)
def test_fp32_is_true_fp32(tmp_path, changes):
    folder, tokens = write_tiny_model(tmp_path, dtype="float32", **changes), some_tokens(LENGTHS[-1])
    expected = theirs(folder, tokens, torch.float32)
    for kernels in (None, ReferenceKernels()):
        torch.testing.assert_close(ours(load_executor(folder, kernels), tokens), expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_in_bf16(tmp_path, family):
    assert_within_its_own_bf16_error(write_tiny_model(tmp_path, **FAMILIES[family]), some_tokens(LENGTHS[-1]))


def test_the_text_part_of_a_gemma_that_also_sees(tmp_path):
    folder, tokens = write_tiny_model(tmp_path, dtype="float32", **FAMILIES["gemma3"]), some_tokens(LENGTHS[-1])
    text = AutoModelForCausalLM.from_pretrained(folder)
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    whole = Gemma3ForConditionalGeneration(Gemma3Config(text_config=text.config, vision_config=vision))
    whole.model.language_model.load_state_dict(text.model.state_dict())
    expected = theirs(folder, tokens, torch.float32)
    whole.save_pretrained(folder)
    assert "Gemma3ForConditionalGeneration" in (folder / "config.json").read_text()
    torch.testing.assert_close(ours(load_executor(folder), tokens), expected, atol=2e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("size", ["360M", "1.7B"])
def test_the_larger_real_models(size):
    folder = locate_model(f"HuggingFaceTB/SmolLM2-{size}-Instruct")
    assert_within_its_own_bf16_error(folder, Tokenizer(folder).encode(TEXT, True)[: LENGTHS[-1]])


def test_fp16_weights_and_cache(tmp_path):
    folder, tokens = write_tiny_model(tmp_path, dtype="float16"), some_tokens(LENGTHS[-1])
    exact = theirs(folder, tokens, torch.float32)
    their_error = (theirs(folder, tokens, torch.float16) - exact).abs().max()
    assert (ours(load_executor(folder), tokens) - exact).abs().max() <= their_error


def test_the_cache_dtype_is_independent_of_the_weights(tiny):
    tokens = some_tokens(LENGTHS[-1])
    exact = theirs(tiny, tokens, torch.float32)
    narrow, wide = (
        (ours(load_executor(tiny, kv_dtype=dtype), tokens) - exact).abs().mean() for dtype in ("bfloat16", "float32")
    )
    assert wide < narrow


def test_rotary_tables_stay_exact_at_long_range():
    tables = rotary_tables(RopeConfig(500000.0), 8, 131072)
    frequencies = (500000.0 ** -(np.arange(0, 8, 2) / 8)).astype(np.float32)
    angles = (np.arange(131072, dtype=np.float32)[:, None] * frequencies).astype(np.float64)
    assert np.abs(tables.cos.numpy() - np.cos(angles)).max() < 4e-8
    assert np.abs(tables.sin.numpy() - np.sin(angles)).max() < 4e-8
