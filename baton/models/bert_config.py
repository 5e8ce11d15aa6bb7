"""The config of a BERT or RoBERTa encoder."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from baton.errors import SetupError
from baton.kv_cache.layout import KVLayout
from baton.models.families import Family
from baton.models.sentence_files import Pooling, read_input_limit, read_pooling, read_score_squashing
from baton.models.shape import MAX_LAYERS, ModelConfig, Product, activation_of, dtype_of, positive, whole

_SCORER = "ForSequenceClassification"
ENCODERS = [
    Family(prefix + task, model_type)
    for prefix, model_type in (("Bert", "bert"), ("Roberta", "roberta"), ("XLMRoberta", "xlm-roberta"))
    for task in ("Model", "ForMaskedLM", _SCORER)
]


@dataclass(frozen=True, kw_only=True)
class BertConfig(ModelConfig):
    """`max_positions` is the longest input, which sentence-transformers' files may set below the position table's."""

    kind = "encoder"
    table_positions: int
    segments: int
    padding_id: int | None  # RoBERTa counts positions from just after it
    pooling: Pooling | None  # None for a cross-encoder, whose pass ends in one score
    squashes_scores: bool

    @property
    def parameters(self) -> int:
        layer = 4 * self.hidden_size + 2 * self.intermediate_size
        return self.hidden_size * (self.layers * layer + self.vocab_size + self.table_positions)

    @property
    def product(self) -> Product:
        return "embeddings" if self.pooling else "scores"

    @property
    def output_width(self) -> int:
        return self.hidden_size if self.pooling else 1

    def kv_layout(self, tokens_per_block: int, dtype: str) -> KVLayout:
        return replace(super().kv_layout(tokens_per_block, dtype), specs=())


def parse_bert_config(family: Family, raw: dict[str, Any], folder: Path) -> BertConfig:
    path = folder / "config.json"

    def size(key: str, default: int | None = None, least: int = 1, most: float = math.inf) -> int:
        return whole(path, key, default if raw.get(key) is None else raw[key], least, most)

    if (positions := raw.get("position_embedding_type") or "absolute") != "absolute":
        raise SetupError(f"{path}: position_embedding_type {positions!r} is not supported; supported: absolute")
    if raw.get("is_decoder"):
        raise SetupError(f"{path}: is_decoder is not supported for {family.architecture}")
    is_scorer, labels = family.architecture.endswith(_SCORER), raw.get("id2label")
    if is_scorer and (count := len(labels) if isinstance(labels, dict) else raw.get("num_labels", 2)) != 1:
        raise SetupError(f"{path}: a classifier with {count} labels is not supported; a cross-encoder has one")
    hidden_size, heads = size("hidden_size"), size("num_attention_heads")
    if hidden_size % heads:
        raise SetupError(f"{path}: num_attention_heads must divide hidden_size")
    padding_id = None if family.model_type == "bert" else size("pad_token_id", 1, least=0)
    first_position = 0 if padding_id is None else padding_id + 1
    table_positions = size("max_position_embeddings", 512, least=first_position + 1)
    curves: dict[str, Any] = {"gelu": "gelu", "gelu_new": "gelu_new", "gelu_pytorch_tanh": "gelu_new", "relu": "relu"}
    return BertConfig(
        family=family,
        vocab_size=size("vocab_size"),
        hidden_size=hidden_size,
        intermediate_size=size("intermediate_size"),
        layers=size("num_hidden_layers", most=MAX_LAYERS),
        heads=heads,
        kv_heads=heads,
        head_dim=hidden_size // heads,
        max_positions=read_input_limit(folder, table_positions - first_position),
        norm_eps=positive(path, "layer_norm_eps", raw.get("layer_norm_eps", 1e-12)),
        activation=activation_of(path, raw.get("hidden_act", "gelu"), curves),
        attention_scale=1 / math.sqrt(hidden_size // heads),
        dtype=dtype_of(raw, folder),
        table_positions=table_positions,
        segments=size("type_vocab_size", 2),
        padding_id=padding_id,
        pooling=None if is_scorer else read_pooling(folder),
        squashes_scores=is_scorer and read_score_squashing(raw, folder),
    )
