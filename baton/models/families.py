"""How each supported family differs from Llama."""

from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class Family:
    architecture: str
    model_type: str
    # What `transformers` assumes for a key that config.json leaves out, where that differs from Llama.
    defaults: dict[str, Any] = field(default_factory=dict, repr=False)
    biases: Literal["none", "qkv", "attention_bias", "attention_bias and mlp_bias"] = "none"
    sliding: Literal["never", "always", "from max_window_layers", "by sliding_window_pattern"] = "never"
    norms_heads: bool = False  # queries and keys, before RoPE
    norms_branches: bool = False  # attention's and the MLP's outputs, before they join the residual
    gain_offset: float = 0.0  # added to each norm's stored gain
    scales_embeddings: bool = False


_QWEN = {"num_key_value_heads": 32, "max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28}
_MISTRAL = {"num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096}
_GEMMA_3 = {
    "vocab_size": 262208,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "hidden_activation": "gelu_pytorch_tanh",
    "tie_word_embeddings": True,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "sliding_window_pattern": 6,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
}

FAMILIES = [
    Family("LlamaForCausalLM", "llama", biases="attention_bias and mlp_bias"),
    Family("MistralForCausalLM", "mistral", _MISTRAL, sliding="always"),
    Family("Qwen2ForCausalLM", "qwen2", _QWEN, "qkv", "from max_window_layers"),
    Family(
        "Qwen3ForCausalLM",
        "qwen3",
        {**_QWEN, "head_dim": 128},
        "attention_bias",
        "from max_window_layers",
        norms_heads=True,
    ),
    Family(
        "Gemma3ForCausalLM",
        "gemma3_text",
        _GEMMA_3,
        "attention_bias",
        "by sliding_window_pattern",
        norms_heads=True,
        norms_branches=True,
        gain_offset=1.0,
        scales_embeddings=True,
    ),
]
# Checkpoints that hold a supported decoder under `text_config`, beside a vision tower that is not loaded.
TEXT_PARTS = {"Gemma3ForConditionalGeneration": "Gemma3ForCausalLM"}
