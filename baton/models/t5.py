"""T5, whole or one rank's part.

A request is one line of tokens: the encoder's input, which is its source, then the decoder's. At a source position the
cache holds each decoder layer's cross-attention KV, and after it the layer's own. So blocks, forks and handoffs know
nothing of the two halves. Every pipeline stage runs the whole encoder, since each needs its output.
"""

import math
from dataclasses import dataclass

import torch

from baton.kernels.interface import KVCache, Matrix, Rows, Sees
from baton.models.forward_context import ForwardContext
from baton.models.layers.rotary import placed_rotary
from baton.models.t5_config import T5Config
from baton.models.weights.loader import Loader


@dataclass(frozen=True)
class Branch:
    norm: torch.Tensor
    into: Matrix
    out: Matrix


@dataclass(frozen=True)
class T5DecoderLayer:
    attention: Branch
    cross: Branch  # `into` makes the queries
    cross_kv: Matrix
    mlp: Branch


class T5:
    def __init__(self, load: Loader, config: T5Config, max_positions: int) -> None:
        self.config, self.part, self._load = config, load.part, load
        self.embedding, self._head = load.embedding_and_head("shared.weight", True)
        self._encoder = [
            (self._attention(f"encoder.block.{index}.layer.0"), self._mlp(f"encoder.block.{index}.layer.1"))
            for index in range(config.encoder_layers)
        ]
        self._layers = {index: self._decoder_layer(f"decoder.block.{index}") for index in load.part.layers}
        self._encoder_bias, self._decoder_bias = self._bias("encoder"), self._bias("decoder")
        self._encoder_norm, self._final_norm = (
            load.gain(f"{half}.final_layer_norm") for half in ("encoder", "decoder")
        )
        if config.scales_output:
            self._final_norm *= 1 / math.sqrt(config.hidden_size)
        self._rotary = placed_rotary(load.kernels, None, config.head_dim, max_positions)

    def encode(self, stream: ForwardContext, cache: KVCache) -> Rows:
        """Its own attention works in the first layer's part of the source's blocks, which is filled last."""
        ops, slot = stream.ops, self.part.layers[0]
        x = stream.section("encoder.embedding", stream.embed(self.embedding))
        for index, (attention, mlp) in enumerate(self._encoder):
            name = f"encoder.layers.{index}"
            x = self._attend(stream, name, x, attention, cache, slot, "source")
            x = self._widen(stream, name, x, mlp)
        x = ops.rms_norm(x, self._encoder_norm, self.config.norm_eps)
        for index, layer in self._layers.items():
            ops.rope_and_store(
                stream.named(f"layers.{index}.cross_kv", ops.linear(x, layer.cross_kv)), self._rotary, cache, index
            )
        return stream.section("encoder.output", x)

    def forward(self, stream: ForwardContext, cache: KVCache) -> Rows:
        """The logits of this part's vocabulary; before the last stage, the residual stream."""
        config, ops, eps = self.config, stream.ops, self.config.norm_eps
        x = stream.section("embedding", stream.embed(self.embedding)) if 0 in self.part.layers else stream.arriving()
        for index, layer in self._layers.items():
            name = f"layers.{index}"
            x = self._attend(stream, name, x, layer.attention, cache, index, "target")
            queries = ops.linear(ops.rms_norm(x, layer.cross.norm, eps), layer.cross.into)
            attended = stream.named(f"{name}.cross_attention", ops.attend(queries, cache, index, 1.0, "source"))
            if index == config.layers - 1:
                x, attended = ops.keep_logit_rows(x), ops.keep_logit_rows(attended)
            x = self._widen(
                stream, name, stream.project(stream.all_heads(attended), layer.cross.out, onto=x), layer.mlp
            )
        if config.layers - 1 not in self.part.layers:
            return x
        return stream.section("output", ops.linear(ops.rms_norm(x, self._final_norm, eps), self._head))

    def _attend(
        self, stream: ForwardContext, name: str, x: Rows, branch: Branch, cache: KVCache, slot: int, sees: Sees
    ) -> Rows:
        ops, bias = stream.ops, self._encoder_bias if sees == "source" else self._decoder_bias
        qkv = stream.named(f"{name}.qkv", ops.linear(ops.rms_norm(x, branch.norm, self.config.norm_eps), branch.into))
        attended = ops.attend(ops.rope_and_store(qkv, self._rotary, cache, slot), cache, slot, 1.0, sees, bias)
        return stream.project(stream.all_heads(stream.named(f"{name}.attention", attended)), branch.out, onto=x)

    def _widen(self, stream: ForwardContext, name: str, x: Rows, branch: Branch) -> Rows:
        normed = stream.ops.rms_norm(x, branch.norm, self.config.norm_eps)
        activated = stream.named(
            f"{name}.mlp", stream.ops.activated_linear(normed, branch.into, self.config.activation)
        )
        return stream.section(name, stream.project(stream.all_inner(activated), branch.out, onto=x))

    def _attention(self, prefix: str, module: str = "SelfAttention", projections: str = "qkv") -> Branch:
        load, module = self._load, f"{prefix}.{module}"
        into = load.matrix(module, self.config.hidden_size, False, False, **dict.fromkeys(projections, load.queries))
        return Branch(
            load.gain(f"{prefix}.layer_norm"), into, load.matrix(module, load.queries[0], False, o=load.stream)
        )

    def _mlp(self, prefix: str) -> Branch:
        config, load, module = self.config, self._load, f"{prefix}.DenseReluDense"
        outputs = dict.fromkeys(("wi_0", "wi_1") if config.is_gated else ("wi",), load.widened)
        return Branch(
            load.gain(f"{prefix}.layer_norm"),
            load.matrix(module, config.hidden_size, False, config.is_gated, **outputs),
            load.matrix(module, config.intermediate_size, False, wo=load.stream),
        )

    def _decoder_layer(self, block: str) -> T5DecoderLayer:
        load, cross = self._load, f"{block}.layer.1"
        return T5DecoderLayer(
            self._attention(f"{block}.layer.0"),
            self._attention(cross, "EncDecAttention", "q"),
            load.matrix(f"{cross}.EncDecAttention", self.config.hidden_size, False, k=load.keys, v=load.keys),
            self._mlp(f"{block}.layer.2"),
        )

    def _bias(self, half: str) -> torch.Tensor:
        config, name = self.config, f"{half}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
        table = self._load.read(name, config.buckets, config.heads).float()
        buckets = relative_buckets(config.buckets, config.reach, sees_ahead=half == "encoder")
        return self._load.kernels.place(table[buckets].T[list(self.part.heads)].contiguous())


def relative_buckets(buckets: int, reach: int, sees_ahead: bool) -> list[int]:
    """For a key from `reach` before its query to `reach` after it. Whole numbers stand in for the usual logarithms."""
    count = buckets // 2 if sees_ahead else buckets
    exact, behind = count // 2, []
    wide, bucket = count - exact, 0
    for distance in range(reach + 1):
        while bucket < wide - 1 and distance**wide * exact ** (bucket + 1) >= reach ** (bucket + 1) * exact**wide:
            bucket += 1
        behind.append(distance if distance < exact else exact + bucket)
    return [*reversed(behind), *(count + bucket if sees_ahead else 0 for bucket in behind[1:])]
