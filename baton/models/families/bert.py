"""BERT and RoBERTa, as embedding models and as cross-encoders. No KV outlives a pass."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from baton.kernels.activation import Activation
from baton.models.config import Family, ModelConfig, Product
from baton.models.config_file import ConfigFile
from baton.models.interface import ForwardContext, Loader, Model, Rows, TokenSpan
from baton.models.layers.attention import Attention
from baton.models.layers.layer import Layer, Residual, stack_tensor_names
from baton.models.layers.mlp import MLP
from baton.models.layers.norms import LayerNorm
from baton.models.sentence_files import Pooling, read_input_limit, read_pooling, read_score_squashing
from baton.models.shard import ModelShard
from baton.models.weights.files import WeightNames

_CURVES: dict[str, Activation] = {
    "gelu": "gelu",
    "gelu_new": "gelu_new",
    "gelu_pytorch_tanh": "gelu_new",
    "relu": "relu",
}
_NAMES = WeightNames({r"^(bert|roberta)\.": "", r"(?<=LayerNorm\.)gamma": "weight", r"(?<=LayerNorm\.)beta": "bias"})
_TASKS: dict[str, Product] = {"Model": "embeddings", "ForMaskedLM": "embeddings", "ForSequenceClassification": "scores"}


@dataclass(frozen=True, kw_only=True)
class BertConfig(ModelConfig):
    kind = "encoder"
    table_positions: int  # sentence-transformers' files may set `max_positions` below this
    segments: int
    padding_id: int | None  # RoBERTa counts positions from just after it; None for BERT
    pooling: Pooling | None
    squashes_scores: bool


def read_config(family: Family, file: ConfigFile) -> BertConfig:
    if (positions := file.get("position_embedding_type") or "absolute") != "absolute":
        raise file.error(f"position_embedding_type {positions!r} is not supported; supported: absolute")
    if file.get("is_decoder"):
        raise file.error(f"is_decoder is not supported for {family.architecture}")
    is_scorer, labels = family.product == "scores", file.get("id2label")
    if is_scorer and (count := len(labels) if isinstance(labels, dict) else file.get("num_labels", 2)) != 1:
        raise file.error(f"a classifier with {count} labels is not supported; a cross-encoder has one")
    hidden_size, heads = file.integer("hidden_size"), file.integer("num_attention_heads")
    if hidden_size % heads:
        raise file.error("num_attention_heads must divide hidden_size")
    padding_id = None if family.model_type == "bert" else file.integer("pad_token_id", 1, least=0)
    first_position = 0 if padding_id is None else padding_id + 1
    table_positions = file.integer("max_position_embeddings", 512, least=first_position + 1)
    return BertConfig(
        family=family,
        vocab_size=file.integer("vocab_size"),
        hidden_size=hidden_size,
        intermediate_size=file.integer("intermediate_size"),
        layers=file.layer_count("num_hidden_layers"),
        heads=heads,
        kv_heads=heads,
        head_dim=hidden_size // heads,
        max_positions=read_input_limit(file.folder, table_positions - first_position),
        norm_eps=file.positive("layer_norm_eps", 1e-12),
        activation=file.activation("hidden_act", "gelu", _CURVES),
        attention_scale=1 / math.sqrt(hidden_size // heads),
        dtype=file.dtype(),
        table_positions=table_positions,
        segments=file.integer("type_vocab_size", 2),
        padding_id=padding_id,
        pooling=None if is_scorer else read_pooling(file.folder),
        squashes_scores=is_scorer and read_score_squashing(file.keys, file.folder),
    )


class Bert(Model):
    def __init__(self, config: BertConfig) -> None:
        self._config = config = replace(config, qkv_bias=True, attention_out_bias=True, mlp_bias=True)
        self._embedding_norm = LayerNorm(config, "embeddings.LayerNorm")
        self._layers = [_layer(config, index) for index in range(config.layers)]
        self.tensor_names = stack_tensor_names(self._layers)

    def parameters(self, part: ModelShard) -> int:
        rows = self._config.vocab_size + self._config.table_positions if 0 in part.layers else 0
        return rows * self._config.hidden_size + sum(self._layers[index].parameters(part) for index in part.layers)

    def load_weights(self, load: Loader) -> None:
        config, hidden, self._place = self._config, self._config.hidden_size, load.place
        if 0 in load.part.layers:
            rows = {"word": config.vocab_size, "token_type": config.segments, "position": config.table_positions}
            self._tables = [load.table(f"embeddings.{name}_embeddings", count, hidden) for name, count in rows.items()]
            self._embedding_norm.load_weights(load)
        for index in load.part.layers:
            self._layers[index].load_weights(load)
        if config.product == "scores":
            is_bert = config.padding_id is None
            dense, out = ("pooler.dense", "classifier") if is_bert else ("classifier.dense", "classifier.out_proj")
            self._pooler = load.matrix([dense], hidden, [(hidden, range(hidden))], has_bias=True)
            self._scorer = load.matrix([out], hidden, [(1, range(1))], has_bias=True)

    def embed_inputs(self, spans: Sequence[TokenSpan], into: Any) -> None:
        """Adds word, segment and position in that order. Each is one IEEE addition, with the same bits anywhere."""
        indices = self._place(np.concatenate([self._table_rows(span) for span in spans], axis=1))
        words, segments, positions = (table(rows) for table, rows in zip(self._tables, indices, strict=True))
        into[: indices.shape[1]].copy_(words).add_(segments).add_(positions)

    def forward(self, ctx: ForwardContext) -> Rows:
        x, last = ctx.read_input(), len(self._layers) - 1
        if 0 in ctx.part.layers:
            x = ctx.section("embedding", self._embedding_norm.forward(ctx, x))
        for index in ctx.part.layers:
            x = self._layers[index].forward(ctx, x, f"layers.{index}", cache_layer=0, is_last=index == last)
        if last not in ctx.part.layers:
            return x
        if self._config.product == "scores":
            x = ctx.ops.linear(ctx.ops.activated_linear(x, self._pooler, "tanh"), self._scorer)
        return ctx.section("output", x)

    def _table_rows(self, span: TokenSpan) -> np.ndarray:
        tokens, positions = np.array(span.tokens, np.int64), np.arange(len(span.tokens))
        segments = np.zeros_like(tokens)
        if span.second_segment and self._config.segments > 1:
            segments[span.second_segment :] = 1
        if (padding := self._config.padding_id) is not None:
            positions = padding + np.where(tokens == padding, 0, np.cumsum(tokens != padding))
        return np.stack([tokens, segments, positions])


def _layer(config: BertConfig, index: int) -> Layer:
    qkv = "attention.self.query", "attention.self.key", "attention.self.value"
    attention = Attention(config, index, qkv, "attention.output.dense", sees="source")
    mlp = MLP(config, ("intermediate.dense",), "output.dense")
    return Layer(
        f"encoder.layer.{index}.",
        mixer=Residual(attention, post_norm=LayerNorm(config, "attention.output.LayerNorm")),
        mlp=Residual(mlp, post_norm=LayerNorm(config, "output.LayerNorm")),
    )


FAMILIES = [
    Family(prefix + task, model_type, read_config, Bert, _NAMES, product=product)
    for prefix, model_type in (("Bert", "bert"), ("Roberta", "roberta"), ("XLMRoberta", "xlm-roberta"))
    for task, product in _TASKS.items()
]
