"""A model's layer: a mixer and an MLP, each with a residual connection and norms around it."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Generic, TypeVar

from baton.models.interface import ForwardContext, Loader, Mixer, Rows, Sublayer
from baton.models.layers.norms import Norm, RMSNorm, Scalar
from baton.models.layers.own_requests import OnOwnRequests
from baton.models.shard import ModelShard

S = TypeVar("S", bound=Sublayer, covariant=True)


@dataclass(frozen=True)
class Residual(Generic[S]):
    """post_norm(x + output_norm(sublayer(pre_norm(x)))), where any of the norms may be left out."""

    sublayer: S
    pre_norm: Norm | None = None
    output_norm: RMSNorm | None = None
    post_norm: Norm | None = None
    scale: float = 1.0  # of the sublayer's result, in place of an `output_norm`

    def load_weights(self, load: Loader, prefix: str) -> None:
        for module in (self.sublayer, self.pre_norm, self.output_norm, self.post_norm):
            if module:
                module.load_weights(load, prefix)

    def begin(self, ctx: ForwardContext, x: Rows) -> Rows:
        return self.sublayer.forward(ctx, self.pre_norm.forward(ctx, x) if self.pre_norm else x)

    def forward(self, ctx: ForwardContext, x: Rows, keeps_only_logit_rows: bool = False) -> Rows:
        inner = self.begin(ctx, x)
        if keeps_only_logit_rows:
            x, inner = ctx.ops.keep_logit_rows(x), ctx.ops.keep_logit_rows(inner)
        if self.output_norm:
            x = self.output_norm.forward(ctx, self.sublayer.project(ctx, inner, None), residual=x)
        elif self.scale != 1:
            x = ctx.ops.scale_and_add(self.sublayer.project(ctx, inner, None), self.scale, x)
        else:
            x = self.sublayer.project(ctx, inner, x)
        return self.post_norm.forward(ctx, x) if self.post_norm else x


@dataclass(frozen=True)
class Layer:
    prefix: str  # of its tensors' names, such as "model.layers.0."
    mixer: Residual[Mixer]
    mlp: Residual[Sublayer]
    cross_attention: Residual[Any] | None = None  # runs between the two
    last_block: Residual[Any] | None = None  # runs after the MLP
    output_scale: Scalar | None = None

    @cached_property
    def _blocks(self) -> list[Residual[Sublayer]]:
        return [block for block in (self.mixer, self.cross_attention, self.mlp, self.last_block) if block]

    def _blocks_of(self, part: ModelShard) -> list[Residual[Sublayer]]:
        mixer, *others = self._blocks
        return [replace(mixer, sublayer=OnOwnRequests(self.mixer.sublayer)) if part.own_mixers else mixer, *others]

    def parameters(self, part: ModelShard) -> int:
        return sum(block.sublayer.parameters(part) for block in self._blocks_of(part))

    def load_weights(self, load: Loader) -> None:
        for module in (*self._blocks_of(load.part), self.output_scale):
            if module:
                module.load_weights(load, self.prefix)

    def forward(self, ctx: ForwardContext, x: Rows, name: str, cache_layer: int, is_last: bool = False) -> Rows:
        """Runs the layer. The last layer finishes only the rows that need logits, once all have written their KV."""
        ctx.layer_name, ctx.cache_layer = name, cache_layer
        blocks = self._blocks_of(ctx.part)
        last_mixer = self.cross_attention or blocks[0]
        for block in blocks:
            x = block.forward(ctx, x, keeps_only_logit_rows=is_last and block is last_mixer)
        return ctx.section(name, self.output_scale.forward(ctx, x) if self.output_scale else x)

    def tensor_names(self, name: str) -> list[str]:
        return [*(f"{name}.{inner}" for block in self._blocks for inner in block.sublayer.tensor_names), name]


def stack_tensor_names(layers: list[Layer], prefix: str = "") -> list[str]:
    """Returns the names of the activations of a stack of layers, from its embedding to its output."""
    inner = [name for index, layer in enumerate(layers) for name in layer.tensor_names(f"layers.{index}")]
    return [prefix + name for name in ("embedding", *inner, "output")]
