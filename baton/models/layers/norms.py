from dataclasses import dataclass

from baton.models.config import ModelConfig
from baton.models.interface import ForwardContext, Loader, Ops, Rows


@dataclass
class RMSNorm:
    config: ModelConfig
    module: str
    gain_offset: float = 0.0  # added to the stored gain
    gain_scale: float = 1.0
    key: str = "weight"  # the last part of the gain's name

    def load_weights(self, load: Loader, prefix: str = "") -> None:
        stored = load.vector(f"{prefix}{self.module}.{self.key}", self.config.hidden_size)
        self._gain = (stored + self.gain_offset) * self.gain_scale

    def forward(self, ctx: ForwardContext, x: Rows, residual: Rows | None = None) -> Rows:
        return self.apply(ctx.ops, x, residual)

    def apply(self, ops: Ops, x: Rows, residual: Rows | None = None) -> Rows:
        return ops.rms_norm(x, self._gain, self.config.norm_eps, residual=residual)


@dataclass
class LayerNorm:
    config: ModelConfig
    module: str

    def load_weights(self, load: Loader, prefix: str = "") -> None:
        names = f"{prefix}{self.module}.weight", f"{prefix}{self.module}.bias"
        self._gain, self._bias = (load.vector(name, self.config.hidden_size) for name in names)

    def forward(self, ctx: ForwardContext, x: Rows) -> Rows:
        return ctx.ops.layer_norm(x, self._gain, self._bias, self.config.norm_eps)


@dataclass
class Scalar:
    """A learned factor."""

    name: str

    def load_weights(self, load: Loader, prefix: str = "") -> None:
        self._factor = load.scalar(prefix + self.name)

    def forward(self, ctx: ForwardContext, x: Rows) -> Rows:
        return ctx.ops.scale_and_add(x, self._factor)


Norm = RMSNorm | LayerNorm
