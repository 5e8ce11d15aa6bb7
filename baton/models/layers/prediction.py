"""A checkpoint's own layer for multi-token prediction, as DeepSeek-V3's report (2024) describes it."""

from dataclasses import dataclass

from baton.models.config import ModelConfig
from baton.models.interface import ForwardContext, Loader, Rows
from baton.models.layers.layer import Layer
from baton.models.layers.norms import RMSNorm


@dataclass
class PredictionLayer:
    """Guesses the token after next, from a token's embedding and the model's final hidden state before that token."""

    config: ModelConfig
    layer: Layer
    joining: str  # the matrix that makes one vector of the two
    token_norm: RMSNorm
    state_norm: RMSNorm
    final_norm: RMSNorm

    @property
    def parameters(self) -> int:
        return self.layer.parameters(self.config.whole_shard) + 2 * self.config.hidden_size**2

    def load_weights(self, load: Loader) -> None:
        hidden = self.config.hidden_size
        self._joining = load.matrix([self.joining], 2 * hidden, [(hidden, range(hidden))])
        for module in (self.layer, self.token_norm, self.state_norm, self.final_norm):
            module.load_weights(load)

    def forward(self, ctx: ForwardContext, embedded: Rows, states: Rows) -> Rows:
        """Returns the LM head's input for each row that needs logits. `states` have passed `state_norm`."""
        x = ctx.ops.linear(ctx.ops.join_columns(self.token_norm.forward(ctx, embedded), states), self._joining)
        return self.final_norm.forward(ctx, self.layer.forward(ctx, x, "", 0, is_last=True))


def after_last_layer(config: ModelConfig, layer: Layer) -> PredictionLayer:
    """Returns one that is stored as one more of the model's layers."""
    norms = (RMSNorm(config, layer.prefix + name) for name in ("enorm", "hnorm", "shared_head.norm"))
    return PredictionLayer(config, layer, f"{layer.prefix}eh_proj", *norms)
