"""A checkpoint's `config.json`, checked. It imports no torch, so a launcher can refuse a model at once."""

import math
from pathlib import Path
from typing import Any

from baton.errors import SetupError
from baton.files import read_json_object
from baton.models.bert_config import ENCODERS, parse_bert_config
from baton.models.families import FAMILIES, TEXT_PARTS, Family
from baton.models.shape import MAX_LAYERS, ModelConfig, RopeConfig, activation_of, dtype_of, positive, whole
from baton.models.t5_config import T5, parse_t5_config

ROPE_TYPES = ("default", "linear", "llama3")
_UNSUPPORTED_KEYS = ("attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention")
_LAYER_TYPES = ("full_attention", "sliding_attention")


def read_model_config(folder: Path) -> ModelConfig:
    return parse_model_config(read_json_object(folder / "config.json"), folder)


def parse_model_config(given: dict[str, Any], folder: Path) -> ModelConfig:
    family, raw = _find_family(given, folder)
    parse = parse_bert_config if family in ENCODERS else parse_t5_config if family is T5 else _parse_decoder
    config = parse(family, raw, folder)
    config.check(folder / "config.json")
    return config


def _parse_decoder(family: Family, raw: dict[str, Any], folder: Path) -> ModelConfig:
    path = folder / "config.json"

    def size(key: str, default: int | None = None) -> int:
        return whole(path, key, default if raw.get(key) is None else raw[key])

    hidden_size, heads, layers = size("hidden_size"), size("num_attention_heads"), size("num_hidden_layers")
    if layers > MAX_LAYERS:
        raise SetupError(f"{path}: num_hidden_layers is above the limit of {MAX_LAYERS}")
    head_dim, sliding_layers = size("head_dim", hidden_size // heads), _sliding_layers(family, raw, layers, path)
    activation = raw.get("hidden_activation") or raw.get("hidden_act", "silu")
    attention_bias = "attention_bias" in family.biases and bool(raw.get("attention_bias"))
    rope, sliding_rope = _read_ropes(raw, path)
    return ModelConfig(
        family=family,
        vocab_size=size("vocab_size"),
        hidden_size=hidden_size,
        intermediate_size=size("intermediate_size"),
        layers=layers,
        heads=heads,
        kv_heads=size("num_key_value_heads", heads),
        head_dim=head_dim,
        max_positions=size("max_position_embeddings", 2048),
        norm_eps=positive(path, "rms_norm_eps", raw.get("rms_norm_eps", 1e-6)),
        activation=activation_of(path, activation, {"silu": "silu", "gelu_pytorch_tanh": "gelu_tanh"}),
        attention_scale=1
        / math.sqrt(positive(path, "query_pre_attn_scalar", raw.get("query_pre_attn_scalar", head_dim))),
        rope=rope,
        sliding_rope=sliding_rope,
        window=size("sliding_window") if sliding_layers else 0,
        sliding_layers=sliding_layers,
        tied_embeddings=bool(raw.get("tie_word_embeddings")),
        qkv_bias=attention_bias or family.biases == "qkv",
        attention_out_bias=attention_bias,
        mlp_bias="mlp_bias" in family.biases and bool(raw.get("mlp_bias")),
        dtype=dtype_of(raw, folder),
    )


def _find_family(raw: dict[str, Any], folder: Path) -> tuple[Family, dict[str, Any]]:
    """Also returns the decoder's keys, with the family's defaults."""
    named = raw.get("architectures") or raw.get("model_type")
    name = str(named[0] if isinstance(named, list) else named)
    if name in TEXT_PARTS and isinstance(raw.get("text_config"), dict):
        name, raw = TEXT_PARTS[name], {**raw, **raw["text_config"]}
    families = [*FAMILIES, *ENCODERS, T5]
    family = next((family for family in families if name in (family.architecture, family.model_type)), None)
    if family is None:
        supported = ", ".join(family.architecture for family in families)
        raise SetupError(f"architecture {name!r} is not supported; supported: {supported} (model at {folder})")
    if quantization := raw.get("quantization_config") or raw.get("quantization"):
        method = quantization.get("quant_method") if isinstance(quantization, dict) else None
        raise SetupError(f"quantized checkpoints ({method or 'unnamed method'}) are not supported (model at {folder})")
    for key in _UNSUPPORTED_KEYS:
        if raw.get(key):
            raise SetupError(f"{key} is not supported (model at {folder})")
    return family, {**family.defaults, **raw}


def _sliding_layers(family: Family, raw: dict[str, Any], layers: int, path: Path) -> tuple[int, ...]:
    is_off = family.sliding == "from max_window_layers" and not raw.get("use_sliding_window")
    if family.sliding == "never" or is_off or raw["sliding_window"] is None:
        return ()
    if (kinds := raw.get("layer_types")) is not None:
        if not isinstance(kinds, list) or len(kinds) != layers or any(kind not in _LAYER_TYPES for kind in kinds):
            raise SetupError(f"{path}: layer_types must give {' or '.join(_LAYER_TYPES)} for each of {layers} layers")
        return tuple(layer for layer, kind in enumerate(kinds) if kind == "sliding_attention")
    if family.sliding == "by sliding_window_pattern":
        period = whole(path, "sliding_window_pattern", raw["sliding_window_pattern"])
        return tuple(layer for layer in range(layers) if (layer + 1) % period)
    first = 0 if family.sliding == "always" else whole(path, "max_window_layers", raw["max_window_layers"], least=0)
    return tuple(range(first, layers))


def _read_ropes(raw: dict[str, Any], path: Path) -> tuple[RopeConfig, RopeConfig]:
    """Of the full layers, and of the sliding ones. Older files scale the first alone, and give the second a base."""
    given = raw.get("rope_scaling") or raw.get("rope_parameters") or {}
    theta, local_theta = raw.get("rope_theta", 10000.0), raw.get("rope_local_base_freq")
    if isinstance(given, dict) and given.keys() & set(_LAYER_TYPES):
        full, sliding = (given.get(kind) or {} for kind in _LAYER_TYPES)
    else:
        full, sliding = given, {} if local_theta else given
    return _read_rope(full, theta, raw, path), _read_rope(sliding, local_theta or theta, raw, path)


def _read_rope(rope: Any, default_theta: Any, raw: dict[str, Any], path: Path) -> RopeConfig:
    if not isinstance(rope, dict):
        raise SetupError(f"{path}: rope_scaling must be an object, not {rope!r}")
    kind = rope.get("rope_type") or rope.get("type") or "default"
    if kind not in ROPE_TYPES:
        raise SetupError(f"{path}: RoPE type {kind!r} is not supported; supported: {', '.join(ROPE_TYPES)}")
    if rope.get("partial_rotary_factor", raw.get("partial_rotary_factor")) not in (None, 1):
        raise SetupError(f"{path}: partial_rotary_factor is not supported")
    theta = positive(path, "rope_theta", rope.get("rope_theta", default_theta))
    keys = {
        "default": [],
        "linear": ["factor"],
        "llama3": ["factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"],
    }
    return RopeConfig(theta, kind, *(positive(path, key, rope.get(key)) for key in keys[kind]))
