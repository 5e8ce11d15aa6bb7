"""Mistral: Llama with a sliding window in every layer."""

from baton.models.config import Family, ModelConfig
from baton.models.config_file import ConfigFile
from baton.models.families import llama

_DEFAULTS = {"num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096}


def read_config(family: Family, file: ConfigFile) -> ModelConfig:
    return llama.with_sliding_window(llama.read_common_keys(family, file), file, lambda layer: True)


FAMILIES = [Family("MistralForCausalLM", "mistral", read_config, llama.build, defaults=_DEFAULTS)]
