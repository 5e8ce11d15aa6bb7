"""T5 and Flan-T5.

A request is one sequence of tokens: the encoder's input (its source), then the decoder's. At a source position the
cache holds each decoder layer's cross-attention KV, and after the source the layer's own KV. So blocks, forks and
handoffs know nothing of the two halves. Every pipeline stage runs the whole encoder, since each needs its output.
"""

import math
from dataclasses import dataclass

from baton.kernels.activation import Activation, is_gated
from baton.models.config import Family, ModelConfig
from baton.models.config_file import ConfigFile
from baton.models.decoder import Decoder
from baton.models.interface import ForwardContext, Loader, Rows
from baton.models.layers.attention import Attention, CrossAttention, RelativeBias
from baton.models.layers.layer import Layer, Residual, stack_tensor_names
from baton.models.layers.mlp import MLP
from baton.models.layers.norms import RMSNorm
from baton.models.shard import ModelShard
from baton.models.weights.files import WeightNames

_MAX_TOKENS = 16384  # input and output together. Positions are relative, so the model itself sets no limit
_MAX_BUCKETS = 1024
_ACTIVATIONS: dict[str, Activation] = {"relu": "relu", "gelu": "gelu", "gated-gelu": "gelu_tanh", "gated-silu": "silu"}
# A checkpoint that transformers 5 saved is tied, whatever its config says.
_NAMES = WeightNames(fallbacks={"lm_head.weight": "shared.weight"})


@dataclass(frozen=True, kw_only=True)
class T5Config(ModelConfig):
    """T5's settings, in which `layers` counts the decoder's."""

    kind = "encoder-decoder"
    encoder_layers: int
    buckets: int
    reach: int  # tokens further apart than this share one bias
    start_token: int
    scales_output: bool


def read_config(family: Family, file: ConfigFile) -> T5Config:
    # transformers 5 always writes that the embeddings are tied, and keeps that key's older meaning under another.
    is_tied = bool(file.get("tie_word_embeddings", True))
    scales_output = bool(file.get("scale_decoder_outputs", is_tied))
    encoder_layers, vocab_size = file.layer_count("num_layers"), file.integer("vocab_size")
    buckets = file.integer("relative_attention_num_buckets", 32, least=4, most=_MAX_BUCKETS)
    if (reach := file.integer("relative_attention_max_distance", 128, most=_MAX_TOKENS)) <= buckets // 2:
        raise file.error("relative_attention_max_distance must be over half the number of buckets")
    return T5Config(
        family=family,
        vocab_size=vocab_size,
        hidden_size=file.integer("d_model"),
        intermediate_size=file.integer("d_ff"),
        layers=file.layer_count("num_decoder_layers", encoder_layers),
        heads=file.integer("num_heads"),
        kv_heads=file.integer("num_heads"),
        head_dim=file.integer("d_kv"),
        max_positions=_MAX_TOKENS,
        norm_eps=file.positive("layer_norm_epsilon", 1e-6),
        activation=file.activation("feed_forward_proj", "relu", _ACTIVATIONS),
        attention_scale=1.0,
        tied_embeddings=is_tied and scales_output,
        dtype=file.dtype(),
        encoder_layers=encoder_layers,
        buckets=buckets,
        reach=reach,
        start_token=file.integer("decoder_start_token_id", 0, least=0, most=vocab_size - 1),
        scales_output=scales_output,
    )


class T5(Decoder):
    def __init__(self, config: T5Config) -> None:
        self._biases = [_bias(config, "encoder"), _bias(config, "decoder")]
        self._encoder = [_layer(config, "encoder", index, self._biases[0]) for index in range(config.encoder_layers)]
        self._encoder_norm = RMSNorm(config, "encoder.final_layer_norm")
        layers = [_layer(config, "decoder", index, self._biases[1]) for index in range(config.layers)]
        scale = 1 / math.sqrt(config.hidden_size) if config.scales_output else 1.0
        super().__init__(config, layers, RMSNorm(config, "decoder.final_layer_norm", gain_scale=scale), "shared")
        self.tensor_names = stack_tensor_names(self._encoder, "encoder.") + self.tensor_names

    def parameters(self, part: ModelShard) -> int:
        return super().parameters(part) + sum(layer.parameters(part) for layer in self._encoder)

    def load_weights(self, load: Loader) -> None:
        super().load_weights(load)
        for layer in self._encoder:
            layer.load_weights(load)
        for bias in self._biases:
            bias.load_weights(load)
        self._encoder_norm.load_weights(load)

    def encode(self, ctx: ForwardContext) -> Rows:
        x = ctx.section("encoder.embedding", ctx.embed(self.embedding))
        # Self-attention borrows the cache's first layer, which may get its cross-attention KV afterwards.
        borrowed = ctx.cache.layout.layers_by_group[0][0]
        for index, layer in enumerate(self._encoder):
            x = layer.forward(ctx, x, f"encoder.layers.{index}", cache_layer=borrowed)
        return self._encoder_norm.forward(ctx, x)

    def store_encoded(self, ctx: ForwardContext, encoded: Rows) -> Rows:
        for index in ctx.part.layers:
            ctx.layer_name, ctx.cache_layer = f"layers.{index}", index
            if cross := self.layers[index].cross_attention:
                cross.sublayer.store(ctx, encoded)
        return ctx.section("encoder.output", encoded)

    def _holds_embedding(self, part: ModelShard) -> bool:
        return True


def _bias(config: T5Config, half: str) -> RelativeBias:
    module = f"{half}.block.0.layer.0.SelfAttention.relative_attention_bias"
    return RelativeBias(module, config.heads, config.buckets, config.reach, sees_ahead=half == "encoder")


def _layer(config: T5Config, half: str, index: int, bias: RelativeBias) -> Layer:
    def names(module: str) -> tuple[tuple[str, ...], str]:
        return tuple(f"{module}.{name}" for name in "qkv"), f"{module}.o"

    is_decoder = half == "decoder"
    mixer = Attention(config, index, *names("0.SelfAttention"), sees="target" if is_decoder else "source", bias=bias)
    cross = Residual(CrossAttention(config, index, *names("1.EncDecAttention")), RMSNorm(config, "1.layer_norm"))
    last, up = 2 if is_decoder else 1, ("wi_0", "wi_1") if is_gated(config.activation) else ("wi",)
    mlp = MLP(config, tuple(f"{last}.DenseReluDense.{name}" for name in up), f"{last}.DenseReluDense.wo")
    return Layer(
        f"{half}.block.{index}.layer.",
        mixer=Residual(mixer, RMSNorm(config, "0.layer_norm")),
        cross_attention=cross if is_decoder else None,
        mlp=Residual(mlp, RMSNorm(config, f"{last}.layer_norm")),
    )


FAMILIES = [Family("T5ForConditionalGeneration", "t5", read_config, T5, _NAMES)]
