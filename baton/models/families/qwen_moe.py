"""Qwen2-MoE, which has a shared expert behind a gate, and Qwen3-MoE. Both may have plain MLPs in some layers."""

from dataclasses import replace
from functools import partial

from baton.models.config import Family, MixtureConfig, ModelConfig
from baton.models.config_file import ConfigFile
from baton.models.decoder import Decoder
from baton.models.experts_config import ExpertsConfig, read_experts
from baton.models.families import llama, qwen
from baton.models.layers.experts import Experts

_KEYS = {"max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28}
_QWEN2_KEYS = _KEYS | {"num_key_value_heads": 16, "num_experts_per_tok": 4, "qkv_bias": True}
_QWEN3_KEYS = _KEYS | {"num_key_value_heads": 4, "num_experts_per_tok": 8}
WITH_SHARED_EXPERT = partial(Experts, shared="mlp.shared_expert", shared_gate="mlp.shared_expert_gate")


def _read_experts(file: ConfigFile, config: ModelConfig) -> ExpertsConfig:
    dense, step = file.integers("mlp_only_layers") or [], file.integer("decoder_sparse_step", 1)
    layers = [layer for layer in range(config.layers) if layer not in dense and (layer + 1) % step == 0]
    return read_experts(file, layers, "moe_intermediate_size", normalizes=bool(file.get("norm_topk_prob")))


def read_experts_with_shared(file: ConfigFile, config: ModelConfig) -> ExpertsConfig:
    return replace(_read_experts(file, config), shared_size=file.integer("shared_expert_intermediate_size", least=0))


def read_qwen2_config(family: Family, file: ConfigFile) -> MixtureConfig:
    config = replace(llama.read_common_keys(family, file), qkv_bias=bool(file.get("qkv_bias")))
    if file.get("use_sliding_window"):
        end = file.integer("max_window_layers", least=0)
        config = llama.with_sliding_window(config, file, lambda layer: layer % 2 == 0 and layer < end)
    return config.extended(MixtureConfig, experts=read_experts_with_shared(file, config))


def read_qwen3_config(family: Family, file: ConfigFile) -> MixtureConfig:
    file.only("shared_expert_intermediate_size", 0)
    config = llama.with_attention_bias(llama.read_common_keys(family, file), file)
    if file.get("use_sliding_window"):
        config = llama.with_sliding_window(config, file, lambda layer: True)
    return config.extended(MixtureConfig, experts=_read_experts(file, config))


def build_qwen2(config: ModelConfig) -> Decoder:
    return llama.build(config, WITH_SHARED_EXPERT)


FAMILIES = [
    Family("Qwen2MoeForCausalLM", "qwen2_moe", read_qwen2_config, build_qwen2, defaults=_QWEN2_KEYS),
    Family("Qwen3MoeForCausalLM", "qwen3_moe", read_qwen3_config, qwen.build_qwen3, defaults=_QWEN3_KEYS),
]
