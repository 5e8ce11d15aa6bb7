"""What every kind of model says about itself, and checks for the values of its `config.json`."""

import hashlib
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Literal

from baton.errors import SetupError
from baton.kernels.activation import Activation
from baton.kv_cache.layout import DTYPE_BYTES, KVLayout
from baton.kv_cache.spec import attention_spec
from baton.models.families import Family
from baton.models.weights.files import stored_dtype

MAX_HEAD_DIM = 256
MAX_LAYERS = 4096
Product = Literal["text", "embeddings", "scores"]


@dataclass(frozen=True)
class RopeConfig:
    theta: float
    type: str = "default"
    factor: float = 1.0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 1.0
    original_max_positions: float = 0.0


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """A decoder's. The other kinds add to it."""

    kind: ClassVar[Literal["decoder", "encoder", "encoder-decoder"]] = "decoder"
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
    activation: Activation
    attention_scale: float
    rope: RopeConfig | None = None
    sliding_rope: RopeConfig | None = None
    window: int = 0
    sliding_layers: tuple[int, ...] = ()
    tied_embeddings: bool = False
    qkv_bias: bool = False
    attention_out_bias: bool = False
    mlp_bias: bool = False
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

    @property
    def product(self) -> Product:
        return "text"

    @property
    def output_width(self) -> int:
        """Of a row that a pass returns."""
        return self.vocab_size

    @property
    def tensor_names(self) -> list[str]:
        """Those that `debug_config` can dump."""
        return stack_names("", self.layers)

    def kv_layout(self, tokens_per_block: int, dtype: str) -> KVLayout:
        windows = [self.window if layer in self.sliding_layers else 0 for layer in range(self.layers)]
        specs = tuple(attention_spec(self.kv_heads, self.head_dim, window) for window in windows)
        return KVLayout(specs, tokens_per_block, dtype)

    def check(self, path: Path) -> None:
        if self.dtype not in DTYPE_BYTES:
            raise SetupError(f"{path}: dtype {self.dtype!r} is not supported; supported: {', '.join(DTYPE_BYTES)}")
        if self.heads % self.kv_heads:
            raise SetupError(f"{path}: num_key_value_heads must divide num_attention_heads")
        if self.head_dim % 2 or not 0 < self.head_dim <= MAX_HEAD_DIM:
            raise SetupError(f"{path}: head_dim must be even and at most {MAX_HEAD_DIM}, not {self.head_dim}")


def stack_names(prefix: str, layers: int, *more_in_a_layer: str) -> list[str]:
    parts = ".qkv", ".attention", *more_in_a_layer, ".mlp", ""
    inner = [f"layers.{layer}{part}" for layer in range(layers) for part in parts]
    return [prefix + name for name in ("embedding", *inner, "output")]


def dtype_of(raw: dict[str, Any], folder: Path) -> str:
    return stored_dtype(folder) or str(raw.get("dtype") or raw.get("torch_dtype") or "float32")


def whole(path: Path, key: str, value: Any, least: int = 1, most: float = math.inf) -> int:
    if type(value) is not int or value < least:
        raise SetupError(f"{path}: {key} must be a whole number from {least} up, not {value!r}")
    if value > most:
        raise SetupError(f"{path}: {key} is above the limit of {most}")
    return value


def positive(path: Path, key: str, value: Any) -> float:
    if type(value) not in (int, float) or not 0 < value < math.inf:
        raise SetupError(f"{path}: {key} must be a positive number, not {value!r}")
    return float(value)


def activation_of(path: Path, name: Any, known: dict[str, Activation]) -> Activation:
    if not isinstance(name, str) or name not in known:
        raise SetupError(f"{path}: activation {name!r} is not supported; supported: {', '.join(known)}")
    return known[name]
