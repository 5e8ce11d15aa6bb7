"""Gemma 3: mostly sliding-window layers, with a norm before and after each sublayer."""

import math
from functools import partial

from baton.models.config import Family, ModelConfig
from baton.models.config_file import ConfigFile
from baton.models.decoder import Decoder
from baton.models.families import llama
from baton.models.layers.attention import Attention
from baton.models.layers.layer import Layer, Residual
from baton.models.layers.mlp import MLP
from baton.models.layers.norms import RMSNorm
from baton.models.vision.siglip import read_gemma3
from baton.models.weights.files import WeightNames

_DEFAULTS = {
    "vocab_size": 262208,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "hidden_activation": "gelu_pytorch_tanh",
    "tie_word_embeddings": True,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "sliding_window_pattern": 6,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
}
# A checkpoint that also has a vision tower keeps the text model under one of these prefixes.
NAMES = WeightNames({r"^language_model\.": "", r"^model\.language_model\.": "model."})
_TOWER_NAMES = {
    r"^(model\.)?vision_tower\.(vision_model\.)?": "vision_model.",
    r"^model\.(?=multi_modal_projector)": "",
}


def read_config(family: Family, file: ConfigFile) -> ModelConfig:
    config = llama.with_attention_bias(llama.read_common_keys(family, file), file)
    return llama.with_sliding_window(config, file, lambda i: (i + 1) % file.integer("sliding_window_pattern") > 0)


def build(config: ModelConfig) -> Decoder:
    norm = partial(RMSNorm, config, gain_offset=1.0)
    attention = partial(Attention, config, qk_norms=("self_attn.q_norm", "self_attn.k_norm"), qk_gain_offset=1.0)
    layers = [
        Layer(
            f"model.layers.{index}.",
            mixer=Residual(attention(index), norm("input_layernorm"), output_norm=norm("post_attention_layernorm")),
            mlp=Residual(MLP(config), norm("pre_feedforward_layernorm"), norm("post_feedforward_layernorm")),
        )
        for index in range(config.layers)
    ]
    return Decoder(config, layers, norm("model.norm"), embedding_scale=math.sqrt(config.hidden_size))


FAMILIES = [
    Family(
        "Gemma3ForCausalLM",
        "gemma3_text",
        read_config,
        build,
        WeightNames(NAMES.renames | _TOWER_NAMES),
        _DEFAULTS,
        text_part_of="Gemma3ForConditionalGeneration",
        read_vision=read_gemma3,
    )
]
