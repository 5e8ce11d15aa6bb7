"""Tiny checkpoints that `transformers` writes, with the keys and tensor names of published files.

Every parameter is random, since a gain of one or a bias of zero would hide a mistake. The bits are the same everywhere.
"""

import json
import zlib

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support.quantized_matrices import random_bytes
from tests.support.tiny_model import CONFIG, noise, write_tokenizer


def _named(architecture, model_type):
    return {"architectures": [f"{architecture}ForCausalLM"], "model_type": model_type}


def _factors(count, top):
    return [1 + top * index / count for index in range(count)]


_GRANITE = {"attention_multiplier": 0.1, "embedding_multiplier": 3, "residual_multiplier": 0.6, "logits_scaling": 2.0}
YARN = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 1024}
_GEMMA4 = _named("Gemma4", "gemma4_text") | {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 21,
    "head_dim": 16,
    "global_head_dim": 40,
    "num_kv_shared_layers": 0,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 3.0,
    "tie_word_embeddings": True,
    "rope_parameters": {
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 5000.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 90.0},
    },
}
SHORT_CONTEXT = 64  # of Phi-3's LongRoPE
MIXTURES = {
    "granitemoe": _named("GraniteMoe", "granitemoe") | _GRANITE | {"num_local_experts": 7, "num_experts_per_tok": 3},
    "mixtral": _named("Mixtral", "mixtral") | {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 37},
    "qwen2_moe": {
        **_named("Qwen2Moe", "qwen2_moe"),
        "num_hidden_layers": 3,
        "mlp_only_layers": [1],
        "use_sliding_window": True,
        "sliding_window": 19,
        "num_experts": 5,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 35,
        "shared_expert_intermediate_size": 50,
    },
    "qwen3_moe": {
        **_named("Qwen3Moe", "qwen3_moe"),
        "num_experts": 18,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 20,
        "norm_topk_prob": True,
        "rope_scaling": YARN,
    },
    "gpt_oss": {
        **_named("GptOss", "gpt_oss"),
        "num_local_experts": 6,
        "num_experts_per_tok": 2,
        "sliding_window": 21,
        "swiglu_limit": 1.5,
        "rope_scaling": YARN | {"beta_fast": 32.0, "beta_slow": 1.0, "truncate": False},
    },
    "glm4_moe": {
        **_named("Glm4Moe", "glm4_moe"),
        "num_hidden_layers": 3,
        "attention_bias": True,
        "use_qk_norm": True,
        "partial_rotary_factor": 0.5,
        "n_routed_experts": 12,
        "num_experts_per_tok": 3,
        "n_group": 4,
        "topk_group": 2,
        "n_shared_experts": 2,
        "moe_intermediate_size": 20,
        "routed_scaling_factor": 1.5,
        "first_k_dense_replace": 1,
    },
    "gemma4_moe": {
        **_GEMMA4,
        "enable_moe_block": True,
        "num_experts": 6,
        "top_k_experts": 2,
        "moe_intermediate_size": 20,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
    },
}
_DELTA = {
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "head_dim": 24,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 20,
    "linear_value_head_dim": 18,
    "linear_conv_kernel_dim": 4,
}
_SHARED = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 20}
_SHARED |= {"shared_expert_intermediate_size": 35}
_MAMBA = (
    _named("GraniteMoeHybrid", "granitemoehybrid")
    | _GRANITE
    | {
        "num_hidden_layers": 3,
        "layer_types": ["mamba", "attention", "mamba"],
        "head_dim": None,
        "num_attention_heads": 6,
        "shared_intermediate_size": 50,
        "mamba_n_heads": 6,
        "mamba_d_state": 24,
        "mamba_chunk_size": 16,
    }
)
HYBRIDS = {
    "qwen3_5": _named("Qwen3_5", "qwen3_5_text") | _DELTA | {"tie_word_embeddings": True},
    "qwen3_5_moe": _named("Qwen3_5Moe", "qwen3_5_moe_text") | _DELTA | _SHARED | {"intermediate_size": None},
    "qwen3_next": _named("Qwen3Next", "qwen3_next") | _DELTA | _SHARED | {"linear_conv_kernel_dim": 3},
    "granite_hybrid": _MAMBA | {"num_local_experts": 0, "mamba_n_groups": 2, "position_embedding_type": "nope"},
    "granite_hybrid_moe": _MAMBA | {"num_local_experts": 5, "mamba_proj_bias": True, "position_embedding_type": "rope"},
}
_LATENT = {
    "num_hidden_layers": 3,
    "first_k_dense_replace": 1,
    "num_key_value_heads": CONFIG["num_attention_heads"],
    "head_dim": None,
    "kv_lora_rank": 40,
    "qk_nope_head_dim": 18,
    "qk_rope_head_dim": 12,
    "v_head_dim": 20,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 20,
    "rope_scaling": YARN | {"mscale": 0.707, "mscale_all_dim": 0.707},
}
LATENTS = {
    "deepseek_v2": _named("DeepseekV2", "deepseek_v2") | _LATENT | {"q_lora_rank": None},
    "deepseek_v3": _named("DeepseekV3", "deepseek_v3") | _LATENT | {"q_lora_rank": 28, "n_group": 4, "topk_group": 2},
}
SAVED_FAMILIES = (
    MIXTURES
    | HYBRIDS
    | LATENTS
    | {
        "granite": _named("Granite", "granite") | _GRANITE | {"attention_bias": True, "mlp_bias": True},
        "gemma4": {
            **_GEMMA4,
            "num_hidden_layers": 6,
            "layer_types": ["sliding_attention", "sliding_attention", "full_attention"] * 2,
            "num_kv_shared_layers": 3,
            "use_double_wide_mlp": True,
            "hidden_size_per_layer_input": 10,
        },
        "phi3": {
            **_named("Phi3", "phi3"),
            "head_dim": None,
            "num_attention_heads": 3,
            "num_key_value_heads": 1,
            "partial_rotary_factor": 0.75,
            "sliding_window": 37,
            "original_max_position_embeddings": SHORT_CONTEXT,
            "rope_scaling": {"type": "longrope", "short_factor": _factors(9, 0.5), "long_factor": _factors(9, 30)},
        },
        "smollm3": _named("SmolLM3", "smollm3") | {"num_hidden_layers": 4, "no_rope_layers": [1, 1, 1, 0]},
    }
)


def keys_of(name, **changes):
    keys = CONFIG | {"pad_token_id": None, "bos_token_id": None} | SAVED_FAMILIES[name] | changes
    if keys.get("hidden_size_per_layer_input"):
        keys["vocab_size_per_layer_input"] = keys["vocab_size"]
    return {key: value for key, value in keys.items() if value is not None or key.endswith(("token_id", "lora_rank"))}


def write_family(folder, name, is_fused=False, **changes):
    """`is_fused` writes the experts as `transformers` holds them, all in one tensor, where published files differ."""
    keys = keys_of(name, **changes)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**json.loads(json.dumps(keys))))
    for tensor_name, tensor in model.state_dict().items():
        is_gain = "norm" in tensor_name or tensor_name.endswith(("scale", "scalar"))
        is_gain &= "linear_conv_kernel_dim" not in keys or "linear_attn" in tensor_name  # Qwen's others lie around 0
        # Gemma 4 does not scale its scores, and large ones would let rounding decide them.
        size = 0.4 if "gemma4" in name and tensor_name.endswith(("q_norm.weight", "k_norm.weight")) else 1
        spread = 2 if "sinks" in tensor_name else 0.25
        values = size * (noise(*tensor.shape, seed=zlib.crc32(tensor_name.encode())) * spread + is_gain)
        if tensor_name.endswith("A_log"):  # from heads that remember hundreds of tokens to those that forget at once
            values += torch.linspace(-5, 1, len(values))
        tensor.copy_(values if "correction_bias" in tensor_name else values.to(getattr(torch, keys["dtype"])))
    model.save_pretrained(folder, save_original_format=not is_fused)
    (folder / "config.json").write_text(json.dumps(keys))
    write_tokenizer(folder)
    return folder


def rewrite(folder, change, **keys):
    """Replaces a checkpoint's tensors by `change` of them, and adds keys to its config."""
    tensors = {
        name: each.contiguous().clone() for name, each in change(load_file(folder / "model.safetensors")).items()
    }
    save_file(tensors, folder / "changed", {"format": "pt"})
    (folder / "changed").replace(folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | keys))
    return folder


def as_mxfp4(folder):
    """Gives a gpt-oss random MXFP4 experts, under the published names."""

    def change(tensors):
        for seed, name in enumerate([name for name in tensors if name.endswith("_proj")]):
            experts, inputs, outputs = tensors.pop(name).shape
            blocks = random_bytes(experts, outputs, inputs // 32, 16, seed=seed)
            tensors[f"{name}_blocks"] = torch.from_numpy(blocks)
            tensors[f"{name}_scales"] = torch.from_numpy(121 + random_bytes(*blocks.shape[:3], seed=99 + seed) % 3)
        return tensors

    return rewrite(folder, change, quantization_config={"quant_method": "mxfp4"})
