"""Turns a GGUF architecture's keys and tensor names into those of the same model's `config.json` and safetensors."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from baton.errors import SetupError, printable
from baton.models.families import granite_hybrid, qwen3_next
from baton.models.gguf import tensor_names as names
from baton.models.gguf.model_keys import ModelKeys, Tensors, common_keys, decoder_keys, mixture_keys

_SOFTMAX, _SIGMOID = 1, 2  # values of expert_gating_func
_GEMMA_27B_LAYERS = 62  # it scales attention by hidden size over heads, and no key says so


@dataclass(frozen=True)
class Architecture:
    read_config: Callable[[ModelKeys, Tensors], dict[str, Any]]
    tensor_names: dict[str, str] = field(default_factory=lambda: names.DECODER)
    layer_prefix: str = "model.layers"
    interleaves_heads: bool = False  # the rows of each query and key head, for llama.cpp's own form of RoPE
    gain_shift: float = 0.0  # the converter has added it to every norm's gain
    dtype: str = "bfloat16"  # where no matrix is dense
    overflows_fp16: bool = False  # its activations do, so an F16 matrix does not choose the dtype
    prediction_prefix: str = ""  # of the layer for multi-token prediction, if it is not numbered like the others

    def name_of(self, stored: str, layers: int | None = None) -> str:
        """`layers` counts the model's own."""
        layer, module, kind = re.fullmatch(r"(?s)(?:blk\.(\d+)\.)?(.*?)(\.weight|\.bias|)", stored).groups()  # type: ignore[union-attr]
        key = f"blk.{module}" if layer else module
        if (kind or key in names.BARE) and key in self.tensor_names:
            name = self.tensor_names[key] + kind
        elif (kind or key.endswith(".scale")) and key + kind in self.tensor_names:
            name = self.tensor_names[key + kind]
        else:
            raise SetupError(f"tensor {printable(stored[:100])} is not one that this architecture is known to have")
        if not layer or name.startswith("/"):
            return name.removeprefix("/")
        return f"{(layer == str(layers) and self.prediction_prefix) or f'{self.layer_prefix}.{layer}'}.{name}"


def _llama(keys: ModelKeys, tensors: Tensors) -> dict[str, Any]:
    if keys.get("expert_count"):
        return mixture_keys("MixtralForCausalLM", keys, tensors)
    if "blk.0.attn_q.bias" in tensors and "blk.0.attn_output.bias" not in tensors:
        return decoder_keys("Qwen2ForCausalLM", keys, tensors)  # which is Llama with only those biases
    return decoder_keys("LlamaForCausalLM", keys, tensors)


def _gemma3(keys: ModelKeys, tensors: Tensors) -> dict[str, Any]:
    config = decoder_keys("Gemma3ForCausalLM", keys, tensors)
    is_27b = config["num_hidden_layers"] == _GEMMA_27B_LAYERS
    if isinstance(pattern := keys.get("attention.sliding_window_pattern", 6), list):
        config["layer_types"] = ["sliding_attention" if each else "full_attention" for each in pattern]
    return config | {
        "sliding_window": keys.get("attention.sliding_window") or None,
        "sliding_window_pattern": pattern,
        "rope_local_base_freq": keys.get("rope.freq_base_swa", 10000.0),
        "query_pre_attn_scalar": config["hidden_size"] // config["num_attention_heads"]
        if is_27b
        else config["head_dim"],
        "final_logit_softcapping": keys.get("final_logit_softcapping"),
    }


def _bert(keys: ModelKeys, tensors: Tensors) -> dict[str, Any]:
    if (is_scorer := "cls.output.weight" in tensors) and "cls.weight" not in tensors:
        raise SetupError("tensor cls.weight is missing: the converter has dropped this cross-encoder's pooler")
    return common_keys(keys, tensors) | {
        "architectures": ["BertForSequenceClassification" if is_scorer else "BertModel"],
        "num_labels": len(keys.get("classifier.output_labels") or [0]),
        "layer_norm_eps": keys.get("attention.layer_norm_epsilon"),
        "type_vocab_size": keys.values.get("tokenizer.ggml.token_type_count", 2),
    }


def _granite(keys: ModelKeys, tensors: Tensors) -> dict[str, Any]:
    if keys.get("expert_count"):
        config = mixture_keys("GraniteMoeForCausalLM", keys, tensors)
    else:
        config = decoder_keys("GraniteForCausalLM", keys, tensors)
    return config | _granite_multipliers(keys, config["head_dim"])


def _granite_multipliers(keys: ModelKeys, head_dim: int) -> dict[str, Any]:
    return {
        "attention_multiplier": keys.get("attention.scale") or head_dim**-0.5,
        "embedding_multiplier": keys.get("embedding_scale") or 1,
        "residual_multiplier": keys.get("residual_scale") or 1,
        "logits_scaling": keys.get("logit_scale") or 1,
        "position_embedding_type": "rope" if keys.get("rope.scaling.finetuned", True) else "nope",
    }


def _qwen3_moe(keys: ModelKeys, tensors: Tensors) -> dict[str, Any]:
    return mixture_keys("Qwen3MoeForCausalLM", keys, tensors) | {"norm_topk_prob": True}  # no key says so


def _gpt_oss(keys: ModelKeys, tensors: Tensors) -> dict[str, Any]:
    keys = keys.with_values({"rope.scaling.yarn_truncate": keys.get("rope.scaling.yarn_truncate", False)})
    config = mixture_keys("GptOssForCausalLM", keys, tensors)
    config["rope_scaling"] = config["rope_scaling"] or {"rope_type": "default"}
    return config | {"sliding_window": keys.count("attention.sliding_window")}


def _with_dense_layers_first(name: str, keys: ModelKeys, tensors: Tensors) -> dict[str, Any]:
    return mixture_keys(name, keys, tensors) | {
        "first_k_dense_replace": keys.get("leading_dense_block_count", 0),
        "n_shared_experts": keys.get("expert_shared_count", 0),
        "norm_topk_prob": keys.get("expert_weights_norm", False),
    }


def _deepseek(keys: ModelKeys, tensors: Tensors) -> dict[str, Any]:
    if keys.get("attention.temperature_scale"):
        raise SetupError("deepseek2.attention.temperature_scale is not supported")
    rope_dim, sizes = keys.count("rope.dimension_count"), ("attention.key_length", "attention.value_length")
    key_dim, value_dim = (keys.count(f"{size}_mla", keys.get(size)) for size in sizes)
    is_v3 = keys.get("expert_gating_func") == _SIGMOID or any(".exp_probs_b." in name for name in tensors)
    turned = keys.with_values(dict.fromkeys(sizes, rope_dim))
    config = _with_dense_layers_first(f"DeepseekV{2 + is_v3}ForCausalLM", turned, tensors)
    if config["rope_scaling"] and isinstance(tenth := keys.get("rope.scaling.yarn_log_multiplier"), float):
        config["rope_scaling"] |= dict.fromkeys(("mscale", "mscale_all_dim"), round(10 * tenth, 6))
    groups = config["n_group"] or 1
    return config | {
        "n_group": groups,
        "topk_method": "noaux_tc" if is_v3 else "greedy" if groups == 1 else "group_limited_greedy",
        "q_lora_rank": keys.get("attention.q_lora_rank"),
        "kv_lora_rank": keys.count("attention.kv_lora_rank"),
        "qk_nope_head_dim": key_dim - rope_dim,
        "qk_rope_head_dim": rope_dim,
        "v_head_dim": value_dim,
    }


def _state_sizes(keys: ModelKeys, config_keys: Iterable[str]) -> dict[str, int]:
    """`config_keys` name the sizes, in the order of `RecurrentSizes`."""
    stored = "group_count", "time_step_rank", "state_size", "inner_size", "conv_kernel"
    groups, heads, key_dim, inner, taps = (keys.count(f"ssm.{key}") for key in stored)
    return dict(zip(config_keys, (groups, heads, key_dim, inner // heads, taps), strict=True))


def _layer_types(layers: int, tensors: Tensors) -> list[str]:
    return ["linear_attention" if f"blk.{layer}.ssm_a" in tensors else "full_attention" for layer in range(layers)]


def _qwen_hybrid(name: str, keys: ModelKeys, tensors: Tensors) -> dict[str, Any]:
    config = (mixture_keys if keys.get("expert_count") else decoder_keys)(f"{name}ForCausalLM", keys, tensors)
    return (config | _state_sizes(keys, qwen3_next.STATE_SIZES)) | {
        "layer_types": _layer_types(config["num_hidden_layers"], tensors),
        "mtp_num_hidden_layers": config["num_nextn_predict_layers"],
        "linear_value_heads_are_tiled": name != "Qwen3Next",
    }


def _granite_hybrid(keys: ModelKeys, tensors: Tensors) -> dict[str, Any]:
    keys = keys.with_values({"attention.head_count_kv": max(keys.by_layer("attention.head_count_kv"))})
    config = (mixture_keys if keys.get("expert_count") else decoder_keys)("GraniteMoeHybridForCausalLM", keys, tensors)
    shared = tensors.get("blk.0.ffn_down_shexp.weight") or tensors.get("blk.0.ffn_down.weight")
    return (
        config | _granite_multipliers(keys, config["head_dim"]) | _state_sizes(keys, granite_hybrid.STATE_SIZES)
    ) | {
        "layer_types": _layer_types(config["num_hidden_layers"], tensors),
        "num_local_experts": config.get("num_experts", 0),
        "shared_intermediate_size": shared and shared.shape[-1],
        "mamba_conv_bias": any(name.endswith(".ssm_conv1d.bias") for name in tensors),
        "mamba_proj_bias": any(name.endswith(".ssm_in.bias") for name in tensors),
    }


def _glm4_moe(keys: ModelKeys, tensors: Tensors) -> dict[str, Any]:
    return _with_dense_layers_first("Glm4MoeForCausalLM", keys, tensors) | {
        "scoring_func": "softmax" if keys.get("expert_gating_func") == _SOFTMAX else "sigmoid",
        "attention_bias": "blk.0.attn_q.bias" in tensors,
        "use_qk_norm": "blk.0.attn_q_norm.weight" in tensors,
    }


def _phi3(keys: ModelKeys, tensors: Tensors) -> dict[str, Any]:
    return decoder_keys("Phi3ForCausalLM", keys, tensors) | {
        "sliding_window": keys.get("attention.sliding_window") or None,
        "original_max_position_embeddings": keys.get("rope.scaling.original_context_length"),
    }


def _gemma4(keys: ModelKeys, tensors: Tensors) -> dict[str, Any]:
    kv_heads, inner = keys.by_layer("attention.head_count_kv"), keys.by_layer("feed_forward_length")
    slides = keys.get("attention.sliding_window_pattern")
    if not isinstance(slides, list) or len(slides) != len(inner) or all(slides) or not any(slides):
        raise SetupError("gemma4.attention.sliding_window_pattern must mark each layer, and have both kinds")
    full, sliding = slides.index(False), slides.index(True)
    keys = keys.with_values({"attention.head_count_kv": kv_heads[sliding], "feed_forward_length": inner[0]})
    config = (mixture_keys if keys.get("expert_count") else decoder_keys)("Gemma4ForCausalLM", keys, tensors)
    own = {"head_dim": config["head_dim"], "num_key_value_heads": kv_heads[full]}
    return config | {
        "layer_types": ["sliding_attention" if each else "full_attention" for each in slides],
        "per_layer_config": {str(layer): own for layer, each in enumerate(slides) if not each},
        "head_dim": keys.count("attention.key_length_swa"),
        "sliding_window": keys.count("attention.sliding_window"),
        "rope_scaling": config["rope_scaling"] or {"rope_type": "default"},
        "rope_local_base_freq": keys.get("rope.freq_base_swa", 10000.0),
        "attention_k_eq_v": f"blk.{full}.attn_v.weight" not in tensors,
        "num_kv_shared_layers": keys.get("attention.shared_kv_layers", 0),
        "use_double_wide_mlp": inner[-1] != inner[0],
        "hidden_size_per_layer_input": keys.get("embedding_length_per_layer_input", 0),
        "final_logit_softcapping": keys.get("final_logit_softcapping"),
        "enable_moe_block": bool(keys.get("expert_count")),
        "top_k_experts": keys.get("expert_used_count"),
    }


_GEMMA3_NAMES = names.DECODER | names.HEAD_NORMS | names.GEMMA_NORMS
ARCHITECTURES = {
    "llama": Architecture(_llama, names.MIXTURE, interleaves_heads=True),  # Mistral's and Mixtral's files too
    "qwen2": Architecture(partial(decoder_keys, "Qwen2ForCausalLM")),
    "qwen3": Architecture(partial(decoder_keys, "Qwen3ForCausalLM"), names.DECODER | names.HEAD_NORMS),
    "qwen2moe": Architecture(partial(mixture_keys, "Qwen2MoeForCausalLM"), names.QWEN2_MOE),
    "qwen3moe": Architecture(_qwen3_moe, names.MIXTURE | names.HEAD_NORMS),
    "gemma3": Architecture(_gemma3, _GEMMA3_NAMES, gain_shift=1.0, overflows_fp16=True),
    "gemma4": Architecture(_gemma4, names.GEMMA4, overflows_fp16=True),
    "granite": Architecture(_granite, names.MIXTURE, interleaves_heads=True),
    "granitemoe": Architecture(_granite, names.MIXTURE, interleaves_heads=True),
    "gpt-oss": Architecture(_gpt_oss, names.GPT_OSS, overflows_fp16=True),
    "glm4moe": Architecture(_glm4_moe, names.GLM4_MOE),
    "deepseek2": Architecture(_deepseek, names.DEEPSEEK),  # V3's and Kimi K2's files too
    "granitehybrid": Architecture(_granite_hybrid, names.GRANITE_HYBRID, interleaves_heads=True),
    **{
        stored: Architecture(
            partial(_qwen_hybrid, name), names.QWEN_HYBRID, gain_shift=1.0, prediction_prefix="mtp.layers.0"
        )
        for stored, name in {"qwen3next": "Qwen3Next", "qwen35": "Qwen3_5", "qwen35moe": "Qwen3_5Moe"}.items()
    },
    "phi3": Architecture(_phi3, names.PHI3),
    "smollm3": Architecture(partial(decoder_keys, "SmolLM3ForCausalLM"), interleaves_heads=True),
    "bert": Architecture(_bert, names.BERT, "encoder.layer", dtype="float16"),
}
