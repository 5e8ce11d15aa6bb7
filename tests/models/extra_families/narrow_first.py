"""A family whose layers differ in head size: Llama with narrower heads in its first layer."""

from dataclasses import replace

from baton.models.config import Family
from baton.models.families import llama


def build(config):
    narrow = llama.build(replace(config, head_dim=16, attention_scale=16**-0.5))
    model = llama.build(config)
    return replace(model, layers=[narrow.layers[0], *model.layers[1:]])


FAMILIES = [Family("NarrowFirstForCausalLM", "narrow_first", llama.read_config, build)]
