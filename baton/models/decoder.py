"""The one decoder of every supported family, whole or one rank's part. `families.py` lists how the families differ."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import torch

from baton.kernels.interface import Kernels, KVCache, Matrix, Ops, Rotary, Rows
from baton.models.checkpoint import Weights
from baton.models.config import ModelConfig
from baton.models.parts import Part
from baton.models.rotary import rotary_tables


class Peers(Protocol):
    """The other ranks, as a forward pass needs them."""

    stage: list[Part]  # of the ranks that have the same layers, this one's among them

    def gather(self, widths: list[int], own: torch.Tensor, whole: torch.Tensor) -> None:
        """Sets the columns of the stage's ranks side by side."""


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
    def __init__(
        self, config: ModelConfig, checkpoint: Weights, kernels: Kernels, max_positions: int, part: Part, max_rows: int
    ) -> None:
        self.config, self.part = config, part
        # A later stage's residual stream, which is put here before each pass.
        self.incoming = kernels.place(torch.zeros(max_rows * (0 not in part.layers), config.hidden_size))
        # The largest matrices come first: each is in memory twice while it is packed.
        shape, table = (config.vocab_size, config.hidden_size), "model.embed_tokens.weight"
        if 0 in part.layers:
            self.embedding = kernels.pack(checkpoint.read(table, *shape)[:, _as_slice(part.hidden)])
        if part.ties_embeddings(config):
            self.head = self.embedding
        elif config.layers - 1 in part.layers:
            name = table if config.tied_embeddings else "lm_head.weight"
            self.head = kernels.pack(checkpoint.read(name, *shape)[_as_slice(part.vocabulary)], None, config.vocab_size)
        self.layers = {i: _load_layer(config, checkpoint, kernels, f"model.layers.{i}", part) for i in part.layers}
        self.final_norm = _gain(config, checkpoint, kernels, "model.norm", config.hidden_size)
        ropes = {i: config.sliding_rope if i in config.sliding_layers else config.rope for i in part.layers}
        tables = {rope: rotary_tables(rope, config.head_dim, max_positions) for rope in set(ropes.values())}
        placed = {rope: Rotary(kernels.place(table.cos), kernels.place(table.sin)) for rope, table in tables.items()}
        self.rotaries = {index: placed[rope] for index, rope in ropes.items()}

    def forward(
        self, ops: Ops, cache: KVCache, peers: Peers | None = None, taps: Mapping[int, torch.Tensor] | None = None
    ) -> Rows:
        """The logits of this part's vocabulary; before the last stage, the residual stream.

        `taps` get a copy of the stream as it enters their layers.
        """
        config, part, eps = self.config, self.part, self.config.norm_eps
        stage = peers.stage if peers else [part]
        hidden, inner = [len(each.hidden) for each in stage], [len(each.inner) for each in stage]
        heads = [len(each.heads) * config.head_dim for each in stage]

        def gathered(x: Rows, widths: list[int]) -> Rows:
            return ops.relay(x, sum(widths), partial(peers.gather, widths)) if peers and len(stage) > 1 else x

        def own_columns(x: Rows) -> Rows:
            return ops.relay(x, len(part.hidden), partial(_copy_columns, part.hidden)) if len(stage) > 1 else x

        def add(x: Rows, branch: Rows, weights: Matrix, norm: torch.Tensor | None) -> Rows:
            if norm is None:
                return gathered(ops.linear(branch, weights, residual=own_columns(x)), hidden)
            return ops.rms_norm(gathered(ops.linear(branch, weights), hidden), norm, eps, residual=x)

        if 0 not in part.layers:
            x = read_rows(ops, self.incoming)
        else:
            scale = math.sqrt(config.hidden_size) if config.family.scales_embeddings else 1.0
            x = gathered(ops.embed(self.embedding, scale), hidden)
        for index, layer in self.layers.items():
            if taps and index in taps:
                write_rows(ops, x, taps[index])
            qkv = ops.linear(ops.rms_norm(x, layer.attention_norm, eps), layer.qkv)
            if layer.head_norms is not None:
                qkv = ops.norm_heads(qkv, layer.head_norms, eps)
            queries = ops.rope_and_store(qkv, self.rotaries[index], cache, index)
            attended = ops.attend(queries, cache, index, config.attention_scale)
            if index == config.layers - 1:  # the other rows have written their KV, and nothing more is read of them
                x, attended = ops.keep_logit_rows(x), ops.keep_logit_rows(attended)
            x = add(x, gathered(attended, heads), layer.attention_out, layer.attention_out_norm)
            activated = ops.gated_linear(ops.rms_norm(x, layer.mlp_norm, eps), layer.gate_up, config.activation)
            x = add(x, gathered(activated, inner), layer.down, layer.down_norm)
        if config.layers - 1 not in part.layers:
            return x
        return ops.linear(ops.rms_norm(x, self.final_norm, eps), self.head)


def write_rows(ops: Ops, x: Rows, buffer: torch.Tensor) -> None:
    """Into the first rows of a buffer, whenever the pass runs."""

    def write(rows: torch.Tensor, _: torch.Tensor) -> None:
        buffer[: len(rows)] = rows

    ops.relay(x, 1, write)


def read_rows(ops: Ops, buffer: torch.Tensor) -> Rows:
    def read(_: torch.Tensor, rows: torch.Tensor) -> None:
        rows.copy_(buffer[: len(rows)])

    return ops.relay(None, buffer.shape[1], read)


def _as_slice(items: range, each: int = 1) -> slice:
    return slice(items.start * each, items.stop * each)


def _copy_columns(columns: range, whole: torch.Tensor, own: torch.Tensor) -> None:
    own.copy_(whole[:, _as_slice(columns)])


def _gain(config: ModelConfig, checkpoint: Weights, kernels: Kernels, name: str, width: int) -> torch.Tensor:
    return kernels.place(checkpoint.read(f"{name}.weight", width).float() + config.family.gain_offset)


def _load_layer(config: ModelConfig, checkpoint: Weights, kernels: Kernels, prefix: str, part: Part) -> Layer:
    hidden, inner, family = config.hidden_size, config.intermediate_size, config.family
    # A projection's outputs, and those of them that this part has.
    queries = config.heads * config.head_dim, _as_slice(part.heads, config.head_dim)
    keys = config.kv_heads * config.head_dim, _as_slice(part.kv_heads, config.head_dim)
    stream, widened = (hidden, _as_slice(part.hidden)), (inner, _as_slice(part.inner))

    def stacked(module: str, inputs: int, has_bias: bool, **outputs: tuple[int, slice]) -> Matrix:
        def joined(kind: str, *shape: int) -> torch.Tensor:
            read = checkpoint.read
            return torch.cat(
                [read(f"{prefix}.{module}.{name}.{kind}", rows, *shape)[own] for name, (rows, own) in outputs.items()]
            )

        weight, bias = joined("weight", inputs), joined("bias") if has_bias else None
        if "gate_proj" in outputs:
            return kernels.pack_gated(weight, bias)
        return kernels.pack(weight, bias, sum(rows for rows, _ in outputs.values()))

    def norm(name: str) -> torch.Tensor:
        return _gain(config, checkpoint, kernels, f"{prefix}.{name}_layernorm", hidden)

    def head_norm(name: str, heads: range) -> torch.Tensor:
        return _gain(config, checkpoint, kernels, f"{prefix}.self_attn.{name}", config.head_dim).expand(len(heads), -1)

    return Layer(
        attention_norm=norm("input"),
        qkv=stacked("self_attn", hidden, config.qkv_bias, q_proj=queries, k_proj=keys, v_proj=keys),
        head_norms=(
            torch.cat([head_norm("q_norm", part.heads), head_norm("k_norm", part.kv_heads)])
            if family.norms_heads
            else None
        ),
        attention_out=stacked("self_attn", queries[0], config.attention_out_bias, o_proj=stream),
        attention_out_norm=norm("post_attention") if family.norms_branches else None,
        mlp_norm=norm("pre_feedforward" if family.norms_branches else "post_attention"),
        gate_up=stacked("mlp", hidden, config.mlp_bias, gate_proj=widened, up_proj=widened),
        down=stacked("mlp", inner, config.mlp_bias, down_proj=stream),
        down_norm=norm("post_feedforward") if family.norms_branches else None,
    )
