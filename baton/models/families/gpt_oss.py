"""gpt-oss: attention sinks, a window in every other layer, and experts with biases and a clamped activation."""

from dataclasses import replace
from functools import partial

from baton.kernels.activation import ClampedSwiGLU
from baton.models.config import Family, MixtureConfig, ModelConfig
from baton.models.config_file import ConfigFile
from baton.models.decoder import Decoder
from baton.models.experts_config import read_experts
from baton.models.families import llama
from baton.models.layers.experts import Experts
from baton.models.weights.files import WeightNames

_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}
_DEFAULTS = {
    "head_dim": 64,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150000.0,
    "rope_parameters": _YARN,
    "sliding_window": 128,
    "attention_bias": True,
    "num_experts_per_tok": 4,
    "torch_dtype": "bfloat16",  # the published files name none
}
_NAMES = WeightNames(
    {r"\.mlp\.router\.": ".mlp.gate.", r"_proj$": "_proj.transposed", r"experts\.gate_up_proj": "experts.gate_up_pairs"}
)


def read_config(family: Family, file: ConfigFile) -> MixtureConfig:
    file.only("hidden_act", "silu")
    config = llama.with_attention_bias(llama.read_common_keys(family, file), file)
    config = llama.with_sliding_window(config, file, lambda layer: layer % 2 == 0)
    activation = ClampedSwiGLU(file.positive("swiglu_alpha", 1.702), file.positive("swiglu_limit", 7))
    experts = read_experts(file, range(config.layers), "intermediate_size")
    return replace(config, activation=activation).extended(MixtureConfig, experts=experts)


def build(config: ModelConfig) -> Decoder:
    return llama.build(config, partial(Experts, has_bias=True), sinks="self_attn.sinks")


FAMILIES = [Family("GptOssForCausalLM", "gpt_oss", read_config, build, _NAMES, _DEFAULTS)]
