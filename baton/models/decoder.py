"""A decoder-only model: a token embedding, the layers that a family chooses, a final norm and the LM head."""

from dataclasses import dataclass
from typing import Any

from baton.models.config import ModelConfig
from baton.models.interface import ForwardContext, Loader, Model, Rows
from baton.models.layers.layer import Layer, stack_tensor_names
from baton.models.layers.norms import Norm
from baton.models.layers.per_layer_inputs import PerLayerInputs
from baton.models.layers.prediction import PredictionLayer
from baton.models.shard import ModelShard


@dataclass
class Decoder(Model):
    config: ModelConfig
    layers: list[Layer]
    final_norm: Norm
    embedding_name: str = "model.embed_tokens"
    head_name: str = "lm_head"
    embedding_scale: float = 1.0
    per_layer_inputs: PerLayerInputs | None = None
    logit_cap: float = 0.0  # if not 0, the logits are cap * tanh(logits / cap)
    prediction: PredictionLayer | None = None  # only a drafter loads it

    def __post_init__(self) -> None:
        with_own_kv = self.layers[: len(self.layers) - len(self.config.kv_sources)]
        self.cache_specs = tuple(layer.mixer.sublayer.cache_spec for layer in with_own_kv)
        self.tensor_names = stack_tensor_names(self.layers)

    def parameters(self, part: ModelShard) -> int:
        count = sum(self.layers[index].parameters(part) for index in part.layers)
        if self._holds_embedding(part):
            count += self.config.vocab_size * len(part.hidden)
        if self._is_last_stage(part) and not self._head_is_embedding(part):
            count += len(part.vocabulary) * self.config.hidden_size
        return count + (self.per_layer_inputs.parameters(part) if self.per_layer_inputs else 0)

    def load_weights(self, load: Loader) -> None:
        config, part = self.config, load.part
        # The two largest matrices come first, since each is in memory twice while it is packed.
        if self._holds_embedding(part):
            self.embedding = load.embedding(self.embedding_name, config.vocab_size, config.hidden_size)
        if self._head_is_embedding(part):
            self.head = self.embedding
        elif self._is_last_stage(part):
            self.head = self.load_head(load)
        if self.per_layer_inputs:
            self.per_layer_inputs.load_weights(load)
        for index in part.layers:
            self.layers[index].load_weights(load)
        self.final_norm.load_weights(load)

    def load_head(self, load: Loader) -> Any:
        config = self.config
        name = self.embedding_name if config.tied_embeddings else self.head_name
        return load.matrix([name], config.hidden_size, [(config.vocab_size, load.part.vocabulary)], is_table=True)

    def embed(self, ctx: ForwardContext) -> Rows:
        return ctx.embed(self.embedding, self.embedding_scale)

    def forward(self, ctx: ForwardContext) -> Rows:
        embedded = self.embed(ctx) if self._holds_embedding(ctx.part) else None
        if self.per_layer_inputs:
            ctx.layer_inputs = self.per_layer_inputs.forward(ctx, embedded)
        x = ctx.section("embedding", embedded) if 0 in ctx.part.layers else ctx.read_input()
        end = len(self.layers)  # a tap there gets the LM head's input, for every row
        for index in ctx.part.layers:
            ctx.tap(index, x)
            cache_layer, is_last = self.config.kv_sources.get(index, index), index == end - 1 and end not in ctx.taps
            x = self.layers[index].forward(ctx, x, f"layers.{index}", cache_layer, is_last)
        if not self._is_last_stage(ctx.part):
            return x
        ctx.tap(end, x := self.final_norm.forward(ctx, x))
        logits = ctx.ops.linear(ctx.ops.keep_logit_rows(x) if end in ctx.taps else x, self.head)
        return ctx.section("output", ctx.ops.soft_cap(logits, self.logit_cap) if self.logit_cap else logits)

    def _holds_embedding(self, part: ModelShard) -> bool:
        return 0 in part.layers or bool(self.per_layer_inputs)

    def _is_last_stage(self, part: ModelShard) -> bool:
        return len(self.layers) - 1 in part.layers

    def _head_is_embedding(self, part: ModelShard) -> bool:
        # Ranks divide an embedding by columns and a head by rows, so only a whole model can hold them as one.
        return self.config.tied_embeddings and part == self.config.whole_shard
