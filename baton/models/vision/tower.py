"""A vision transformer, as stages that can each run any of a crop's tokens.

A stage ends by storing its rows' keys and values for the next. So a crop can be encoded in slices of any size, with
the same bits, as long as each stage is finished before the next begins. Rows are patches, a token's after each other.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from baton.kv_cache.spec import CacheSpec
from baton.models.config import ModelConfig
from baton.models.interface import ForwardContext, Loader, Rows
from baton.models.layers.mlp import MLP
from baton.models.layers.norms import LayerNorm
from baton.models.vision_config import VisionConfig
from baton.models.weights.segments import Segment

CACHE_LAYERS = 2  # a stage reads one while it fills the other


class BlockNames(NamedTuple):
    prefix: str  # with {} for the layer's number
    norms: tuple[str, str]
    qkv: tuple[str, ...]  # one name is a fused matrix
    out: str
    mlp: tuple[str, str]


@dataclass
class _Block:
    config: ModelConfig
    names: BlockNames
    index: int

    def load_weights(self, load: Loader, rotary: Any) -> None:
        config, names, hidden = self.config, self.names, self.config.hidden_size
        prefix, self._rotary = names.prefix.format(self.index), rotary
        self._norms, self._mlp = (
            [LayerNorm(config, name) for name in names.norms],
            MLP(config, names.mlp[:1], names.mlp[1]),
        )
        for norm in self._norms:
            norm.load_weights(load, prefix)
        self._mlp.load_weights(load, prefix)
        if len(names.qkv) == 1:
            thirds = [range(at * hidden, (at + 1) * hidden) for at in range(3)]
            query, *kv = (Segment(prefix + names.qkv[0], 3 * hidden, [rows], hidden) for rows in thirds)
        else:
            query, *kv = (Segment(prefix + name, hidden, [range(hidden)], hidden) for name in names.qkv)
        self._query, self._kv = load.segments([query], hidden, True), load.segments(kv, hidden, True)
        self._out = load.matrix([prefix + names.out], hidden, [(hidden, range(hidden))], True)

    def store(self, ctx: ForwardContext, x: Rows) -> None:
        kv = ctx.ops.linear(self._norms[0].forward(ctx, x), self._kv)
        ctx.ops.rope_and_store(kv, self._rotary, ctx.cache, self.index % CACHE_LAYERS)

    def forward(self, ctx: ForwardContext, x: Rows) -> Rows:
        ops, layer = ctx.ops, self.index % CACHE_LAYERS
        queries = ops.linear(self._norms[0].forward(ctx, x), self._query)
        if self._rotary.axes is not None:
            queries = ops.rope(queries, self._rotary, ctx.cache, layer)
        mixed = ops.attend(queries, ctx.cache, layer, self.config.attention_scale, "source")
        x = ops.linear(mixed, self._out, residual=x)
        return self._mlp.project(ctx, self._mlp.forward(ctx, self._norms[1].forward(ctx, x)), x)


class Tower(ABC):
    """A subclass has its family's tensor names, positions and projector."""

    names: BlockNames
    final_norm_name: str
    patch_module: str

    def __init__(self, model: ModelConfig, vision: VisionConfig) -> None:
        head_dim = vision.hidden_size // vision.heads
        self.vision = vision
        self.config = ModelConfig(  # for the layers that it shares with language models
            family=model.family,
            vocab_size=0,
            hidden_size=vision.hidden_size,
            intermediate_size=vision.intermediate_size,
            layers=vision.layers,
            heads=vision.heads,
            kv_heads=vision.heads,
            head_dim=head_dim,
            max_positions=vision.most_tokens * vision.token_patches,
            norm_eps=vision.norm_eps,
            activation=vision.activation,
            attention_scale=head_dim**-0.5,
            mlp_bias=True,
            dtype=model.dtype,
        )
        self.cache_specs = (CacheSpec(vision.heads, head_dim),) * CACHE_LAYERS
        self._blocks = [_Block(self.config, self.names, index) for index in range(vision.layers)]
        self._final_norm = LayerNorm(self.config, self.final_norm_name)

    @property
    @abstractmethod
    def patch_shape(self) -> tuple[int, ...]:
        """The patch embedding's inputs, as its convolution has them. Any frames come after the channels."""

    @property
    def merged_size(self) -> int:
        return self.vision.token_patches * self.vision.hidden_size

    @abstractmethod
    def load_ends(self, load: Loader) -> None:
        """Loads the position embeddings and the projector."""

    @abstractmethod
    def position_rows(self, rows: np.ndarray, columns: np.ndarray, grid: tuple[int, int]) -> np.ndarray:
        """Returns the position embeddings of these patches, in a crop that has `grid` rows and columns of them."""

    def merged(self, patches: Any) -> Any:
        """Turns a tensor of [tokens, patches of a token, hidden] into the projector's input."""
        return patches.flatten(1)

    @abstractmethod
    def project(self, ctx: ForwardContext, x: Rows) -> Rows: ...

    def rotary(self, load: Loader) -> Any:
        return load.rotary(None, self.config.head_dim)

    def load_weights(self, load: Loader) -> None:
        hidden, rotary = self.vision.hidden_size, self.rotary(load)
        weight = load.read(f"{self.patch_module}.weight", hidden, *self.patch_shape).flatten(1)
        self._patches = load.kernels.pack(weight, load.read(f"{self.patch_module}.bias", hidden))
        for block in self._blocks:
            block.load_weights(load, rotary)
        self._final_norm.load_weights(load)
        self.load_ends(load)

    def embed(self, ctx: ForwardContext, pixels: Rows, positions: Rows) -> Rows:
        self._blocks[0].store(ctx, x := ctx.ops.linear(pixels, self._patches, residual=positions))
        return x

    def layer(self, index: int, ctx: ForwardContext, x: Rows) -> Rows:
        x = self._blocks[index].forward(ctx, x)
        if index + 1 == len(self._blocks):
            return self._final_norm.forward(ctx, x)
        self._blocks[index + 1].store(ctx, x)
        return x
