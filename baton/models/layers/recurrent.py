"""The mixers that keep a fixed-size state in place of KV: the gated delta rule and Mamba-2."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from baton.models.config import ModelConfig
from baton.models.interface import ForwardContext, Loader, Mixer, Rows
from baton.models.shard import ModelShard
from baton.models.weights.segments import HeadRows


class Inputs(NamedTuple):
    """Where a layer's input projections are stored. Queries and keys have a head for each key head."""

    query: HeadRows
    key: HeadRows
    value: HeadRows
    step: HeadRows
    strength: HeadRows | None
    gate: HeadRows


@dataclass
class RecurrentMixer(Mixer):
    """A rank holds some value heads, and computes the queries and keys that those read."""

    config: ModelConfig
    module: str
    has_bias: bool = False  # the projections
    tensor_names = ("state_inputs", "state_output")

    def __post_init__(self) -> None:
        assert self.config.recurrent
        self._sizes = sizes = self.config.recurrent
        self.cache_spec = sizes.spec
        self._keys, self._values = sizes.key_heads * sizes.key_dim, sizes.value_heads * sizes.value_dim

    def parameters(self, part: ModelShard) -> int:
        sizes, heads = self._sizes, part.state_heads(self._sizes.value_heads)
        outputs = 2 * len(sizes.key_heads_of(heads)) * sizes.key_dim + 2 * len(heads) * (sizes.value_dim + 1)
        return outputs * self.config.hidden_size + len(part.hidden) * self._values

    def _load(self, load: Loader, name: str, inputs: Inputs, channels: Sequence[int], has_conv_bias: bool) -> None:
        """`channels` has the convolution's first channel for the queries, the keys and the values."""
        sizes, hidden = self._sizes, self.config.hidden_size
        heads = load.part.state_heads(sizes.value_heads)
        keys = sizes.key_heads_of(heads)
        gates = [each.of(heads) for each in (inputs.step, inputs.strength) if each]
        joined = [inputs.query.of(keys), inputs.key.of(keys), inputs.value.of(heads), *gates]
        self._in = load.segments(joined, hidden, self.has_bias)
        self._gate = load.segments([inputs.gate.of(heads)], hidden, self.has_bias)
        self._out = load.matrix([f"{name}.out_proj"], self._values, [(hidden, load.part.hidden)], self.has_bias)
        self._recurrence = load.recurrence(name, sizes, channels, has_conv_bias, bool(inputs.strength))

    def _recur(self, ctx: ForwardContext, x: Rows) -> Rows:
        inputs = ctx.named("state_inputs", ctx.ops.linear(x, self._in))
        return ctx.named("state_output", ctx.ops.recur(inputs, self._recurrence, ctx.cache, ctx.cache_layer))

    def _gather(self, ctx: ForwardContext, x: Rows) -> Rows:
        return ctx.all_gather(x, lambda part: len(part.state_heads(self._sizes.value_heads)) * self._sizes.value_dim)


@dataclass
class GatedDelta(RecurrentMixer):
    """Each head's output is normed and then gated."""

    def load_weights(self, load: Loader, prefix: str) -> None:
        name, sizes = prefix + self.module, self._sizes
        keys, values = (sizes.key_heads, sizes.key_dim), (sizes.value_heads, sizes.value_dim)
        query, key, value, gate = self._find(load, name, {"qkv": [keys, keys, values], "z": [values]})
        strength, step = self._find(load, name, dict.fromkeys("ba", ((sizes.value_heads, 1),)))
        inputs = Inputs(query, key, value, step, strength, gate)
        self._load(load, name, inputs, (0, self._keys, 2 * self._keys), has_conv_bias=False)
        heads = len(load.part.state_heads(sizes.value_heads))
        self._gains = load.vector(f"{name}.norm.weight", sizes.value_dim).repeat(heads, 1)

    def _find(self, load: Loader, name: str, parts: Mapping[str, Sequence[tuple[int, int]]]) -> list[HeadRows]:
        """Finds projections that have a matrix each, or lie in one: end to end, or with each key head's together."""
        every, groups = [part for own in parts.values() for part in own], self._sizes.key_heads
        if load.has_module(module := f"{name}.in_proj_{''.join(parts)}"):
            return HeadRows.stacked(module, *((heads // groups, width) for heads, width in every), groups=groups)
        if load.has_module(module := f"{name}.in_proj_{'_'.join(parts)}"):
            return HeadRows.stacked(module, *every)
        return [each for end, own in parts.items() for each in HeadRows.stacked(f"{name}.in_proj_{end}", *own)]

    def forward(self, ctx: ForwardContext, x: Rows) -> Rows:
        normed = ctx.ops.norm_heads(self._recur(ctx, x), self._gains, self.config.norm_eps)
        return ctx.ops.gate(ctx.ops.linear(x, self._gate), normed, "silu")

    def project(self, ctx: ForwardContext, x: Rows, residual: Rows | None) -> Rows:
        return ctx.project(self._gather(ctx, x), self._out, residual)


@dataclass
class Mamba2(RecurrentMixer):
    """Its C, B and x are the query, the key and the value. The output is gated, and then normed by groups of heads."""

    has_conv_bias: bool = True

    def load_weights(self, load: Loader, prefix: str) -> None:
        name, sizes = prefix + self.module, self._sizes
        keys, values = (sizes.key_heads, sizes.key_dim), (sizes.value_heads, sizes.value_dim)
        parts = values, values, keys, keys, (sizes.value_heads, 1)
        gate, value, key, query, step = HeadRows.stacked(f"{name}.in_proj", *parts)
        channels = self._values + self._keys, self._values, 0
        self._load(load, name, Inputs(query, key, value, step, None, gate), channels, self.has_conv_bias)
        self._gains = load.vector(f"{name}.norm.weight", self._values).view(sizes.key_heads, -1)

    def forward(self, ctx: ForwardContext, x: Rows) -> Rows:
        return ctx.ops.gate(ctx.ops.linear(x, self._gate), self._recur(ctx, x), "silu")

    def project(self, ctx: ForwardContext, x: Rows, residual: Rows | None) -> Rows:
        normed = ctx.ops.norm_heads(self._gather(ctx, x), self._gains, self.config.norm_eps)
        return ctx.project(normed, self._out, residual)
