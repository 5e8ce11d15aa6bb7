"""Multi-head latent attention (DeepSeek-AI 2024), which caches one short vector for each token.

Prefill and decode both use the absorbed form: each head's key matrix is applied to its query, and its value matrix to
its result. The expanded form would round differently.
"""

from dataclasses import dataclass
from typing import Any

from baton.kv_cache.spec import LatentSpec
from baton.models.config import ModelConfig
from baton.models.interface import ForwardContext, Loader, Mixer, Rows
from baton.models.shard import ModelShard

_NORM_EPS = 1e-6  # of the two low-rank steps, whatever the model's other norms use


@dataclass(frozen=True)
class LatentSizes:
    query_rank: int  # 0 where the queries have no low-rank step
    rank: int
    plain_dim: int  # the part of a query or key head that RoPE does not turn
    rope_dim: int
    value_dim: int
    interleaves_rope: bool


@dataclass
class LatentAttention(Mixer):
    """Ranks divide the heads. Each computes and stores the whole latent."""

    config: ModelConfig
    sizes: LatentSizes
    tensor_names = ("latent", "attention")

    def __post_init__(self) -> None:
        self.cache_spec = LatentSpec(1, self.sizes.rank + self.sizes.rope_dim, value_dim=self.sizes.rank)

    def parameters(self, part: ModelShard) -> int:
        config, sizes = self.config, self.sizes
        queries = (sizes.query_rank or config.hidden_size) * config.head_dim
        by_head = queries + sizes.rank * (sizes.plain_dim + sizes.value_dim)
        shared = config.hidden_size * (sizes.query_rank + sizes.rank + sizes.rope_dim)
        return shared + len(part.heads) * by_head + len(part.hidden) * config.heads * sizes.value_dim

    def load_weights(self, load: Loader, prefix: str) -> None:
        config, sizes, name, hidden = self.config, self.sizes, f"{prefix}self_attn.", self.config.hidden_size
        if rank := sizes.query_rank:
            self._query_down = load.matrix([f"{name}q_a_proj"], hidden, [(rank, range(rank))])
            self._query_gain = load.vector(f"{name}q_a_layernorm.weight", rank)
        queries = name + ("q_b_proj" if rank else "q_proj")
        self._queries = load.matrix([queries], rank or hidden, [(config.heads, load.part.heads)], unit=config.head_dim)
        width = self.cache_spec.head_dim
        self._down = load.matrix([f"{name}kv_a_proj_with_mqa"], hidden, [(width, range(width))])
        self._gain = load.vector(f"{name}kv_a_layernorm.weight", sizes.rank)
        self._keys, self._values = map(load.by_head, self._read_heads(load, name))
        self._out = load.matrix([f"{name}o_proj"], config.heads * sizes.value_dim, [(hidden, load.part.hidden)])
        self._rotary = load.rotary(config.rope, sizes.rope_dim)

    def _read_heads(self, load: Loader, name: str) -> tuple[Any, Any]:
        """Returns each head's matrix from its query to the latent, and its matrix from the latent to its value."""
        sizes, heads = self.sizes, self.config.heads

        def read(module: str, outputs: int, inputs: int) -> Any:
            return load.read(f"{name}{module}.weight", heads * outputs, inputs).unflatten(0, (heads, -1))

        if load.has_module(f"{name}k_b_proj"):  # as a GGUF file has them
            return read("k_b_proj", sizes.rank, sizes.plain_dim), read("v_b_proj", sizes.value_dim, sizes.rank)
        both = read("kv_b_proj", sizes.plain_dim + sizes.value_dim, sizes.rank)
        return both[:, : sizes.plain_dim].mT, both[:, sizes.plain_dim :]

    def forward(self, ctx: ForwardContext, x: Rows) -> Rows:
        ops, sizes, cache = ctx.ops, self.sizes, (ctx.cache, ctx.cache_layer)
        down = ctx.named("latent", ops.linear(x, self._down))
        latent = ops.rms_norm(ops.take_columns(down, range(sizes.rank)), self._gain, _NORM_EPS)
        key = ops.take_columns(down, range(sizes.rank, sizes.rank + sizes.rope_dim))
        if sizes.query_rank:
            x = ops.rms_norm(ops.linear(x, self._query_down), self._query_gain, _NORM_EPS)
        queries = ops.linear(x, self._queries)
        absorbed = ops.linear_by_head(queries, self._keys)
        joined = ops.rope_and_store_latent(queries, absorbed, latent, key, self._rotary, *cache, sizes.interleaves_rope)
        attended = ops.attend(joined, *cache, self.config.attention_scale)
        return ctx.named("attention", ops.linear_by_head(attended, self._values))

    def project(self, ctx: ForwardContext, x: Rows, residual: Rows | None) -> Rows:
        return ctx.project(ctx.all_gather(x, lambda part: len(part.heads) * self.sizes.value_dim), self._out, residual)
