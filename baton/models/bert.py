"""BERT and RoBERTa, whole or one rank's part. Nothing of a pass outlives it: every layer reuses one working space."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from baton.kernels.interface import KVCache, Matrix, Rows, TokenSpan
from baton.models.bert_config import BertConfig
from baton.models.forward_context import ForwardContext
from baton.models.layers.rotary import placed_rotary
from baton.models.weights.loader import Loader

Norm = tuple[torch.Tensor, torch.Tensor]  # gain and bias


@dataclass(frozen=True)
class BertLayer:
    qkv: Matrix
    attention_out: Matrix
    attention_norm: Norm
    up: Matrix
    down: Matrix
    mlp_norm: Norm


class Bert:
    def __init__(self, load: Loader, config: BertConfig) -> None:
        self.config, self.part, self._place = config, load.part, load.kernels.place
        hidden = config.hidden_size
        if 0 in load.part.layers:
            rows = {"word": config.vocab_size, "token_type": config.segments, "position": config.table_positions}
            tables = (load.read(f"embeddings.{name}_embeddings.weight", count, hidden) for name, count in rows.items())
            self._tables = [self._place(table.clone()) for table in tables]  # a checkpoint's tensor maps its file
            self._embedding_norm = _load_norm(load, "embeddings")
        self._layers = {index: _load_layer(load, f"encoder.layer.{index}") for index in load.part.layers}
        self._rotary = placed_rotary(load.kernels, None, config.head_dim, config.max_positions)
        if not config.pooling:
            is_bert, every, one = config.padding_id is None, (hidden, slice(None)), (1, slice(None))
            self._pooler = load.matrix("pooler" if is_bert else "classifier", hidden, True, dense=every)
            self._scorer = load.matrix(
                "", hidden, True, False, **{"classifier" if is_bert else "classifier.out_proj": one}
            )

    def embed(self, spans: Sequence[TokenSpan], into: torch.Tensor) -> None:
        """Word, then segment, then position: each one IEEE addition, so the bits are the same anywhere."""
        indices = self._place(torch.from_numpy(np.concatenate([self._indices(span) for span in spans], axis=1)))
        rows = into[: indices.shape[1]]
        words, segments, positions = (t.index_select(0, i) for t, i in zip(self._tables, indices, strict=True))
        rows.copy_(words).add_(segments).add_(positions)

    def forward(self, stream: ForwardContext, space: KVCache) -> Rows:
        """The kept rows of the last layer, or their scores; before the last stage, the residual stream."""
        config, ops, eps = self.config, stream.ops, self.config.norm_eps
        x = stream.arriving()
        if 0 in self.part.layers:
            x = stream.section("embedding", ops.layer_norm(x, *self._embedding_norm, eps))
        for index, layer in self._layers.items():
            name = f"layers.{index}"
            queries = ops.rope_and_store(stream.named(f"{name}.qkv", ops.linear(x, layer.qkv)), self._rotary, space, 0)
            attended = ops.attend(queries, space, 0, config.attention_scale, "source")
            stream.named(f"{name}.attention", attended)
            if index == config.layers - 1:
                x, attended = ops.keep_logit_rows(x), ops.keep_logit_rows(attended)
            x = stream.project(stream.all_heads(attended), layer.attention_out, onto=x)
            x = ops.layer_norm(x, *layer.attention_norm, eps)
            activated = stream.named(f"{name}.mlp", ops.activated_linear(x, layer.up, config.activation))
            x = stream.project(stream.all_inner(activated), layer.down, onto=x)
            x = stream.section(name, ops.layer_norm(x, *layer.mlp_norm, eps))
        if config.layers - 1 not in self.part.layers:
            return x
        if not config.pooling:
            x = ops.linear(ops.activated_linear(x, self._pooler, "tanh"), self._scorer)
        return stream.section("output", x)

    def _indices(self, span: TokenSpan) -> np.ndarray:
        tokens, positions = np.array(span.tokens, np.int64), np.arange(len(span.tokens))
        segments = (positions >= span.second_segment) * (span.second_segment > 0 and self.config.segments > 1)
        if (padding := self.config.padding_id) is not None:
            positions = np.cumsum(tokens != padding) * (tokens != padding) + padding
        return np.stack([tokens, segments, positions])


def _load_norm(load: Loader, module: str) -> Norm:
    return load.vector(f"{module}.LayerNorm.weight"), load.vector(f"{module}.LayerNorm.bias")


def _load_layer(load: Loader, prefix: str) -> BertLayer:
    hidden, heads = load.config.hidden_size, load.queries
    return BertLayer(
        qkv=load.matrix(f"{prefix}.attention.self", hidden, True, query=heads, key=heads, value=heads),
        attention_out=load.matrix(f"{prefix}.attention.output", hidden, True, dense=load.stream),
        attention_norm=_load_norm(load, f"{prefix}.attention.output"),
        up=load.matrix(f"{prefix}.intermediate", hidden, True, dense=load.widened),
        down=load.matrix(f"{prefix}.output", load.config.intermediate_size, True, dense=load.stream),
        mlp_norm=_load_norm(load, f"{prefix}.output"),
    )
