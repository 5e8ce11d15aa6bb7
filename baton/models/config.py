"""A checkpoint's `config.json`, checked. It imports no torch, so a launcher can refuse a model at once."""

import hashlib
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from baton.errors import SetupError
from baton.files import read_json_object
from baton.kernels.kv_layout import DTYPE_BYTES, KVLayout
from baton.models.families import FAMILIES, TEXT_PARTS, Family
from baton.models.weight_files import stored_dtype

MAX_HEAD_DIM = 256
ROPE_TYPES = ("default", "linear", "llama3")
_ACTIVATIONS: dict[str, Literal["silu", "gelu_tanh"]] = {"silu": "silu", "gelu_pytorch_tanh": "gelu_tanh"}
_UNSUPPORTED_KEYS = ("attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention")
_LAYER_TYPES = ("full_attention", "sliding_attention")
MAX_LAYERS = 4096


@dataclass(frozen=True)
class RopeConfig:
    theta: float
    type: str = "default"
    factor: float = 1.0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 1.0
    original_max_positions: float = 0.0


@dataclass(frozen=True)
class ModelConfig:
    family: Family
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    max_positions: int
    norm_eps: float
    activation: Literal["silu", "gelu_tanh"]
    attention_scale: float
    rope: RopeConfig
    sliding_rope: RopeConfig
    window: int
    sliding_layers: tuple[int, ...]
    tied_embeddings: bool
    qkv_bias: bool
    attention_out_bias: bool
    mlp_bias: bool
    dtype: str

    @property
    def identity(self) -> str:
        """Without the dtype, which is known for sure only where the weights are."""
        return hashlib.sha256(repr(replace(self, dtype="")).encode()).hexdigest()[:16]

    @property
    def parameters(self) -> int:
        """In the matrices; norms and biases are too small to matter."""
        attention = 2 * (self.heads + self.kv_heads) * self.head_dim
        embeddings = self.vocab_size * (1 if self.tied_embeddings else 2)
        return self.hidden_size * (self.layers * (attention + 3 * self.intermediate_size) + embeddings)

    def kv_layout(self, tokens_per_block: int, dtype: str) -> KVLayout:
        return KVLayout(
            self.layers, self.kv_heads, self.head_dim, tokens_per_block, dtype, self.window, self.sliding_layers
        )


def read_model_config(folder: Path) -> ModelConfig:
    return parse_model_config(read_json_object(folder / "config.json"), folder)


def parse_model_config(given: dict[str, Any], folder: Path) -> ModelConfig:
    path = folder / "config.json"
    family, raw = _find_family(given, folder)

    def size(key: str, default: int | None = None) -> int:
        return _whole(path, key, default if raw.get(key) is None else raw[key])

    hidden_size, heads, layers = size("hidden_size"), size("num_attention_heads"), size("num_hidden_layers")
    if layers > MAX_LAYERS:
        raise SetupError(f"{path}: num_hidden_layers is above the limit of {MAX_LAYERS}")
    head_dim, sliding_layers = size("head_dim", hidden_size // heads), _sliding_layers(family, raw, layers, path)
    activation = raw.get("hidden_activation") or raw.get("hidden_act", "silu")
    if not isinstance(activation, str) or activation not in _ACTIVATIONS:
        raise SetupError(f"{path}: activation {activation!r} is not supported; supported: {', '.join(_ACTIVATIONS)}")
    attention_bias = "attention_bias" in family.biases and bool(raw.get("attention_bias"))
    rope, sliding_rope = _read_ropes(raw, path)
    config = ModelConfig(
        family=family,
        vocab_size=size("vocab_size"),
        hidden_size=hidden_size,
        intermediate_size=size("intermediate_size"),
        layers=layers,
        heads=heads,
        kv_heads=size("num_key_value_heads", heads),
        head_dim=head_dim,
        max_positions=size("max_position_embeddings", 2048),
        norm_eps=_positive(path, "rms_norm_eps", raw.get("rms_norm_eps", 1e-6)),
        activation=_ACTIVATIONS[activation],
        attention_scale=1
        / math.sqrt(_positive(path, "query_pre_attn_scalar", raw.get("query_pre_attn_scalar", head_dim))),
        rope=rope,
        sliding_rope=sliding_rope,
        window=size("sliding_window") if sliding_layers else 0,
        sliding_layers=sliding_layers,
        tied_embeddings=bool(raw.get("tie_word_embeddings")),
        qkv_bias=attention_bias or family.biases == "qkv",
        attention_out_bias=attention_bias,
        mlp_bias="mlp_bias" in family.biases and bool(raw.get("mlp_bias")),
        dtype=stored_dtype(folder) or str(raw.get("dtype") or raw.get("torch_dtype") or "float32"),
    )
    if config.dtype not in DTYPE_BYTES:
        raise SetupError(f"{path}: dtype {config.dtype!r} is not supported; supported: {', '.join(DTYPE_BYTES)}")
    if config.heads % config.kv_heads:
        raise SetupError(f"{path}: num_key_value_heads must divide num_attention_heads")
    if config.head_dim % 2 or config.head_dim > MAX_HEAD_DIM:
        raise SetupError(f"{path}: head_dim must be even and at most {MAX_HEAD_DIM}, not {config.head_dim}")
    return config


def _find_family(raw: dict[str, Any], folder: Path) -> tuple[Family, dict[str, Any]]:
    """Also returns the decoder's keys, with the family's defaults."""
    named = raw.get("architectures") or raw.get("model_type")
    name = str(named[0] if isinstance(named, list) else named)
    if name in TEXT_PARTS and isinstance(raw.get("text_config"), dict):
        name, raw = TEXT_PARTS[name], {**raw, **raw["text_config"]}
    family = next((family for family in FAMILIES if name in (family.architecture, family.model_type)), None)
    if family is None:
        supported = ", ".join(family.architecture for family in FAMILIES)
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
        period = _whole(path, "sliding_window_pattern", raw["sliding_window_pattern"])
        return tuple(layer for layer in range(layers) if (layer + 1) % period)
    first = 0 if family.sliding == "always" else _whole(path, "max_window_layers", raw["max_window_layers"], least=0)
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
    theta = _positive(path, "rope_theta", rope.get("rope_theta", default_theta))
    keys = {
        "default": [],
        "linear": ["factor"],
        "llama3": ["factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"],
    }
    return RopeConfig(theta, kind, *(_positive(path, key, rope.get(key)) for key in keys[kind]))


def _whole(path: Path, key: str, value: Any, least: int = 1) -> int:
    if type(value) is not int or value < least:
        raise SetupError(f"{path}: {key} must be a whole number from {least} up, not {value!r}")
    return value


def _positive(path: Path, key: str, value: Any) -> float:
    if type(value) not in (int, float) or not 0 < value < math.inf:
        raise SetupError(f"{path}: {key} must be a positive number, not {value!r}")
    return float(value)
