"""Phi-3, Phi-3.5 and Phi-4: Mistral with fused projections, and often with LongRoPE."""

from dataclasses import replace

from baton.models.config import Family, ModelConfig
from baton.models.config_file import ConfigFile
from baton.models.decoder import Decoder
from baton.models.families import llama

_DEFAULTS = {"max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5}


def read_config(family: Family, file: ConfigFile) -> ModelConfig:
    for key in ("attention_bias", "mlp_bias", "lm_head_bias"):
        file.only(key, False)
    if isinstance(rope := file.get("rope_scaling"), dict) and rope.get("rope_type", rope.get("type")) in ("su", "yarn"):
        file = replace(file, keys=file.keys | {"rope_scaling": rope | {"rope_type": "longrope"}})  # its older names
    config = llama.read_common_keys(family, file)
    has_window = file.integer("sliding_window", config.max_positions) < config.max_positions
    return llama.with_sliding_window(config, file, lambda layer: has_window)


def build(config: ModelConfig) -> Decoder:
    return llama.build(config, qkv=("self_attn.qkv_proj",))


FAMILIES = [Family("Phi3ForCausalLM", "phi3", read_config, build, defaults=_DEFAULTS)]
