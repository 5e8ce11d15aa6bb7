"""SmolLM3: Llama with some layers that have no RoPE."""

from dataclasses import dataclass, replace

from baton.models.config import Family, ModelConfig
from baton.models.config_file import ConfigFile
from baton.models.decoder import Decoder
from baton.models.families import llama

_DEFAULTS = {"num_key_value_heads": 4, "max_position_embeddings": 32768, "rope_theta": 2e6, "tie_word_embeddings": True}


@dataclass(frozen=True, kw_only=True)
class SmolLM3Config(ModelConfig):
    has_rope: tuple[bool, ...]  # for each layer


def read_config(family: Family, file: ConfigFile) -> SmolLM3Config:
    config, interval = llama.read_config(family, file), file.integer("no_rope_layer_interval", 4)
    # Despite its name, the list has a 1 for a layer with RoPE.
    marks = file.integers("no_rope_layers") or [(layer + 1) % interval for layer in range(config.layers)]
    if len(marks) < config.layers:
        raise file.error(f"no_rope_layers must have a 0 or a 1 for each of {config.layers} layers")
    if file.get("use_sliding_window") or file.get("layer_types"):
        config = llama.with_sliding_window(config, file, lambda layer: not marks[layer])
    return config.extended(SmolLM3Config, has_rope=tuple(map(bool, marks[: config.layers])))


def build(config: SmolLM3Config) -> Decoder:
    model, without = llama.build(config), llama.build(replace(config, rope=None, sliding_rope=None))
    return replace(model, layers=[(model if has else without).layers[at] for at, has in enumerate(config.has_rope)])


FAMILIES = [Family("SmolLM3ForCausalLM", "smollm3", read_config, build, defaults=_DEFAULTS)]
