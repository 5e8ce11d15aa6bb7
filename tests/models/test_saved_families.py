"""The mixtures of experts and the families beside them: right by `transformers`, and the same bits however run."""

import itertools
from dataclasses import replace

import pytest
import torch
import transformers
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from baton import LLM, SamplingParams
from baton.kernels.interface import TokenSpan, VirtualTokens
from baton.kernels.reference.backend import ReferenceKernels
from baton.models.config import read_model_config
from baton.runner.settings import ParallelSettings, SpeculationSettings
from tests.engine.test_invariance import by_choice, each_alone, family_requests
from tests.support.families import SAVED_FAMILIES, SHORT_CONTEXT, YARN, as_mxfp4, keys_of, rewrite, write_family
from tests.support.in_process import generate, load_executor, run_engine, span_after
from tests.support.tiny_model import noise, some_tokens

TOKENS = some_tokens(140)  # past every window, and a tile of keys


def theirs(folder, tokens=TOKENS, dtype=torch.float32):
    model, loaded = AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, output_loading_info=True, experts_implementation="eager"
    )
    assert not loaded["missing_keys"] and not loaded["unexpected_keys"]
    with torch.inference_mode():
        return model(torch.tensor([tokens])).logits[0].float()


def ours(folder, kernels=None, tokens=TOKENS, **changes):
    """Returns the logits after every token. They are run in chunks, and the last ones one at a time."""
    executor = load_executor(folder, kernels, **changes)
    is_long = 0 < read_model_config(folder).short_context < len(tokens)
    edges = [*range(0, len(tokens) - 3, 48), *range(len(tokens) - 3, len(tokens) + 1)]
    spans = [
        span_after(executor.layout, tokens[a:b], a, len(tokens), b - a, is_long_context=is_long)
        for a, b in itertools.pairwise(edges)
    ]
    return torch.cat([executor.forward([span]).cpu().clone() for span in spans])


def assert_true_fp32(folder, tokens=TOKENS):
    expected = theirs(folder, tokens)
    for kernels in (None, ReferenceKernels()):
        torch.testing.assert_close(ours(folder, kernels, tokens), expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("name", SAVED_FAMILIES)
def test_fp32_is_true_fp32(tmp_path, name):
    assert_true_fp32(write_family(tmp_path, name, dtype="float32"))


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("granitemoe", {"is_fused": True}),
        ("mixtral", {"is_fused": True, "num_experts_per_tok": 4}),
        ("qwen2_moe", {"is_fused": True, "norm_topk_prob": True, "mlp_only_layers": [], "decoder_sparse_step": 2}),
        ("qwen3_moe", {"norm_topk_prob": False, "use_sliding_window": True, "sliding_window": 9}),
        ("qwen3_moe", {"rope_scaling": YARN | {"mscale": 0.7, "mscale_all_dim": 1.2, "beta_fast": 8, "beta_slow": 2}}),
        ("qwen3_moe", {"rope_scaling": YARN | {"attention_factor": 0.8}, "num_experts_per_tok": 1}),
        ("gpt_oss", {"swiglu_alpha": 1.1, "swiglu_limit": 7.0}),
        ("glm4_moe", {"n_group": 1, "topk_group": 1, "norm_topk_prob": False, "use_qk_norm": False}),
        ("glm4_moe", {"rope_scaling": YARN, "partial_rotary_factor": 0.25}),
        ("gemma4", {"head_dim": 256, "global_head_dim": 512, "num_attention_heads": 2, "attention_bias": True}),
        ("gemma4", {"layer_types": ["full_attention", "sliding_attention"] * 3, "final_logit_softcapping": None}),
        ("qwen3_5", {"layer_types": None, "full_attention_interval": 3, "attention_bias": True}),
        ("qwen3_5", {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_num_key_heads": 6}),
        ("qwen3_5_moe", {"is_fused": True, "rope_scaling": YARN | {"mrope_section": [1, 1, 1]}}),
        ("qwen3_next", {"mlp_only_layers": [0], "norm_topk_prob": False, "linear_conv_kernel_dim": 2}),
        ("granite_hybrid", {"mamba_conv_bias": False, "mamba_n_groups": 1, "mamba_expand": 1}),
        ("granite_hybrid_moe", {"layer_types": ["attention"] * 3}),
        ("deepseek_v2", {"q_lora_rank": 30, "rope_scaling": None, "first_k_dense_replace": 0}),
        ("deepseek_v3", {"q_lora_rank": None, "rope_interleave": False, "n_group": 1, "topk_group": 1}),
        ("deepseek_v3", {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128}),
        ("smollm3", {"use_sliding_window": True, "sliding_window": 9, "no_rope_layers": None}),
        ("phi3", {"rope_scaling": None, "partial_rotary_factor": 1.0, "sliding_window": 262144}),
    ],
    ids=lambda each: each if isinstance(each, str) else "-".join(each),
)
def test_other_keys_and_layouts(tmp_path, name, changes):
    assert_true_fp32(write_family(tmp_path, name, dtype="float32", **changes))


@pytest.mark.parametrize("name", SAVED_FAMILIES)
def test_bf16_is_as_close_as_in_transformers(tmp_path, name):
    """By the median, since a near tie in a router sends a token to another expert on either side."""
    exact = theirs(folder := write_family(tmp_path, name))
    our_error, their_error = (
        (each - exact).norm(dim=1).median() for each in (ours(folder), theirs(folder, dtype=torch.bfloat16))
    )
    assert our_error <= 1.5 * their_error  # their rounding differs from one CPU to the next


def test_published_mxfp4_experts_are_those_that_transformers_unpacks(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "dtype": "float32"}
    folder = as_mxfp4(write_family(tmp_path / "packed", "gpt_oss", **sizes))
    stored = load_file(folder / "model.safetensors")
    unpacked = {
        name.removesuffix("_blocks"): convert_moe_packed_tensors(
            blocks, stored[name.replace("blocks", "scales")]
        ).float()
        for name, blocks in stored.items()
        if name.endswith("_blocks")
    }
    expected = theirs(rewrite(write_family(tmp_path / "dense", "gpt_oss", **sizes), lambda dense: dense | unpacked))
    torch.testing.assert_close(ours(folder, ReferenceKernels()), expected, atol=2e-4, rtol=0)
    assert (ours(folder) - expected).norm(dim=1).median() < 0.02 * expected.norm(dim=1).median()


@pytest.mark.parametrize("kind", ["Gemma4", "Gemma4Unified"])
def test_the_text_model_inside_a_multimodal_gemma(tmp_path, kind):
    keys = keys_of("gemma4", dtype="float32", attention_k_eq_v=True, num_global_key_value_heads=1)
    keys |= {"hidden_size_per_layer_input": 10 if kind == "Gemma4" else 0, "use_bidirectional_attention": "vision"}
    text = AutoModelForCausalLM.from_pretrained(write_family(tmp_path, "gemma4", **keys))
    own = {key: value for key, value in keys.items() if key not in ("architectures", "model_type")}
    config = getattr(transformers, f"{kind}Config")(text_config=own | {"pad_token_id": 0})
    whole = getattr(transformers, f"{kind}ForConditionalGeneration")(config).eval()
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.save_pretrained(tmp_path)
    assert "per_layer_config" in (tmp_path / "config.json").read_text()
    with torch.inference_mode():
        torch.testing.assert_close(ours(tmp_path), whole(torch.tensor([TOKENS])).logits[0], atol=2e-4, rtol=0)


def test_longrope_takes_its_factors_from_the_request_and_not_from_its_chunks(tmp_path):
    folder, prompt = write_family(tmp_path, "phi3", dtype="float32"), TOKENS[:50]
    short, long = theirs(folder, prompt), theirs(folder)[:50]
    assert (short - long).abs().max() > 0.1
    with LLM(folder, max_num_tokens=16) as llm:
        answers = []
        for max_tokens, expected in [(SHORT_CONTEXT - 49, short), (SHORT_CONTEXT - 48, long)]:
            params = SamplingParams(max_tokens=max_tokens, temperature=0, ignore_eos=True, logprobs=1)
            (scored,) = llm.generate(prompt, SamplingParams(max_tokens=max_tokens, return_context_logits=True))
            torch.testing.assert_close(scored.context_logits, expected, atol=2e-4, rtol=0)
            answers.append((params, llm.generate(prompt, params)[0].outputs))
        for params, outputs in answers:  # now both kinds of KV are in the cache
            assert llm.generate(prompt, params)[0].outputs == outputs


@pytest.mark.parametrize("name", ["granite", "gemma4"])
def test_virtual_tokens_act_as_inputs_embeds(tmp_path, name):
    """Granite multiplies them. Gemma 4 gives them the per-layer embeddings of token 0."""
    folder, rows = write_family(tmp_path, name, dtype="float32"), noise(3, 72)
    model, ids = AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False), torch.tensor([[0, 0, 0, 5, 6]])
    embedded = torch.cat([rows[None], model.get_input_embeddings()(ids[:, 3:])], 1)
    more = {"per_layer_inputs": model.model.get_per_layer_inputs(ids)} if name == "gemma4" else {}
    span = TokenSpan([400, 401, 402, 5, 6], 0, range(9), 5, VirtualTokens([0, 1, 2], rows))
    for kernels in (None, ReferenceKernels()):
        logits = load_executor(folder, kernels).forward([span])
        torch.testing.assert_close(logits, model(inputs_embeds=embedded, **more).logits[0], atol=2e-4, rtol=0)


def test_fused_and_separate_experts_give_the_same_bits(tmp_path):
    fused, separate = (write_family(tmp_path / str(each), "qwen3_moe", each) for each in (True, False))
    assert "model.layers.0.mlp.experts.gate_up_proj" in load_file(fused / "model.safetensors")
    assert "model.layers.0.mlp.experts.17.up_proj.weight" in load_file(separate / "model.safetensors")
    assert torch.equal(ours(fused), ours(separate))


@pytest.mark.parametrize("name", SAVED_FAMILIES)
def test_the_same_bits_with_reuse_and_drafts_in_a_small_pool(tmp_path, name):
    model, requests = write_family(tmp_path, name), family_requests()
    requests = [replace(each, is_long_context=name == "phi3" and len(each.prompt) > 25) for each in requests]
    expected, layout = each_alone(model, requests), read_model_config(model).kv_layout(16, "bfloat16")
    drafts = SpeculationSettings("DraftTarget", 3, str(model), adapts=False)
    for chunk, logical_blocks, speculation in [(7, 22, None), (50, 30, drafts), (1024, 999, None)]:
        blocks = logical_blocks * layout.groups + logical_blocks // 5 * layout.state_blocks(3)
        settings = {"max_num_tokens": chunk, "num_blocks": blocks, "speculation": speculation}
        assert by_choice(generate(model, requests, 3, tokens_per_block=16, **settings)) == expected


@pytest.mark.parametrize(
    ("name", "parallel", "changes"),
    [
        ("gpt_oss", ParallelSettings(2, 1, 2), {}),
        ("qwen3_next", ParallelSettings(2, 1, 2, attention_dp=True), {}),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ("qwen2_moe", ParallelSettings(4, 1, 2), {}),
                ("granitemoe", ParallelSettings(3, 1, 3), {"quantization": "q8_0"}),
                ("glm4_moe", ParallelSettings(2, 2), {}),
                ("mixtral", ParallelSettings(2, 2, 2), {}),
                ("qwen3_moe", ParallelSettings(2), {"quantization": "fp8"}),
                ("gemma4_moe", ParallelSettings(3, 1, 3), {}),
                ("gemma4", ParallelSettings(2, 2), {"quantization": "q8_0"}),
                ("phi3", ParallelSettings(2, 2), {}),
                ("granite", ParallelSettings(2), {}),
                ("smollm3", ParallelSettings(1, 2), {}),
                ("qwen3_5", ParallelSettings(4), {}),
                ("qwen3_next", ParallelSettings(2, 2), {"quantization": "q8_0", "max_num_tokens": 200}),
                ("granite_hybrid", ParallelSettings(3), {"quantization": "fp8"}),
                ("granite_hybrid_moe", ParallelSettings(1, 3), {}),
                ("deepseek_v2", ParallelSettings(3), {"quantization": "q4_0"}),
                ("deepseek_v3", ParallelSettings(2, 2, 2, attention_dp=True), {}),
                ("gemma4", ParallelSettings(3, attention_dp=True), {"quantization": "q8_0"}),
            ]
        ),
    ],
    ids=str,
)
def test_ranks_give_the_bits_and_the_numerics_id_of_one(tmp_path, name, parallel, changes):
    model, ids = write_family(tmp_path, name), []
    requests = [replace(each, is_long_context=name == "phi3") for each in family_requests()[:4]]
    found, _ = run_engine(model, [requests], 1, lambda each: ids.append(each.numerics_id), parallel=parallel, **changes)
    assert by_choice(found) == each_alone(model, requests, **changes)
    assert ids == [load_executor(model, **changes).numerics_id]
