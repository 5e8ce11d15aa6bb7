"""GLM-4.5 and its successors: plain MLPs first, then a sigmoid router with a bias and groups, and shared experts.

The layers for multi-token prediction, which follow the model's own in its files, are not loaded.
"""

from dataclasses import dataclass, replace
from functools import partial

from baton.models.config import Family, MixtureConfig
from baton.models.config_file import ConfigFile
from baton.models.decoder import Decoder
from baton.models.experts_config import read_experts
from baton.models.families import llama
from baton.models.layers.experts import Experts

_DEFAULTS = {
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "partial_rotary_factor": 0.5,
    "num_experts_per_tok": 8,
    "topk_group": 1,
    "norm_topk_prob": True,
}


@dataclass(frozen=True, kw_only=True)
class Glm4MoeConfig(MixtureConfig):
    norms_heads: bool


def read_config(family: Family, file: ConfigFile) -> Glm4MoeConfig:
    file.only("topk_method", "noaux_tc")
    config = replace(llama.read_common_keys(family, file), qkv_bias=bool(file.get("attention_bias")))
    layers = range(file.integer("first_k_dense_replace", 1, least=0), config.layers)
    experts = read_experts(file, layers, "moe_intermediate_size", "sigmoid", bool(file.get("norm_topk_prob")))
    experts = replace(experts, shared_size=experts.inner_size * file.integer("n_shared_experts", 1, least=0))
    return config.extended(Glm4MoeConfig, experts=experts, norms_heads=bool(file.get("use_qk_norm")))


def build(config: Glm4MoeConfig) -> Decoder:
    experts = partial(Experts, choice_bias="mlp.gate.e_score_correction_bias", shared="mlp.shared_experts")
    norms = ("self_attn.q_norm", "self_attn.k_norm") if config.norms_heads else None
    return llama.build(config, experts, qk_norms=norms)


FAMILIES = [Family("Glm4MoeForCausalLM", "glm4_moe", read_config, build, defaults=_DEFAULTS)]
