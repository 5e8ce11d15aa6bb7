"""GLM-4.5 and its successors: plain MLPs first, then a sigmoid router with a bias and groups, and shared experts."""

from dataclasses import dataclass, field, replace
from functools import partial

from baton.models.config import Family, MixtureConfig
from baton.models.config_file import ConfigFile
from baton.models.decoder import Decoder
from baton.models.families import deepseek, llama
from baton.models.layers.attention import Attention

_DEFAULTS = {
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "partial_rotary_factor": 0.5,
    "num_experts_per_tok": 8,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    "norm_topk_prob": True,
}


@dataclass(frozen=True, kw_only=True)
class Glm4MoeConfig(MixtureConfig):
    norms_heads: bool
    predicts_tokens: bool = field(repr=False)


def read_config(family: Family, file: ConfigFile) -> Glm4MoeConfig:
    config = replace(llama.read_common_keys(family, file), qkv_bias=bool(file.get("attention_bias")))
    own = {"norms_heads": bool(file.get("use_qk_norm")), "predicts_tokens": deepseek.predicts_tokens(file)}
    return config.extended(Glm4MoeConfig, experts=deepseek.read_mixture(file, config.layers), **own)


def build(config: Glm4MoeConfig) -> Decoder:
    norms = ("self_attn.q_norm", "self_attn.k_norm") if config.norms_heads else None
    return deepseek.stack(config, partial(Attention, config, qk_norms=norms))


FAMILIES = [Family("Glm4MoeForCausalLM", "glm4_moe", read_config, build, defaults=_DEFAULTS)]
