"""The Llama decoder."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from baton.kernels.interface import Kernels, KVCache, Matrix, Ops, Rows
from baton.models.checkpoint import Checkpoint
from baton.models.config import ModelConfig
from baton.models.rotary import rotary_tables


@dataclass(frozen=True)
class Layer:
    attention_norm: torch.Tensor
    qkv: Matrix
    attention_out: Matrix
    mlp_norm: torch.Tensor
    gate_up: Matrix
    down: Matrix


class Llama:
    def __init__(self, config: ModelConfig, checkpoint: Checkpoint, kernels: Kernels, max_positions: int) -> None:
        self.config = config
        self.rotary = rotary_tables(config.rope, config.head_dim, max_positions)
        self.layers = [_load_layer(config, checkpoint, kernels, f"model.layers.{i}") for i in range(config.layers)]
        self.final_norm = checkpoint.read("model.norm.weight", config.hidden_size).clone()
        shape = config.vocab_size, config.hidden_size
        self.embedding = kernels.pack(checkpoint.read("model.embed_tokens.weight", *shape))
        self.head = (
            self.embedding if config.tied_embeddings else kernels.pack(checkpoint.read("lm_head.weight", *shape))
        )

    def forward(self, ops: Ops, cache: KVCache) -> Rows:
        eps = self.config.norm_eps
        x = ops.embed(self.embedding)
        for index, layer in enumerate(self.layers):
            qkv = ops.linear(ops.rms_norm(x, layer.attention_norm, eps), layer.qkv)
            attended = ops.attend(ops.rope_and_store(qkv, self.rotary, cache, index), cache, index)
            if layer is self.layers[-1]:  # the other rows have written their KV, and nothing more is read of them
                x, attended = ops.keep_logit_rows(x), ops.keep_logit_rows(attended)
            x = ops.linear(attended, layer.attention_out, residual=x)
            x = ops.linear(ops.swiglu(ops.rms_norm(x, layer.mlp_norm, eps), layer.gate_up), layer.down, residual=x)
        return ops.linear(ops.rms_norm(x, self.final_norm, eps), self.head)


def _load_layer(config: ModelConfig, checkpoint: Checkpoint, kernels: Kernels, prefix: str) -> Layer:
    hidden, inner = config.hidden_size, config.intermediate_size
    queries, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim

    def stacked(pack: Callable[..., Matrix], module: str, inputs: int, **outputs: int) -> Matrix:
        parts = [(f"{prefix}.{module}.{name}", rows) for name, rows in outputs.items()]
        weight = torch.cat([checkpoint.read(f"{part}.weight", rows, inputs) for part, rows in parts])
        if not (config.mlp_bias if module == "mlp" else config.attention_bias):
            return pack(weight)
        return pack(weight, torch.cat([checkpoint.read(f"{part}.bias", rows) for part, rows in parts]))

    return Layer(
        attention_norm=checkpoint.read(f"{prefix}.input_layernorm.weight", hidden).clone(),
        qkv=stacked(kernels.pack, "self_attn", hidden, q_proj=queries, k_proj=keys, v_proj=keys),
        attention_out=stacked(kernels.pack, "self_attn", queries, o_proj=hidden),
        mlp_norm=checkpoint.read(f"{prefix}.post_attention_layernorm.weight", hidden).clone(),
        gate_up=stacked(kernels.pack_gated, "mlp", hidden, gate_proj=inner, up_proj=inner),
        down=stacked(kernels.pack, "mlp", inner, down_proj=hidden),
    )
