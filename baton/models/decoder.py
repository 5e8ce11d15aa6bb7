"""The one decoder of every supported family. `families.py` lists how they differ."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch

from baton.kernels.interface import Kernels, KVCache, Matrix, Ops, Rotary, Rows
from baton.models.checkpoint import Weights
from baton.models.config import ModelConfig
from baton.models.rotary import rotary_tables


@dataclass(frozen=True)
class Layer:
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
    def __init__(self, config: ModelConfig, checkpoint: Weights, kernels: Kernels, max_positions: int) -> None:
        self.config = config
        # The largest matrices come first: each is in memory twice while it is packed.
        shape = config.vocab_size, config.hidden_size
        self.embedding = kernels.pack(checkpoint.read("model.embed_tokens.weight", *shape))
        self.head = (
            self.embedding if config.tied_embeddings else kernels.pack(checkpoint.read("lm_head.weight", *shape))
        )
        self.layers = [_load_layer(config, checkpoint, kernels, f"model.layers.{i}") for i in range(config.layers)]
        self.final_norm = _gain(config, checkpoint, kernels, "model.norm", config.hidden_size)
        ropes = [config.sliding_rope if i in config.sliding_layers else config.rope for i in range(config.layers)]
        tables = {rope: rotary_tables(rope, config.head_dim, max_positions) for rope in set(ropes)}
        placed = {rope: Rotary(kernels.place(table.cos), kernels.place(table.sin)) for rope, table in tables.items()}
        self.rotaries = [placed[rope] for rope in ropes]

    def forward(self, ops: Ops, cache: KVCache) -> Rows:
        config, eps = self.config, self.config.norm_eps

        def add(x: Rows, branch: Rows, weights: Matrix, norm: torch.Tensor | None) -> Rows:
            if norm is None:
                return ops.linear(branch, weights, residual=x)
            return ops.rms_norm(ops.linear(branch, weights), norm, eps, residual=x)

        x = ops.embed(self.embedding, math.sqrt(config.hidden_size) if config.family.scales_embeddings else 1.0)
        for index, layer in enumerate(self.layers):
            qkv = ops.linear(ops.rms_norm(x, layer.attention_norm, eps), layer.qkv)
            if layer.head_norms is not None:
                qkv = ops.norm_heads(qkv, layer.head_norms, eps)
            queries = ops.rope_and_store(qkv, self.rotaries[index], cache, index)
            attended = ops.attend(queries, cache, index, config.attention_scale)
            if layer is self.layers[-1]:  # the other rows have written their KV, and nothing more is read of them
                x, attended = ops.keep_logit_rows(x), ops.keep_logit_rows(attended)
            x = add(x, attended, layer.attention_out, layer.attention_out_norm)
            inner = ops.gated_linear(ops.rms_norm(x, layer.mlp_norm, eps), layer.gate_up, config.activation)
            x = add(x, inner, layer.down, layer.down_norm)
        return ops.linear(ops.rms_norm(x, self.final_norm, eps), self.head)


def _gain(config: ModelConfig, checkpoint: Weights, kernels: Kernels, name: str, width: int) -> torch.Tensor:
    return kernels.place(checkpoint.read(f"{name}.weight", width).float() + config.family.gain_offset)


def _load_layer(config: ModelConfig, checkpoint: Weights, kernels: Kernels, prefix: str) -> Layer:
    hidden, inner, family = config.hidden_size, config.intermediate_size, config.family
    queries, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim

    def stacked(pack: Callable[..., Matrix], module: str, inputs: int, has_bias: bool, **outputs: int) -> Matrix:
        parts = [(f"{prefix}.{module}.{name}", rows) for name, rows in outputs.items()]
        weight = torch.cat([checkpoint.read(f"{part}.weight", rows, inputs) for part, rows in parts])
        if not has_bias:
            return pack(weight)
        return pack(weight, torch.cat([checkpoint.read(f"{part}.bias", rows) for part, rows in parts]))

    def norm(name: str) -> torch.Tensor:
        return _gain(config, checkpoint, kernels, f"{prefix}.{name}_layernorm", hidden)

    def head_norm(name: str, heads: int) -> torch.Tensor:
        return _gain(config, checkpoint, kernels, f"{prefix}.self_attn.{name}", config.head_dim).expand(heads, -1)

    return Layer(
        attention_norm=norm("input"),
        qkv=stacked(kernels.pack, "self_attn", hidden, config.qkv_bias, q_proj=queries, k_proj=keys, v_proj=keys),
        head_norms=(
            torch.cat([head_norm("q_norm", config.heads), head_norm("k_norm", config.kv_heads)])
            if family.norms_heads
            else None
        ),
        attention_out=stacked(kernels.pack, "self_attn", queries, config.attention_out_bias, o_proj=hidden),
        attention_out_norm=norm("post_attention") if family.norms_branches else None,
        mlp_norm=norm("pre_feedforward" if family.norms_branches else "post_attention"),
        gate_up=stacked(kernels.pack_gated, "mlp", hidden, config.mlp_bias, gate_proj=inner, up_proj=inner),
        down=stacked(kernels.pack, "mlp", inner, config.mlp_bias, down_proj=hidden),
        down_norm=norm("post_feedforward") if family.norms_branches else None,
    )
