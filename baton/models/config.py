"""A checkpoint's `config.json`, checked. It imports no torch, so a launcher can refuse a model at once."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from baton.errors import SetupError
from baton.files import read_json_object
from baton.kernels.kv_layout import DTYPE_BYTES, KVLayout

ARCHITECTURE = "LlamaForCausalLM"
MAX_HEAD_DIM = 256
ROPE_TYPES = ("default", "linear", "llama3")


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
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    max_positions: int
    norm_eps: float
    rope: RopeConfig
    tied_embeddings: bool
    attention_bias: bool
    mlp_bias: bool
    dtype: str

    @property
    def parameters(self) -> int:
        """In the matrices; norms and biases are too small to matter."""
        attention = 2 * (self.heads + self.kv_heads) * self.head_dim
        embeddings = self.vocab_size * (1 if self.tied_embeddings else 2)
        return self.hidden_size * (self.layers * (attention + 3 * self.intermediate_size) + embeddings)

    def kv_layout(self, tokens_per_block: int, dtype: str) -> KVLayout:
        return KVLayout(self.layers, self.kv_heads, self.head_dim, tokens_per_block, dtype)


def read_model_config(folder: Path) -> ModelConfig:
    path = folder / "config.json"
    raw = read_json_object(path)
    _refuse_unsupported(raw, folder)

    def size(key: str, default: int | None = None) -> int:
        value = default if raw.get(key) is None else raw[key]
        if type(value) is not int or value < 1:
            raise SetupError(f"{path}: {key} must be a positive whole number, not {value!r}")
        return value

    hidden_size, heads = size("hidden_size"), size("num_attention_heads")
    config = ModelConfig(
        vocab_size=size("vocab_size"),
        hidden_size=hidden_size,
        intermediate_size=size("intermediate_size"),
        layers=size("num_hidden_layers"),
        heads=heads,
        kv_heads=size("num_key_value_heads", heads),
        head_dim=size("head_dim", hidden_size // heads),
        max_positions=size("max_position_embeddings", 2048),
        norm_eps=_positive(path, "rms_norm_eps", raw.get("rms_norm_eps", 1e-6)),
        rope=_read_rope(raw, path),
        tied_embeddings=bool(raw.get("tie_word_embeddings")),
        attention_bias=bool(raw.get("attention_bias")),
        mlp_bias=bool(raw.get("mlp_bias")),
        dtype=str(raw.get("dtype") or raw.get("torch_dtype") or "float32"),
    )
    if config.dtype not in DTYPE_BYTES:
        raise SetupError(f"{path}: dtype {config.dtype!r} is not supported; supported: {', '.join(DTYPE_BYTES)}")
    if config.heads % config.kv_heads:
        raise SetupError(f"{path}: num_key_value_heads must divide num_attention_heads")
    if config.head_dim % 2 or config.head_dim > MAX_HEAD_DIM:
        raise SetupError(f"{path}: head_dim must be even and at most {MAX_HEAD_DIM}, not {config.head_dim}")
    return config


def _refuse_unsupported(raw: dict[str, Any], folder: Path) -> None:
    named = raw.get("architectures") or [ARCHITECTURE if raw.get("model_type") == "llama" else raw.get("model_type")]
    if named != [ARCHITECTURE]:
        shown = named[0] if isinstance(named, list) else named
        raise SetupError(f"architecture {shown!r} is not supported; supported: {ARCHITECTURE} (model at {folder})")
    if raw.get("quantization_config"):
        raise SetupError(f"quantized checkpoints are not supported (model at {folder})")
    if raw.get("hidden_act", "silu") != "silu":
        raise SetupError(f"activation {raw['hidden_act']!r} is not supported; supported: silu (model at {folder})")


def _read_rope(raw: dict[str, Any], path: Path) -> RopeConfig:
    rope = raw.get("rope_scaling") or raw.get("rope_parameters") or {}
    if not isinstance(rope, dict):
        raise SetupError(f"{path}: rope_scaling must be an object, not {rope!r}")
    kind = rope.get("rope_type") or rope.get("type") or "default"
    if kind not in ROPE_TYPES:
        raise SetupError(f"{path}: RoPE type {kind!r} is not supported; supported: {', '.join(ROPE_TYPES)}")
    if rope.get("partial_rotary_factor", raw.get("partial_rotary_factor")) not in (None, 1):
        raise SetupError(f"{path}: partial_rotary_factor is not supported")
    theta = _positive(path, "rope_theta", rope.get("rope_theta", raw.get("rope_theta", 10000.0)))
    keys = {
        "default": [],
        "linear": ["factor"],
        "llama3": ["factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"],
    }
    return RopeConfig(theta, kind, *(_positive(path, key, rope.get(key)) for key in keys[kind]))


def _positive(path: Path, key: str, value: Any) -> float:
    if type(value) not in (int, float) or not 0 < value < math.inf:
        raise SetupError(f"{path}: {key} must be a positive number, not {value!r}")
    return float(value)
