from dataclasses import dataclass

from baton.kernels.activation import is_gated
from baton.models.config import ModelConfig
from baton.models.interface import ForwardContext, Loader, Rows, Sublayer
from baton.models.shard import ModelShard


@dataclass
class MLP(Sublayer):
    """down(activation(up(x))), or down(activation(gate(x)) * up(x)) if the config's activation is a gate."""

    config: ModelConfig
    up: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")  # or a `gate_up_proj`, if the checkpoint has that
    down: str = "mlp.down_proj"
    tensor_names = ("mlp",)

    @property
    def _up_matrices(self) -> int:
        return 2 if is_gated(self.config.activation) else 1

    def parameters(self, part: ModelShard) -> int:
        up = self._up_matrices * len(part.columns(self.config.intermediate_size)) * self.config.hidden_size
        return up + len(part.hidden) * self.config.intermediate_size

    def load_weights(self, load: Loader, prefix: str) -> None:
        hidden, inner, has_bias = self.config.hidden_size, self.config.intermediate_size, self.config.mlp_bias
        outputs = [(inner, load.part.columns(inner))] * self._up_matrices
        names, fused = [prefix + name for name in self.up], prefix + self.down.replace("down_proj", "gate_up_proj")
        names = [fused] if self.down.endswith("down_proj") and load.has_module(fused) else names
        self._up = load.matrix(names, hidden, outputs, has_bias, gated=len(outputs) > 1)
        self._down = load.matrix([prefix + self.down], inner, [(hidden, load.part.hidden)], has_bias)

    def forward(self, ctx: ForwardContext, x: Rows) -> Rows:
        return ctx.named("mlp", ctx.ops.activated_linear(x, self._up, self.config.activation))

    def project(self, ctx: ForwardContext, x: Rows, residual: Rows | None) -> Rows:
        whole = ctx.all_gather(x, lambda part: len(part.columns(self.config.intermediate_size)))
        return ctx.project(whole, self._down, residual)
