"""The config of T5 and Flan-T5."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from baton.errors import SetupError
from baton.models.families import Family
from baton.models.shape import MAX_LAYERS, ModelConfig, activation_of, dtype_of, positive, stack_names, whole

T5 = Family("T5ForConditionalGeneration", "t5")
MAX_T5_TOKENS = 16384  # input and output together. Its positions are relative, so the model itself sets no limit
_MAX_BUCKETS = 1024


@dataclass(frozen=True, kw_only=True)
class T5Config(ModelConfig):
    """`layers` are the decoder's."""

    kind = "encoder-decoder"
    encoder_layers: int
    buckets: int
    reach: int  # tokens further apart than this share one bias
    start_token: int
    scales_output: bool

    @property
    def is_gated(self) -> bool:
        return self.activation in ("silu", "gelu_tanh")

    @property
    def parameters(self) -> int:
        attention, mlp = 4 * self.heads * self.head_dim, (2 + self.is_gated) * self.intermediate_size
        layers = self.encoder_layers * (attention + mlp) + self.layers * (2 * attention + mlp)
        return self.hidden_size * (layers + self.vocab_size * (1 if self.tied_embeddings else 2))

    @property
    def tensor_names(self) -> list[str]:
        return stack_names("encoder.", self.encoder_layers) + stack_names(
            "", self.layers, ".cross_kv", ".cross_attention"
        )


def parse_t5_config(family: Family, raw: dict[str, Any], folder: Path) -> T5Config:
    path = folder / "config.json"

    def size(key: str, default: int | None = None, least: int = 1, most: float = math.inf) -> int:
        return whole(path, key, default if raw.get(key) is None else raw[key], least, most)

    known: dict[str, Any] = {"relu": "relu", "gelu": "gelu", "gated-gelu": "gelu_tanh", "gated-silu": "silu"}
    # Files of transformers 5 always say that the embeddings are tied, and keep the older meaning under another key.
    is_tied = bool(raw.get("tie_word_embeddings", True))
    scales_output = bool(raw.get("scale_decoder_outputs", is_tied))
    encoder_layers, vocab_size = size("num_layers", most=MAX_LAYERS), size("vocab_size")
    buckets = size("relative_attention_num_buckets", 32, 4, _MAX_BUCKETS)
    if (reach := size("relative_attention_max_distance", 128, most=MAX_T5_TOKENS)) <= buckets // 2:
        raise SetupError(f"{path}: relative_attention_max_distance must be over half the number of buckets")
    return T5Config(
        family=family,
        vocab_size=vocab_size,
        hidden_size=size("d_model"),
        intermediate_size=size("d_ff"),
        layers=size("num_decoder_layers", encoder_layers, most=MAX_LAYERS),
        heads=size("num_heads"),
        kv_heads=size("num_heads"),
        head_dim=size("d_kv"),
        max_positions=MAX_T5_TOKENS,
        norm_eps=positive(path, "layer_norm_epsilon", raw.get("layer_norm_epsilon", 1e-6)),
        activation=activation_of(path, raw.get("feed_forward_proj", "relu"), known),
        attention_scale=1.0,
        tied_embeddings=is_tied and scales_output,
        dtype=dtype_of(raw, folder),
        encoder_layers=encoder_layers,
        buckets=buckets,
        reach=reach,
        start_token=size("decoder_start_token_id", 0, 0, vocab_size - 1),
        scales_output=scales_output,
    )
