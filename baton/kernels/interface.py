"""What a kernel back end offers. Models are written once against `Ops`.

The contract of a production back end: a row's result depends on that row's tokens and the model's shapes
alone, never on its batch mates, the chunk it came in, the threads or the block size.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Literal, Protocol, TypeAlias

import numpy as np
import torch

from baton.kernels.activation import Activation
from baton.kernels.pool_memory import PoolMemory
from baton.kv_cache.layout import KVLayout

# Raise this with any change to the bits that a kernel returns. The golden hashes in the tests guard it.
NUMERICS_VERSION = 1

DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}

# The keys of a token: all up to its own, those of them that follow its span's source, or the whole source.
Sees = Literal["earlier", "target", "source"]
Matrix: TypeAlias = Any  # weights in the back end's own layout
Rows: TypeAlias = Any  # activations, one row a token, in the back end's own form
Move = Callable[[torch.Tensor, torch.Tensor], None]  # reads the first [rows, width], and fills the second
_OVERRUN_FLOATS = 64


def empty_logits(rows: int, width: int, device: torch.device) -> torch.Tensor:
    """Rows that `Kernels.sample` may read: a vector load can run past the last."""
    return torch.empty(rows * width + _OVERRUN_FLOATS, device=device)[: rows * width].view(rows, width)


@dataclass(slots=True)
class VirtualTokens:
    """The tokens of a span that bring their own embeddings. Their ids are not looked up."""

    offsets: list[int]  # in the span
    rows: torch.Tensor  # [offsets, hidden], fp32, contiguous, in host memory


@dataclass(slots=True)
class TokenSpan:
    """Consecutive tokens of one sequence: a prefill chunk, the single token of a decode, or a draft to verify."""

    tokens: Sequence[int]
    start: int  # position of the first token; the KV of all earlier ones is in the cache
    blocks: Sequence[int]  # the sequence's block table, covering these tokens too
    logit_rows: int  # how many of the last tokens need logits; of an encoder's input, the first ones
    virtual: VirtualTokens | None = None
    source: int = 0  # the sequence begins with this many tokens of an encoder's input
    second_segment: int = 0  # where a pair's second text begins, for a model that marks it

    @property
    def is_source(self) -> bool:
        """Its tokens all see each other, so it cannot be cut."""
        return self.start < self.source

    @property
    def logit_offsets(self) -> range:
        count = len(self.tokens)
        return range(self.logit_rows) if self.is_source else range(count - self.logit_rows, count)


@dataclass(frozen=True)
class KVCache:
    """The memory of the block pool."""

    layout: KVLayout
    data: torch.Tensor  # [blocks, block_elements]

    def of_layer(self, layer: int) -> torch.Tensor:
        """A view of one layer in every block, [blocks, kv_heads, 2, head_dim * tokens_per_block]."""
        size, heads = self.layout.layer_elements(layer), len(self.layout.heads_of(layer))
        return self.data.narrow(1, self.layout.place_of(layer)[1] * size, size).unflatten(1, (heads, 2, -1))


@dataclass(frozen=True)
class Rotary:
    cos: torch.Tensor  # [positions, head_dim / 2], fp32
    sin: torch.Tensor


@dataclass(slots=True)
class SampleSpec:
    """How to pick one token from one row of logits."""

    row: int
    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 keeps all
    top_p: float = 1.0
    noise_key: int = 0  # 64 bits that, with a token id, fix that token's noise
    logprobs: int | None = None  # None: no log-probabilities; n: the token's own and the n likeliest
    allowed: np.ndarray | None = None  # int32 words; bit i set where token i may be drawn
    processed: torch.Tensor | None = None  # a row of `copy_rows` to draw from; log-probabilities stay raw
    min_p: float = 0.0
    given: int | None = None  # nothing is drawn: this token is only scored
    lists_candidates: bool = False  # the likeliest are chosen by `processed` and `allowed`, so they may be fewer


@dataclass(slots=True)
class Penalties:
    """For one row, in this order. Each is one IEEE operation on an element, so the bits are the same anywhere."""

    repeated: np.ndarray  # ids whose logits are divided by `repetition` where positive, and multiplied otherwise
    repetition: np.float32
    generated: np.ndarray  # ids that lose their `frequencies`, and then `presence`
    frequencies: np.ndarray
    presence: np.float32
    biased: np.ndarray  # ids that gain their `biases`
    biases: np.ndarray


@dataclass(slots=True)
class SampleResult:
    token: int | None  # None where no allowed token has a finite logit
    logprob: float | None
    top_logprobs: list[tuple[int, float]]


class Ops(Protocol):
    """The operations of a forward pass, over the batch at hand. None changes its inputs."""

    def embed(self, table: Matrix, scale: float = 1.0) -> Rows:
        """The table's row for each token of the batch, times `scale`; a virtual token's own row as it is."""

    def rms_norm(self, x: Rows, gain: torch.Tensor, eps: float, residual: Rows | None = None) -> Rows:
        """The residual is added to the result."""

    def layer_norm(self, x: Rows, gain: torch.Tensor, bias: torch.Tensor, eps: float) -> Rows: ...

    def norm_heads(self, x: Rows, gains: torch.Tensor, eps: float) -> Rows:
        """RMS norm of each of the first heads by itself, with gains [heads, head_dim]. The rest are kept."""

    def linear(self, x: Rows, weights: Matrix, residual: Rows | None = None) -> Rows:
        """x @ weights.T + bias + residual. x is first rounded to bf16 weights' dtype, and on a GPU to fp16's."""

    def activated_linear(self, x: Rows, weights: Matrix, activation: Activation) -> Rows:
        """activation(linear(x)). For a gate it is activation(gate(x)) * up(x), with weights made by `pack_gated`."""

    def rope_and_store(self, qkv: Rows, rotary: Rotary, cache: KVCache, layer: int) -> Rows:
        """Rotates queries and keys, writes keys and values to the cache, and returns the queries."""

    def attend(
        self,
        queries: Rows,
        cache: KVCache,
        layer: int,
        scale: float,
        sees: Sees = "earlier",
        bias: torch.Tensor | None = None,
    ) -> Rows:
        """Attention, in the layer's window, over the cache, which already holds the batch's own KV.

        `bias` is [heads, 2 * reach + 1]. A score gains the entry for its key's position less its query's, clamped.
        """

    def keep_logit_rows(self, x: Rows) -> Rows:
        """Only the rows that `Span.logit_rows` asks for, in order."""

    def relay(self, x: Rows | None, width: int, move: Move) -> Rows:
        """Rows that `move` copies together outside the kernels, as from other ranks. With no `x`, it reads none."""


class Forward(Protocol):
    def __call__(self, spans: Sequence[TokenSpan], meanwhile: Callable[[], None] | None = None) -> torch.Tensor:
        """Runs a pass. The calling thread does `meanwhile` once the pass has been started."""


class Kernels(Protocol):
    """One back end. It belongs to one engine, and one thread at a time calls it."""

    family: str  # back ends of one family return the same bits
    instruction_set: str  # for the operator

    @property
    def progress(self) -> int:
        """A count that rises while a pass runs. Any thread may read it."""

    def place(self, tensor: torch.Tensor) -> torch.Tensor:
        """Gains and RoPE tables, where the operations can read them."""

    def sharing(self, name: str) -> AbstractContextManager[None]:
        """Processes that pack under one name pack the same matrices in the same order, and may hold them only once."""

    def pack(self, weight: torch.Tensor, bias: torch.Tensor | None = None, whole_outputs: int = 0) -> Matrix:
        """Copies an [outputs, inputs] matrix into the back end's layout, keeping its dtype.

        Where these are some rows of a matrix of `whole_outputs`, their products have the bits that they have there.
        """

    def pack_gated(self, weight: torch.Tensor, bias: torch.Tensor | None = None) -> Matrix:
        """The same for `activated_linear`: the gate's rows, then the up projection's."""

    def elements_of(self, matrix: Matrix) -> int: ...

    def allocate_cache(self, layout: KVLayout, num_blocks: int) -> KVCache: ...

    def expect_writes(self, cache: KVCache, blocks: range) -> None:
        """A hint that these unused blocks are about to be filled. It returns at once, from any thread."""

    def copy_block(self, cache: KVCache, source: int, target: int) -> None:
        """Between steps. The source may be overwritten as soon as it returns."""

    def pool_memory(self, cache: KVCache) -> PoolMemory: ...

    def prepare(self, forward: Callable[[Ops], Rows], max_tokens: int, max_logit_rows: int) -> Forward:
        """Makes `forward` runnable on batches within these limits. A result lasts until the next run.

        A back end may call `forward` once and replay it, so it must not depend on the batch.
        """

    def warm_up(self, forward: Forward, cache: KVCache, num_tokens: int) -> None:
        """Checks and tunes itself, before the pool is in use. Raises `SetupError` if it must not serve.

        `num_tokens` is 0 for an encoder's pass, which is not sampled from.
        """

    def copy_rows(self, logits: torch.Tensor, rows: Sequence[int]) -> torch.Tensor:
        """Logits that the caller may change, and pass on as `Draw.processed`."""

    def penalize(self, logits: torch.Tensor, by_row: Mapping[int, Penalties]) -> None:
        """Changes a result of `copy_rows` in place."""

    def sample(self, logits: torch.Tensor, draws: Sequence[SampleSpec], num_tokens: int) -> list[SampleResult]:
        """One token for each draw. Ids from `num_tokens` up are padding, and are never returned."""

    def finish(self) -> None:
        """Waits for all that was started. Only then may another thread or process touch the blocks of a pass."""
