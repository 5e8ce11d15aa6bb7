"""Multi-head attention over the paged KV cache: self-attention, and cross-attention to an encoder's output."""

from dataclasses import dataclass, replace

from baton.kv_cache.spec import attention_spec
from baton.models.config import ModelConfig
from baton.models.interface import ForwardContext, Loader, MaskType, Mixer, Rows
from baton.models.shard import ModelShard
from baton.models.weights.segments import HeadRows


@dataclass
class RelativeBias:
    """A learned bias on attention scores, by the bucket of the distance from a query to a key."""

    module: str
    heads: int
    buckets: int
    reach: int  # tokens further apart than this share one bias
    sees_ahead: bool

    def load_weights(self, load: Loader) -> None:
        stored = load.read(f"{self.module}.weight", self.buckets, self.heads).float()
        by_distance = stored[relative_buckets(self.buckets, self.reach, self.sees_ahead)]
        self.table = load.place(by_distance.T[list(load.part.heads)].contiguous())


def relative_buckets(buckets: int, reach: int, sees_ahead: bool) -> list[int]:
    """Returns the bucket of each key from `reach` before its query to `reach` after it.

    Whole numbers stand in for the usual logarithms, which may round differently between machines.
    """
    count = buckets // 2 if sees_ahead else buckets
    exact, behind = count // 2, []
    wide, bucket = count - exact, 0
    for distance in range(reach + 1):
        while bucket < wide - 1 and distance**wide * exact ** (bucket + 1) >= reach ** (bucket + 1) * exact**wide:
            bucket += 1
        behind.append(distance if distance < exact else exact + bucket)
    return [*reversed(behind), *(count + bucket if sees_ahead else 0 for bucket in behind[1:])]


@dataclass
class Attention(Mixer):
    """Grouped-query self-attention. For a layer with a head size of its own, pass `replace(config, head_dim=...)`."""

    config: ModelConfig
    index: int  # the layer's number, by which the config gives it a window and a RoPE
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")  # one name is a fused matrix
    out: str = "self_attn.o_proj"
    qk_norms: tuple[str, str] | None = None  # RMS norms of each query head and each key head, before RoPE
    qk_gain_offset: float = 0.0
    norms_values: bool = False  # with `qk_norms`: each value head too, without a gain
    sinks: str = ""  # the name of a score for each head that joins the softmax, if the family has that
    sees: MaskType = "earlier"
    bias: RelativeBias | None = None  # shared with other layers, so the model loads it
    input_size: int | None = None  # None is the hidden size
    tensor_names = ("qkv", "attention")

    def __post_init__(self) -> None:
        config = self.config
        is_sliding = self.index in config.sliding_layers
        self.cache_spec = attention_spec(config.kv_heads, config.head_dim, config.window if is_sliding else 0)
        self._rope = config.sliding_rope if is_sliding else config.rope
        self._inputs = self.input_size or config.hidden_size

    def _kv_heads(self, part: ModelShard) -> int:
        """Returns how many key heads this rank computes."""
        return len(part.kv_heads(self.config.kv_heads))

    def parameters(self, part: ModelShard) -> int:
        qkv = self._inputs * (len(part.heads) + 2 * self._kv_heads(part))
        return (qkv + len(part.hidden) * self.config.heads) * self.config.head_dim

    def load_weights(self, load: Loader, prefix: str) -> None:
        config, part = self.config, load.part
        self._load_qkv(load, [prefix + name for name in self.qkv])
        outputs = [(config.hidden_size, part.hidden)]
        self._out = load.matrix([prefix + self.out], config.heads * config.head_dim, outputs, config.attention_out_bias)
        self._rotary = load.rotary(self._rope, config.head_dim)
        if config.vision and config.vision.rope_axes:
            self._rotary = replace(self._rotary, axes=load.place(config.vision.rope_axes))
        self._sinks = None
        if self.sinks:
            self._sinks = load.vector(prefix + self.sinks, config.heads)[part.heads.start : part.heads.stop].clone()
        if self.qk_norms:
            self._load_head_gains(load, *(f"{prefix}{name}.weight" for name in self.qk_norms))

    def _load_head_gains(self, load: Loader, of_queries: str, of_keys: str) -> None:
        heads, keys, dim = len(load.part.heads), self._kv_heads(load.part), self.config.head_dim
        gain = load.vector(of_queries, dim) + self.qk_gain_offset
        self._head_gains = gain.repeat(heads + keys * (2 if self.norms_values else 1), 1)
        if keys:
            self._head_gains[heads : heads + keys] = load.vector(of_keys, dim) + self.qk_gain_offset
            self._head_gains[heads + keys :] = 1

    def forward(self, ctx: ForwardContext, x: Rows) -> Rows:
        qkv = ctx.named("qkv", ctx.ops.linear(x, self._qkv))
        if self.qk_norms:
            qkv = ctx.ops.norm_heads(qkv, self._head_gains, self.config.norm_eps)
        return ctx.named("attention", self._attend(ctx, self._rotate(ctx, qkv)))

    def project(self, ctx: ForwardContext, x: Rows, residual: Rows | None) -> Rows:
        return ctx.project(ctx.all_gather(x, lambda part: len(part.heads) * self.config.head_dim), self._out, residual)

    def _load_qkv(self, load: Loader, modules: list[str]) -> None:
        config = self.config
        queries, keys = (config.heads, load.part.heads), (config.kv_heads, load.part.kv_heads(config.kv_heads))
        self._qkv = load.matrix(modules, self._inputs, [queries, keys, keys], config.qkv_bias, unit=config.head_dim)

    def _rotate(self, ctx: ForwardContext, qkv: Rows) -> Rows:
        return ctx.ops.rope_and_store(qkv, self._rotary, ctx.cache, ctx.cache_layer)

    def _attend(self, ctx: ForwardContext, queries: Rows) -> Rows:
        scale, bias = self.config.attention_scale, self.bias.table if self.bias else None
        return ctx.ops.attend(queries, ctx.cache, ctx.cache_layer, scale, self.sees, bias, self._sinks)


class GatedAttention(Attention):
    """Attention whose output passes a sigmoid gate. In the queries' matrix, each head's gate follows its query."""

    def parameters(self, part: ModelShard) -> int:
        return super().parameters(part) + self._inputs * len(part.heads) * self.config.head_dim

    def forward(self, ctx: ForwardContext, x: Rows) -> Rows:
        return ctx.ops.gate(ctx.ops.linear(x, self._gate), super().forward(ctx, x), "sigmoid")

    def _load_qkv(self, load: Loader, modules: list[str]) -> None:
        config, part, head = self.config, load.part, (1, self.config.head_dim)
        queries, gates = HeadRows.stacked(modules[0], head, head, groups=config.heads)
        kv = [HeadRows.stacked(module, head, groups=config.kv_heads)[0] for module in modules[1:]]
        own = [queries.of(part.heads), *(each.of(part.kv_heads(config.kv_heads)) for each in kv)]
        self._qkv = load.segments(own, self._inputs, config.qkv_bias)
        self._gate = load.segments([gates.of(part.heads)], self._inputs, config.qkv_bias)


class SharedKVAttention(Attention):
    """Attention that has only queries of its own, and reads the keys and values that an earlier layer has stored."""

    def _kv_heads(self, part: ModelShard) -> int:
        return 0

    def _load_qkv(self, load: Loader, modules: list[str]) -> None:
        config, queries = self.config, (self.config.heads, load.part.heads)
        self._qkv = load.matrix(modules[:1], self._inputs, [queries], config.qkv_bias, unit=config.head_dim)

    def _rotate(self, ctx: ForwardContext, qkv: Rows) -> Rows:
        return ctx.ops.rope(qkv, self._rotary, ctx.cache, ctx.cache_layer)


@dataclass
class CrossAttention(Attention):
    """Attention to an encoder's output, whose KV lies at the source's positions in the layer's own cache."""

    sees: MaskType = "source"
    tensor_names = ("cross_kv", "cross_attention")

    def store(self, ctx: ForwardContext, encoded: Rows) -> None:
        """Writes the keys and values of the encoder's output to the cache."""
        kv = ctx.named("cross_kv", ctx.ops.linear(encoded, self._kv))
        ctx.ops.rope_and_store(kv, self._rotary, ctx.cache, ctx.cache_layer)

    def forward(self, ctx: ForwardContext, x: Rows) -> Rows:
        return ctx.named("cross_attention", self._attend(ctx, ctx.ops.linear(x, self._q)))

    def _load_qkv(self, load: Loader, modules: list[str]) -> None:
        config = self.config
        queries, keys = (config.heads, load.part.heads), (config.kv_heads, load.part.kv_heads(config.kv_heads))
        self._q = load.matrix(modules[:1], self._inputs, [queries], config.qkv_bias, unit=config.head_dim)
        self._kv = load.matrix(modules[1:], self._inputs, [keys, keys], config.qkv_bias, unit=config.head_dim)
