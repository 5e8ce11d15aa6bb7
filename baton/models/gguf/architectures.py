"""Turns a GGUF architecture's keys and tensor names into those of the same model's `config.json` and safetensors."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from baton.errors import SetupError, printable
from baton.models.gguf import tensor_names as names
from baton.models.gguf.model_keys import ModelKeys, Tensors, common_keys, decoder_keys, mixture_keys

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

    def name_of(self, stored: str) -> str:
        layer, module, kind = re.fullmatch(r"(?s)(?:blk\.(\d+)\.)?(.*?)(\.weight|\.bias|)", stored).groups()  # type: ignore[union-attr]
        key = f"blk.{module}" if layer else module
        if kind and key in self.tensor_names:
            name = self.tensor_names[key] + kind
        elif (kind or key.endswith(".scale")) and key + kind in self.tensor_names:
            name = self.tensor_names[key + kind]
        else:
            raise SetupError(f"tensor {printable(stored[:100])} is not one that this architecture is known to have")
        return f"{self.layer_prefix}.{layer}.{name}" if layer else name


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
    return config | {
        "attention_multiplier": keys.get("attention.scale") or config["head_dim"] ** -0.5,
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


def _glm4_moe(keys: ModelKeys, tensors: Tensors) -> dict[str, Any]:
    config, drafting = mixture_keys("Glm4MoeForCausalLM", keys, tensors), keys.get("nextn_predict_layers")
    return config | {
        "num_hidden_layers": config["num_hidden_layers"] - (keys.count("nextn_predict_layers") if drafting else 0),
        "first_k_dense_replace": keys.get("leading_dense_block_count", 0),
        "n_shared_experts": keys.get("expert_shared_count", 0),
        "norm_topk_prob": keys.get("expert_weights_norm", False),
        "scoring_func": "softmax" if keys.get("expert_gating_func") == 1 else "sigmoid",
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
    "phi3": Architecture(_phi3, names.PHI3),
    "smollm3": Architecture(partial(decoder_keys, "SmolLM3ForCausalLM"), interleaves_heads=True),
    "bert": Architecture(_bert, names.BERT, "encoder.layer", dtype="float16"),
}
