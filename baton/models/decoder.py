"""The one decoder of every supported family, whole or one rank's part. `families.py` lists how the families differ."""

import math
from dataclasses import dataclass

import torch

from baton.kernels.interface import KVCache, Matrix, Rows
from baton.models.forward_context import ForwardContext
from baton.models.layers.rotary import placed_rotary
from baton.models.weights.loader import Loader


@dataclass(frozen=True)
class DecoderLayer:
    attention_norm: torch.Tensor
    qkv: Matrix
    head_norms: torch.Tensor | None  # a gain for each query head, then each key head
    attention_out: Matrix
    attention_out_norm: torch.Tensor | None
    mlp_norm: torch.Tensor
    gate_up: Matrix
    down: Matrix
    down_norm: torch.Tensor | None


class Decoder:
    def __init__(self, load: Loader, max_positions: int) -> None:
        config, part = self.config, self.part = load.config, load.part
        self.embedding, self.head = load.embedding_and_head("model.embed_tokens.weight", 0 in part.layers)
        self.layers = {index: _load_layer(load, f"model.layers.{index}") for index in part.layers}
        self.final_norm = load.gain("model.norm")
        ropes = {i: config.sliding_rope if i in config.sliding_layers else config.rope for i in part.layers}
        tables = {rope: placed_rotary(load.kernels, rope, config.head_dim, max_positions) for rope in {*ropes.values()}}
        self.rotaries = {index: tables[rope] for index, rope in ropes.items()}

    def forward(self, stream: ForwardContext, cache: KVCache) -> Rows:
        """The logits of this part's vocabulary; before the last stage, the residual stream."""
        config, ops, eps = self.config, stream.ops, self.config.norm_eps

        def add(x: Rows, branch: Rows, weights: Matrix, norm: torch.Tensor | None) -> Rows:
            if norm is None:
                return stream.project(branch, weights, onto=x)
            return ops.rms_norm(stream.project(branch, weights), norm, eps, residual=x)

        if 0 not in self.part.layers:
            x = stream.arriving()
        else:
            scale = math.sqrt(config.hidden_size) if config.family.scales_embeddings else 1.0
            x = stream.section("embedding", stream.embed(self.embedding, scale))
        for index, layer in self.layers.items():
            name = f"layers.{index}"
            stream.tap(index, x)
            qkv = stream.named(f"{name}.qkv", ops.linear(ops.rms_norm(x, layer.attention_norm, eps), layer.qkv))
            if layer.head_norms is not None:
                qkv = ops.norm_heads(qkv, layer.head_norms, eps)
            queries = ops.rope_and_store(qkv, self.rotaries[index], cache, index)
            attended = stream.named(f"{name}.attention", ops.attend(queries, cache, index, config.attention_scale))
            if index == config.layers - 1:  # the other rows have written their KV, and nothing more is read of them
                x, attended = ops.keep_logit_rows(x), ops.keep_logit_rows(attended)
            x = add(x, stream.all_heads(attended), layer.attention_out, layer.attention_out_norm)
            activated = ops.activated_linear(ops.rms_norm(x, layer.mlp_norm, eps), layer.gate_up, config.activation)
            activated = stream.all_inner(stream.named(f"{name}.mlp", activated))
            x = stream.section(name, add(x, activated, layer.down, layer.down_norm))
        if config.layers - 1 not in self.part.layers:
            return x
        return stream.section("output", ops.linear(ops.rms_norm(x, self.final_norm, eps), self.head))


def _load_layer(load: Loader, prefix: str) -> DecoderLayer:
    config, family, hidden = load.config, load.config.family, load.config.hidden_size
    attention, mlp = f"{prefix}.self_attn", f"{prefix}.mlp"

    def norm(name: str) -> torch.Tensor:
        return load.gain(f"{prefix}.{name}_layernorm")

    def head_norm(name: str, heads: range) -> torch.Tensor:
        return load.gain(f"{attention}.{name}", config.head_dim).expand(len(heads), -1)

    return DecoderLayer(
        attention_norm=norm("input"),
        qkv=load.matrix(attention, hidden, config.qkv_bias, q_proj=load.queries, k_proj=load.keys, v_proj=load.keys),
        head_norms=(
            torch.cat([head_norm("q_norm", load.part.heads), head_norm("k_norm", load.part.kv_heads)])
            if family.norms_heads
            else None
        ),
        attention_out=load.matrix(attention, load.queries[0], config.attention_out_bias, o_proj=load.stream),
        attention_out_norm=norm("post_attention") if family.norms_branches else None,
        mlp_norm=norm("pre_feedforward" if family.norms_branches else "post_attention"),
        gate_up=load.matrix(mlp, hidden, config.mlp_bias, gated=True, gate_proj=load.widened, up_proj=load.widened),
        down=load.matrix(mlp, config.intermediate_size, config.mlp_bias, down_proj=load.stream),
        down_norm=norm("post_feedforward") if family.norms_branches else None,
    )
