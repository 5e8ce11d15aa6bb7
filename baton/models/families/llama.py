"""Llama. Other decoder families reuse its config reader and its layers, and change what differs."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from baton.models.config import Family, ModelConfig
from baton.models.config_file import ConfigFile
from baton.models.decoder import Decoder
from baton.models.interface import Mixer, Sublayer
from baton.models.layers.attention import Attention
from baton.models.layers.experts import Experts
from baton.models.layers.layer import Layer, Residual
from baton.models.layers.mlp import MLP
from baton.models.layers.norms import RMSNorm
from baton.models.rope_config import LAYER_TYPES, read_ropes

MakeExperts = Callable[[ModelConfig], Sublayer]
_MOST_STRETCHED = 1 << 24  # positions; fp32 counts no further


def read_common_keys(family: Family, file: ConfigFile, full_head_dim: int = 0) -> ModelConfig:
    """Reads the keys that all Llama-like families have. The result has no biases and no sliding window."""
    hidden_size, heads = file.integer("hidden_size"), file.integer("num_attention_heads")
    head_dim = file.integer("head_dim", hidden_size // heads)
    activation_key = "hidden_activation" if file.get("hidden_activation") else "hidden_act"
    rope, sliding_rope = read_ropes(file, full_head_dim or head_dim, head_dim)
    # A user who turns YaRN on, as Qwen's model cards say to, leaves max_position_embeddings as it was.
    stretched = int(min(rope.original_max_positions * rope.factor, _MOST_STRETCHED)) if rope.type == "yarn" else 0
    positions = max(file.integer("max_position_embeddings", 2048), stretched)
    if isinstance(chunked := file.get("dual_chunk_attention_config"), dict):  # within one chunk, attention is plain
        positions = min(positions, replace(file, keys=chunked).integer("chunk_size"))
    return ModelConfig(
        family=family,
        vocab_size=file.integer("vocab_size"),
        hidden_size=hidden_size,
        intermediate_size=file.integer("intermediate_size"),
        layers=file.layer_count("num_hidden_layers"),
        heads=heads,
        kv_heads=file.integer("num_key_value_heads", heads),
        head_dim=head_dim,
        max_positions=positions,
        norm_eps=file.positive("rms_norm_eps", 1e-6),
        activation=file.activation(activation_key, "silu", {"silu": "silu", "gelu_pytorch_tanh": "gelu_tanh"}),
        attention_scale=1 / math.sqrt(file.positive("query_pre_attn_scalar", head_dim)),
        rope=rope,
        sliding_rope=sliding_rope,
        tied_embeddings=bool(file.get("tie_word_embeddings")),
        dtype=file.dtype(),
    )


def with_attention_bias(config: ModelConfig, file: ConfigFile) -> ModelConfig:
    has_bias = bool(file.get("attention_bias"))
    return replace(config, qkv_bias=has_bias, attention_out_bias=has_bias)


def with_sliding_window(config: ModelConfig, file: ConfigFile, is_sliding: Callable[[int], bool]) -> ModelConfig:
    """Gives the window to the layers that `layer_types` names or, without that key, to those that `is_sliding`."""
    if file.get("sliding_window") is None:
        return config
    layers = sliding_layers(file, config.layers, is_sliding)
    return replace(config, window=file.integer("sliding_window") if layers else 0, sliding_layers=layers)


def sliding_layers(file: ConfigFile, count: int, is_sliding: Callable[[int], bool]) -> tuple[int, ...]:
    if (kinds := file.get("layer_types")) is None:
        return tuple(filter(is_sliding, range(count)))
    if not (isinstance(kinds, list) and len(kinds) == count and all(kind in LAYER_TYPES for kind in kinds)):
        raise file.error(f"layer_types must give {' or '.join(LAYER_TYPES)} for each of {count} layers")
    return tuple(layer for layer, kind in enumerate(kinds) if kind == "sliding_attention")


def read_config(family: Family, file: ConfigFile) -> ModelConfig:
    return replace(with_attention_bias(read_common_keys(family, file), file), mlp_bias=bool(file.get("mlp_bias")))


def layer_of(config: ModelConfig, prefix: str, mixer: Mixer, mlp: Sublayer, gain_offset: float = 0.0) -> Layer:
    norm = partial(RMSNorm, config, gain_offset=gain_offset)
    return Layer(prefix, Residual(mixer, norm("input_layernorm")), Residual(mlp, norm("post_attention_layernorm")))


def stack(
    config: ModelConfig, mixer: Callable[[int], Mixer], experts: MakeExperts = Experts, gain_offset: float = 0.0
) -> Decoder:
    """`experts` makes the MLP of each layer that the config gives a mixture of experts."""
    mixtures = set(config.experts.layers if config.experts else ())
    mlps = [(experts if index in mixtures else MLP)(config) for index in range(config.layers)]
    layers = [layer_of(config, f"model.layers.{at}.", mixer(at), mlp, gain_offset) for at, mlp in enumerate(mlps)]
    return Decoder(config, layers, RMSNorm(config, "model.norm", gain_offset))


def build(config: ModelConfig, experts: MakeExperts = Experts, **attention: Any) -> Decoder:
    return stack(config, partial(Attention, config, **attention), experts)


FAMILIES = [Family("LlamaForCausalLM", "llama", read_config, build)]
