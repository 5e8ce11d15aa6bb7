"""Mixtral: Mistral with a mixture of experts for each MLP."""

from baton.models.config import Family, MixtureConfig
from baton.models.config_file import ConfigFile
from baton.models.experts_config import read_experts
from baton.models.families import llama, mistral
from baton.models.weights.files import WeightNames

_DEFAULTS = {
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
    "num_experts_per_tok": 2,
}
_NAMES = WeightNames(
    {r"\.block_sparse_moe\.": ".mlp.", r"\.w1\.": ".gate_proj.", r"\.w3\.": ".up_proj.", r"\.w2\.": ".down_proj."}
)


def read_config(family: Family, file: ConfigFile) -> MixtureConfig:
    file.only("attention_bias", False)
    config = mistral.read_config(family, file)
    return config.extended(MixtureConfig, experts=read_experts(file, range(config.layers), "intermediate_size"))


FAMILIES = [Family("MixtralForCausalLM", "mixtral", read_config, llama.build, _NAMES, _DEFAULTS)]
