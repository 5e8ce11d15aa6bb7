"""Qwen2, which is Llama with QKV biases, and Qwen3, which norms each query and key head."""

from dataclasses import replace

from baton.models.config import Family, ModelConfig
from baton.models.config_file import ConfigFile
from baton.models.decoder import Decoder
from baton.models.families import llama

_KEYS = {"num_key_value_heads": 32, "max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28}


def _read_common_keys(family: Family, file: ConfigFile) -> ModelConfig:
    config = llama.read_common_keys(family, file)
    if not file.get("use_sliding_window"):
        return config
    return llama.with_sliding_window(config, file, lambda layer: layer >= file.integer("max_window_layers", least=0))


def read_qwen2_config(family: Family, file: ConfigFile) -> ModelConfig:
    return replace(_read_common_keys(family, file), qkv_bias=True)


def read_qwen3_config(family: Family, file: ConfigFile) -> ModelConfig:
    return llama.with_attention_bias(_read_common_keys(family, file), file)


def build_qwen3(config: ModelConfig) -> Decoder:
    return llama.build(config, qk_norms=("self_attn.q_norm", "self_attn.k_norm"))


FAMILIES = [
    Family("Qwen2ForCausalLM", "qwen2", read_qwen2_config, llama.build, defaults=_KEYS),
    Family("Qwen3ForCausalLM", "qwen3", read_qwen3_config, build_qwen3, defaults=_KEYS | {"head_dim": 128}),
]
