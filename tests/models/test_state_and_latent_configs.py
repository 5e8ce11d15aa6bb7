"""Models with recurrent state or latent attention: published sizes and layouts, refusals, and plans."""

import re

import pytest
import torch
import transformers
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from baton.config.plan import make_plan
from baton.config.schema import ClusterConfig, validate
from baton.errors import SetupError
from baton.host import Host
from baton.kernels.reference.backend import ReferenceKernels
from baton.models.config import parse_model_config
from baton.models.parts import divide
from benchmarks.state_models import GRANITE_H_350M, QWEN_0_8B
from tests.models.test_mixture_configs import shape
from tests.models.test_saved_families import TOKENS, ours, theirs
from tests.support.families import keys_of, rewrite, write_family
from tests.support.tiny_model import noise

DEEPSEEK_V3 = shape("DeepseekV3", 129280, 7168, 18432, 61, 128, 128, None, n_routed_experts=256)
DEEPSEEK_V3 |= {"moe_intermediate_size": 2048}
KIMI_K2 = DEEPSEEK_V3 | {"model_type": "kimi_k2", "vocab_size": 163840, "num_attention_heads": 64}
KIMI_K2 |= {"n_routed_experts": 384, "first_k_dense_replace": 1, "n_group": 1, "topk_group": 1}
QWEN3_NEXT = shape("Qwen3Next", 151936, 2048, 5120, 48, 16, 2, 256, num_experts=512, moe_intermediate_size=512)
QWEN3_NEXT |= {"shared_expert_intermediate_size": 512}


@pytest.mark.parametrize(
    ("keys", "billions"), [(DEEPSEEK_V3, 671), (KIMI_K2, 1026), (QWEN3_NEXT, 80), (GRANITE_H_350M, 0.34)]
)
def test_published_shapes_have_their_published_sizes(tmp_path, keys, billions):
    assert parse_model_config(keys, tmp_path).parameters == pytest.approx(billions * 1e9, rel=0.01)


def test_a_token_of_deepseek_takes_only_its_latents(tmp_path):
    layout = parse_model_config(DEEPSEEK_V3, tmp_path).kv_layout(32, "bfloat16")
    assert layout.groups * layout.block_bytes == 32 * 61 * 576 * 2


@pytest.mark.parametrize(("name", "kind"), [("qwen3_5", "Qwen3_5"), ("qwen3_5_moe", "Qwen3_5Moe")])
def test_the_text_model_inside_a_multimodal_qwen(tmp_path, name, kind):
    rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25}
    keys = keys_of(
        name, dtype="float32", rope_parameters=rope | {"mrope_section": [1, 1, 1], "mrope_interleaved": True}
    )
    text = AutoModelForCausalLM.from_pretrained(write_family(tmp_path, name, dtype="float32"))
    own = {key: value for key, value in keys.items() if key not in ("architectures", "model_type")}
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": 72}
    config = getattr(transformers, f"{kind}Config")(
        text_config=own, vision_config=vision, tie_word_embeddings=keys["tie_word_embeddings"]
    )
    whole = getattr(transformers, f"{kind}ForConditionalGeneration")(config).eval()
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.save_pretrained(tmp_path)
    assert "model.language_model.layers.0.linear_attn.A_log" in load_file(tmp_path / "model.safetensors")
    with torch.inference_mode():
        torch.testing.assert_close(ours(tmp_path), whole(torch.tensor([TOKENS])).logits[0], atol=2e-4, rtol=0)


@pytest.mark.parametrize("name", ["deepseek_v3", "qwen3_next", "glm4_moe"])
def test_fp8_with_a_scale_for_each_block_as_these_families_are_published(tmp_path, name):
    exact = {}

    def as_fp8(tensors):
        for seed, key in enumerate([key for key in tensors if re.search(r"_proj(_with_mqa|_qkvz)?\.weight", key)]):
            rows, inputs = tensors[key].shape
            scales = 2 ** (noise(-(-rows // 128), -(-inputs // 128), seed=seed) * 2).round() / 256
            spread = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[:rows, :inputs]
            tensors[key], tensors[f"{key}_scale_inv"] = (tensors[key] / spread).to(torch.float8_e4m3fn), scales
            exact[key] = tensors[key].float() * spread
        return tensors

    packed, dense = (write_family(tmp_path / each, name, dtype="float32") for each in ("packed", "dense"))
    rewrite(packed, as_fp8, quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128]})
    expected = theirs(rewrite(dense, lambda tensors: tensors | exact))
    torch.testing.assert_close(ours(packed, ReferenceKernels()), expected, atol=5e-4, rtol=0)
    assert (ours(packed) - expected).norm(dim=1).median() < 0.05 * expected.norm(dim=1).median()


@pytest.mark.parametrize(
    ("name", "changes", "named"),
    [
        ("qwen3_5", {"linear_num_key_heads": 4}, "linear_num_key_heads must divide linear_num_value_heads"),
        ("qwen3_5", {"linear_key_head_dim": 513}, "linear_key_head_dim is above the limit of 512"),
        ("qwen3_5", {"layer_types": ["linear_attention"] * 4}, "no attention layer"),
        ("qwen3_5", {"layer_types": ["sliding_attention"] * 4}, "layer_types must give one of"),
        ("qwen3_5", {"attn_output_gate": False}, "attn_output_gate is not supported"),
        ("granite_hybrid", {"time_step_limit": [0.001, 0.1]}, "time_step_limit is not supported"),
        ("granite_hybrid", {"mamba_d_conv": 0}, "mamba_d_conv must be a whole number"),
        ("deepseek_v2", {"topk_method": "group_limited_greedy"}, "topk_method is not supported"),
        ("deepseek_v3", {"qk_rope_head_dim": 7}, "must be even"),
        ("deepseek_v3", {"kv_lora_rank": 2048}, "kv_lora_rank is above the limit of 1024"),
    ],
)
def test_a_config_that_would_be_computed_wrongly_is_refused(tmp_path, name, changes, named):
    with pytest.raises(SetupError, match=named):
        parse_model_config(keys_of(name, **changes), tmp_path)


def test_more_ranks_than_heads_need_attention_dp(tmp_path):
    config = parse_model_config(keys_of("qwen3_5", linear_num_value_heads=2), tmp_path)
    with pytest.raises(SetupError, match="a recurrent layer has only 2 heads"):
        divide(config, 3)
    assert len(divide(config, 8, attention_dp=True)) == 8


def plan_of(folder, **keys):
    config = validate(ClusterConfig, {"model": str(folder), **keys}, "", no_effect := set())
    return make_plan(config, folder, Host(2, 16 << 30), no_effect)


def test_the_keys_reach_the_engine_and_states_come_on_top_of_max_tokens(tmp_path):
    cache = {"max_tokens": 320, "state_snapshot_fraction": 0.25, "mamba_state_cache_interval": 64}
    keys = {"kv_cache_config": cache, "max_batch_size": 3, "tensor_parallel_size": 2, "enable_attention_dp": True}
    plan = plan_of(write_family(tmp_path, "qwen3_5"), **keys)
    engine, layout = plan.launched[1].settings.engine, plan.model.kv_layout(32, "bfloat16")
    assert (engine.state_snapshot_fraction, engine.state_snapshot_interval, engine.parallel.kv_ranks) == (0.25, 64, 2)
    assert engine.num_blocks == 10 + 3 * layout.state_blocks() and not any("no effect" in note for note in plan.notes)


def test_keys_that_this_model_or_layout_has_no_use_for_are_named(tiny):
    (note,) = plan_of(tiny, enable_attention_dp=True, kv_cache_config={"mamba_state_cache_interval": 64}).notes
    assert re.fullmatch(r"these keys have no effect: enable_attention_dp \(.*\), mamba_state_cache_interval", note)


@pytest.mark.parametrize("keys", [QWEN_0_8B, GRANITE_H_350M, QWEN3_NEXT])
def test_a_state_wastes_little_of_its_blocks(tmp_path, keys):
    config = parse_model_config(keys, tmp_path)
    layout, sizes = config.kv_layout(32, "bfloat16"), config.recurrent
    needed = 4 * len(sizes.layers) * sizes.value_heads * sizes.spec.head_floats()
    assert needed <= layout.state_blocks() * layout.block_bytes < 1.1 * needed
