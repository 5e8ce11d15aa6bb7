"""Granite 4: mostly Mamba-2 layers. Each layer has an MLP that every token uses, and may have experts beside it."""

import math
from dataclasses import dataclass, replace
from functools import partial

from baton.models.config import Family
from baton.models.config_file import ConfigFile
from baton.models.decoder import Decoder
from baton.models.experts_config import read_experts
from baton.models.families import granite, llama
from baton.models.interface import Mixer
from baton.models.layers.attention import Attention
from baton.models.layers.experts import Experts
from baton.models.layers.recurrent import Mamba2
from baton.models.recurrent_config import read_recurrent
from baton.models.recurrent_sizes import RecurrentSizes
from baton.models.weights.files import WeightNames

STATE_SIZES = {
    "mamba_n_groups": 1,
    "mamba_n_heads": 128,
    "mamba_d_state": 256,
    "mamba_d_head": "auto",
    "mamba_d_conv": 4,
}
_KEYS = STATE_SIZES | {"mamba_expand": 2, "mamba_conv_bias": True, "shared_intermediate_size": 1024}
_KEYS |= {"num_local_experts": 8, "num_experts_per_tok": 2}
_SHARED = {r"\.shared_mlp\.input_linear\.": ".mlp.gate_up_proj.", r"\.shared_mlp\.output_linear\.": ".mlp.down_proj."}
_NAMES = WeightNames(_SHARED | granite.NAMES.renames)


@dataclass(frozen=True, kw_only=True)
class GraniteHybridConfig(granite.GraniteConfig):
    recurrent: RecurrentSizes | None = None  # some of its models have attention in every layer
    conv_bias: bool
    mamba_bias: bool


def read_config(family: Family, file: ConfigFile) -> GraniteHybridConfig:
    file.only("mlp_bias", False)
    file.only("normalization_function", "rmsnorm")
    file.only("position_embedding_type", "rope", "nope")
    file.only("time_step_limit", [0, math.inf], [0, {"__float__": "Infinity"}])
    config = granite.read_config(family, replace(file, keys=file.keys | {"position_embedding_type": None}))
    if file.get("position_embedding_type") != "rope":
        config = replace(config, rope=None, sliding_rope=None)
    if file.get("mamba_d_head") == "auto":
        width = file.integer("mamba_expand") * config.hidden_size // file.integer("mamba_n_heads")
        file = replace(file, keys=file.keys | {"mamba_d_head": width})
    sizes = read_recurrent(file, list(STATE_SIZES), config.layers, lambda layer: True)
    shared_size = file.integer("shared_intermediate_size")
    if file.integer("num_local_experts", 0, least=0):
        experts = read_experts(file, range(config.layers), "intermediate_size")
        config = replace(config, experts=replace(experts, shared_size=shared_size))
    return replace(config, intermediate_size=shared_size).extended(
        GraniteHybridConfig,
        recurrent=sizes if sizes.layers else None,
        conv_bias=bool(file.get("mamba_conv_bias")),
        mamba_bias=bool(file.get("mamba_proj_bias")),
    )


def build(config: GraniteHybridConfig) -> Decoder:
    def mixer(index: int) -> Mixer:
        if config.recurrent and index in config.recurrent.layers:
            return Mamba2(config, "mamba", config.mamba_bias, config.conv_bias)
        return Attention(config, index)

    plain = llama.stack(config, mixer, partial(Experts, shared="mlp"))
    return granite.with_multipliers(config, plain, config.residual_multiplier)


FAMILIES = [Family("GraniteMoeHybridForCausalLM", "granitemoehybrid", read_config, build, _NAMES, _KEYS)]
