"""Gemma's per-layer embeddings: a small vector for each token and layer, which gates a branch at the layer's end."""

import math
from dataclasses import dataclass

from baton.models.config import ModelConfig
from baton.models.interface import ForwardContext, Loader, Rows, Sublayer
from baton.models.shard import ModelShard


@dataclass
class PerLayerInputs:
    """Makes the vectors of a stage's layers, side by side, from a table and from the token's embedding."""

    config: ModelConfig
    size: int

    def _columns(self, part: ModelShard) -> range:
        stage = range(part.layers.start * self.size, part.layers.stop * self.size)
        own = part.columns(len(stage))
        return stage[own.start : own.stop]

    def parameters(self, part: ModelShard) -> int:
        return len(self._columns(part)) * (self.config.vocab_size + self.config.hidden_size)

    def load_weights(self, load: Loader) -> None:
        config, own = self.config, self._columns(load.part)
        width = config.layers * self.size
        self._table = load.embedding("model.embed_tokens_per_layer", config.vocab_size, width, own)
        self._projection = load.matrix(["model.per_layer_model_projection"], config.hidden_size, [(width, own)])
        gain = load.vector("model.per_layer_projection_norm.weight", self.size)
        self._gains = gain.repeat(len(load.part.layers), 1)

    def forward(self, ctx: ForwardContext, embedded: Rows) -> Rows:
        def gathered(x: Rows) -> Rows:
            return ctx.all_gather(x, lambda part: len(self._columns(part)))

        # The projection is scaled by hidden_size ** -0.5 before its norm, which is the same as a larger epsilon.
        eps = self.config.norm_eps * self.config.hidden_size
        projected = ctx.ops.norm_heads(gathered(ctx.ops.linear(embedded, self._projection)), self._gains, eps)
        looked_up = gathered(ctx.ops.embed(self._table, math.sqrt(self.size / 2), is_input=False))
        return ctx.ops.scale_and_add(projected, math.sqrt(0.5), looked_up)


@dataclass
class PerLayerGate(Sublayer):
    """projection(activation(gate(x)) * this layer's input). Every rank holds the whole gate, which is small."""

    config: ModelConfig
    index: int
    size: int
    tensor_names = ()

    def parameters(self, part: ModelShard) -> int:
        return self.size * (self.config.hidden_size + len(part.hidden))

    def load_weights(self, load: Loader, prefix: str) -> None:
        hidden = self.config.hidden_size
        self._gate = load.matrix([f"{prefix}per_layer_input_gate"], hidden, [(self.size, range(self.size))])
        self._projection = load.matrix([f"{prefix}per_layer_projection"], self.size, [(hidden, load.part.hidden)])

    def forward(self, ctx: ForwardContext, x: Rows) -> Rows:
        first = (self.index - ctx.part.layers.start) * self.size
        own = ctx.ops.take_columns(ctx.layer_inputs, range(first, first + self.size))
        if self.index == self.config.layers - 1:
            own = ctx.ops.keep_logit_rows(own)
        return ctx.ops.gate(ctx.ops.linear(x, self._gate), own, self.config.activation)

    def project(self, ctx: ForwardContext, x: Rows, residual: Rows | None) -> Rows:
        return ctx.project(x, self._projection, residual)
