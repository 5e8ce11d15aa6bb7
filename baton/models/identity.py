"""The text that stands for a family in `ModelConfig.identity`.

Cost files store that hash and `system_fingerprint` depends on it, so the text is a fixed format. A new family needs no
entry here: its architecture name sets it apart.
"""

_FORMAT = (
    "Family(architecture={!r}, model_type={!r}, biases={!r}, sliding={!r}, norms_heads={}, norms_branches={}, "
    "gain_offset={}, scales_embeddings={})"
)
_PLAIN = "none", "never", False, False, 0.0, False
_FIXED = {
    "LlamaForCausalLM": ("attention_bias and mlp_bias", "never", False, False, 0.0, False),
    "MistralForCausalLM": ("none", "always", False, False, 0.0, False),
    "Qwen2ForCausalLM": ("qkv", "from max_window_layers", False, False, 0.0, False),
    "Qwen3ForCausalLM": ("attention_bias", "from max_window_layers", True, False, 0.0, False),
    "Gemma3ForCausalLM": ("attention_bias", "by sliding_window_pattern", True, True, 1.0, True),
}


def family_identity(architecture: str, model_type: str) -> str:
    return _FORMAT.format(architecture, model_type, *_FIXED.get(architecture, _PLAIN))
