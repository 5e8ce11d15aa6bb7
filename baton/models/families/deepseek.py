"""DeepSeek-V2 and V3, and Kimi K2, which is a V3: latent attention, plain MLPs first, and then experts."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal

from baton.models.config import Family, MixtureConfig
from baton.models.config_file import ConfigFile
from baton.models.decoder import Decoder
from baton.models.experts_config import ExpertsConfig, read_experts
from baton.models.families import llama
from baton.models.interface import Mixer
from baton.models.layers.experts import Experts
from baton.models.layers.latent_attention import LatentAttention, LatentSizes
from baton.models.layers.prediction import after_last_layer
from baton.models.rope_config import yarn_gain

MAX_LATENT_RANK = 1024
_SIZES = {"kv_lora_rank": 512, "q_lora_rank": 1536, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
_V2_KEYS = _SIZES | {"n_shared_experts": 2, "topk_method": "greedy"}
_V3_ROUTING = {"n_group": 8, "topk_group": 4, "norm_topk_prob": True, "routed_scaling_factor": 2.5}
_V3_KEYS = (
    _SIZES | _V3_ROUTING | {"max_position_embeddings": 4096, "first_k_dense_replace": 3, "num_experts_per_tok": 8}
)


@dataclass(frozen=True, kw_only=True)
class DeepseekConfig(MixtureConfig):
    latent: LatentSizes
    predicts_tokens: bool = field(repr=False)


def predicts_tokens(file: ConfigFile) -> bool:
    return bool(file.get("num_nextn_predict_layers") or file.get("num_mtp_layers"))


def read_mixture(file: ConfigFile, layers: int, scoring: Literal["softmax", "sigmoid"] = "sigmoid") -> ExpertsConfig:
    file.only("topk_method", "noaux_tc" if scoring == "sigmoid" else "greedy")
    file.only("moe_layer_freq", 1)
    own = range(file.integer("first_k_dense_replace", 0, least=0), layers)
    experts = read_experts(file, own, "moe_intermediate_size", scoring, bool(file.get("norm_topk_prob")))
    return replace(experts, shared_size=experts.inner_size * file.integer("n_shared_experts", 1, least=0))


def read_config(family: Family, file: ConfigFile, scoring: Literal["softmax", "sigmoid"] = "sigmoid") -> DeepseekConfig:
    for key in ("attention_bias", "mlp_bias"):
        file.only(key, False)
    sizes = LatentSizes(
        query_rank=file.integer("q_lora_rank", 0, least=0),
        rank=file.integer("kv_lora_rank", most=MAX_LATENT_RANK),
        plain_dim=file.integer("qk_nope_head_dim"),
        rope_dim=file.integer("qk_rope_head_dim"),
        value_dim=file.integer("v_head_dim"),
        interleaves_rope=file.get("rope_interleave") is not False,
    )
    if sizes.rope_dim % 2 or sizes.rank % 2:
        raise file.error("qk_rope_head_dim and kv_lora_rank must be even")
    config = llama.read_common_keys(family, replace(file, keys=file.keys | {"head_dim": sizes.rope_dim}))
    head_dim, gain = sizes.plain_dim + sizes.rope_dim, 1.0
    rope = replace(file, keys=file.get("rope_scaling") or file.get("rope_parameters") or {})
    if config.rope and config.rope.type != "default" and rope.get("mscale_all_dim"):
        gain = yarn_gain(config.rope.factor, rope.positive("mscale_all_dim"))
    config = replace(config, kv_heads=1, head_dim=head_dim, attention_scale=gain * gain / math.sqrt(head_dim))
    experts = read_mixture(file, config.layers, scoring)
    return config.extended(DeepseekConfig, experts=experts, latent=sizes, predicts_tokens=predicts_tokens(file))


def read_v2_config(family: Family, file: ConfigFile) -> DeepseekConfig:
    file.only("norm_topk_prob", False)
    ungrouped = {"n_group": 1, "topk_group": 1}  # the greedy method pays no heed to groups
    return read_config(family, replace(file, keys=file.keys | ungrouped), "softmax")


def stack(config: MixtureConfig, mixer: Callable[[int], Mixer]) -> Decoder:
    bias = "mlp.gate.e_score_correction_bias" if config.experts.rule.scoring == "sigmoid" else ""
    experts = partial(Experts, choice_bias=bias, shared="mlp.shared_experts")
    last = llama.layer_of(config, f"model.layers.{config.layers}.", mixer(config.layers), experts(config))
    return replace(llama.stack(config, mixer, experts), prediction=after_last_layer(config, last))


def build(config: DeepseekConfig) -> Decoder:
    return stack(config, lambda _: LatentAttention(config, config.latent))


FAMILIES = [
    Family("DeepseekV2ForCausalLM", "deepseek_v2", read_v2_config, build, defaults=_V2_KEYS),
    Family("DeepseekV3ForCausalLM", "deepseek_v3", read_config, build, defaults=_V3_KEYS),
]
