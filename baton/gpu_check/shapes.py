"""The configs of the models that are checked: a few layers at a published model's widths, and a tiny form of each."""

from dataclasses import dataclass
from typing import Any

from baton.gpu_check.engines import LLAMA_8B, TINY
from baton.kv_cache.layout import QUANTIZED_KV_DTYPES

Keys = dict[str, Any]


@dataclass(frozen=True)
class Shape:
    real: Keys
    shrunk: Keys  # what the tiny form changes
    kv_dtype: str = ""

    def keys(self, is_tiny: bool) -> Keys:
        return self.real | self.shrunk if is_tiny else self.real


def _sizes(hidden: int, inner: int, heads: int, kv_heads: int, head_dim: int | None = None) -> Keys:
    sizes = {"hidden_size": hidden, "intermediate_size": inner, "num_attention_heads": heads}
    return sizes | {"num_key_value_heads": kv_heads} | ({"head_dim": head_dim} if head_dim else {})


def _family(architecture: str, model_type: str, layers: int, **keys: Any) -> Keys:
    """All have one vocabulary, so that the sampler's kernels are compiled once."""
    common = {"vocab_size": 32000, "max_position_embeddings": 8192, "rms_norm_eps": 1e-5, "rope_theta": 1e4}
    return {"architectures": [architecture], "model_type": model_type, "num_hidden_layers": layers} | common | keys


_TINY = {"vocab_size": TINY["vocab_size"]} | _sizes(32, 32, 2, 1)
_TINY_HEADS = _TINY | {"head_dim": 16}
_WINDOW_THEN_FULL = ["sliding_attention", "full_attention"]

DENSE = Shape(LLAMA_8B, TINY)
SMALL_LLAMA = Shape(
    _family("LlamaForCausalLM", "llama", 2, **_sizes(1024, 3072, 8, 2, 128)), _TINY_HEADS | {"num_hidden_layers": 1}
)
_QWEN = Shape(
    _family("Qwen3_5ForCausalLM", "qwen3_5_text", 2, **_sizes(1024, 3584, 8, 2, 256))
    | {"layer_types": ["linear_attention", "full_attention"], "linear_num_value_heads": 16},
    _TINY_HEADS
    | {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "linear_key_head_dim": 16, "linear_value_head_dim": 16},
)
DECODERS = {
    "gpt-oss": Shape(
        _family("GptOssForCausalLM", "gpt_oss", 2, **_sizes(2880, 2880, 64, 8, 64))
        | {"num_local_experts": 8, "num_experts_per_tok": 4, "sliding_window": 128, "layer_types": _WINDOW_THEN_FULL},
        _TINY_HEADS | {"num_local_experts": 3, "num_experts_per_tok": 2, "sliding_window": 9},
    ),
    **{f"{dtype} KV": Shape(SMALL_LLAMA.real, SMALL_LLAMA.shrunk, dtype) for dtype in QUANTIZED_KV_DTYPES},
    "Qwen3.5": _QWEN,
    "Granite 4": Shape(
        _family("GraniteMoeHybridForCausalLM", "granitemoehybrid", 2, **_sizes(768, 2048, 12, 4))
        | {"layer_types": ["mamba", "attention"], "shared_intermediate_size": 2048, "num_local_experts": 0}
        | {"mamba_n_heads": 48, "mamba_n_groups": 1, "mamba_d_state": 128, "mamba_expand": 2}
        | {"position_embedding_type": "nope", "attention_multiplier": 1 / 8, "residual_multiplier": 0.5},
        _TINY | {"shared_intermediate_size": 32, "mamba_n_heads": 2, "mamba_d_state": 16, "mamba_expand": 1},
    ),
    "DeepSeek-V3": Shape(
        _family("DeepseekV3ForCausalLM", "deepseek_v3", 2, **_sizes(2048, 1408, 16, 16))
        | {"q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
        | {"first_k_dense_replace": 1, "moe_intermediate_size": 1408, "n_routed_experts": 16, "n_shared_experts": 1}
        | {"num_experts_per_tok": 4, "n_group": 4, "topk_group": 2},
        _TINY
        | {"q_lora_rank": 16, "kv_lora_rank": 32, "qk_nope_head_dim": 16, "qk_rope_head_dim": 16, "v_head_dim": 16}
        | {"num_hidden_layers": 1, "first_k_dense_replace": 0, "num_key_value_heads": 2, "moe_intermediate_size": 16}
        | {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 2, "topk_group": 1},
    ),
    "Gemma 4": Shape(
        _family("Gemma4ForCausalLM", "gemma4_text", 3, **_sizes(1536, 6144, 8, 1, 256))
        | {"layer_types": [*_WINDOW_THEN_FULL, "full_attention"], "sliding_window": 128, "global_head_dim": 512}
        | {"num_kv_shared_layers": 1, "hidden_size_per_layer_input": 256, "vocab_size_per_layer_input": 32000}
        | {"final_logit_softcapping": 30.0, "tie_word_embeddings": False},
        _TINY_HEADS
        | {"sliding_window": 9, "global_head_dim": 32, "hidden_size_per_layer_input": 16}
        | {"vocab_size_per_layer_input": TINY["vocab_size"]},
    ),
}
ENCODERS = {
    "BERT": Shape(
        {"architectures": ["BertModel"], "vocab_size": 32000, "num_hidden_layers": 2, "max_position_embeddings": 1024}
        | _sizes(768, 3072, 12, 12),
        _TINY | {"num_hidden_layers": 1, "num_key_value_heads": 2},
    ),
    "T5": Shape(
        {"architectures": ["T5ForConditionalGeneration"], "vocab_size": 32000, "num_layers": 2, "n_positions": 1024}
        | {"d_model": 512, "d_ff": 2048, "d_kv": 64, "num_heads": 8},
        {"vocab_size": TINY["vocab_size"], "num_layers": 1, "d_model": 32, "d_ff": 32, "d_kv": 16, "num_heads": 2},
    ),
}


def _qwen_vision(text: Keys, hidden: int, inner: int, heads: int, patch: int, pairs: list[int]) -> Keys:
    rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5, "mrope_section": pairs}
    text = text | {"num_hidden_layers": 1, "layer_types": ["full_attention"], "rope_parameters": rope}
    tower = {"depth": 1, "hidden_size": hidden, "intermediate_size": inner, "num_heads": heads, "patch_size": patch}
    whole = {"architectures": ["Qwen3_5ForConditionalGeneration"], "model_type": "qwen3_5", "image_token_id": 1}
    return whole | {"text_config": text, "vision_config": tower | {"out_hidden_size": text["hidden_size"]}}


def _gemma_vision(text: Keys, hidden: int, inner: int, heads: int, patch: int, side: int) -> Keys:
    text = text | {"architectures": ["Gemma3ForCausalLM"], "model_type": "gemma3_text", "num_hidden_layers": 1}
    tower = {"num_hidden_layers": 1, "hidden_size": hidden, "intermediate_size": inner, "num_attention_heads": heads}
    whole = {"architectures": ["Gemma3ForConditionalGeneration"], "model_type": "gemma3", "image_token_index": 1}
    whole |= {"mm_tokens_per_image": side**2, "text_config": text}
    return whole | {"vision_config": tower | {"patch_size": patch, "image_size": 2 * side * patch}}


VISION = {
    "Qwen3.5": Shape(
        _qwen_vision(_QWEN.real, 1152, 4304, 16, 16, [22, 21, 21]),
        _qwen_vision(_QWEN.keys(True), 32, 32, 2, 4, [2, 1, 1]),
    ),
    "Gemma 3": Shape(
        _gemma_vision(SMALL_LLAMA.real, 1152, 4304, 16, 14, 16), _gemma_vision(SMALL_LLAMA.keys(True), 32, 32, 2, 4, 2)
    ),
}
