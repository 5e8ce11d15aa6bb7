"""The interface of a kernel back end, and the data that passes through it.

The contract of a production back end: a row's result depends on that row's tokens and the model's shapes
alone, never on its batch mates, the chunk it came in, the threads or the block size.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, Protocol, TypeAlias

import numpy as np
import torch

from baton.core_board import CoreBoard
from baton.kernels.staged_pool import StagedPool
from baton.kv_cache.layout import QUANTIZED_KV_DTYPES, SCALE_BYTES, KVLayout
from baton.kv_cache.pool_memory import HostPool, PoolMemory
from baton.kv_cache.span_state import SpanState
from baton.kv_cache.spec import LatentSpec, StateSpec

# Raise this with any change to the bits that a kernel returns. The golden hashes in the tests guard it.
NUMERICS_VERSION = 1

DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
POOL_DTYPES = DTYPES | dict.fromkeys(QUANTIZED_KV_DTYPES, torch.uint8)  # by the KV's dtype

# The keys that a token attends to: all up to its own, only those after the encoder's input, or that whole input.
MaskType = Literal["earlier", "target", "source"]
Rows: TypeAlias = Any  # activations, one row a token, in the back end's own form
Weight: TypeAlias = Any  # a matrix to pack: a dense tensor, or an object that names its own `format`
Move = Callable[[torch.Tensor, torch.Tensor], None]  # reads the first [rows, width], and fills the second
AXES = 3  # of multi-axis RoPE: time, height and width
_OVERRUN_FLOATS = 64


def empty_logits(rows: int, width: int, device: torch.device) -> torch.Tensor:
    """Allocates logits for `Kernels.sample`, with room for a vector load to run past the last row."""
    return torch.empty(rows * width + _OVERRUN_FLOATS, device=device)[: rows * width].view(rows, width)


def format_of(weight: Weight) -> str:
    return str(weight.dtype).removeprefix("torch.") if isinstance(weight, torch.Tensor) else weight.format


@dataclass(frozen=True, eq=False)
class Matrix:
    """Weights that a back end has packed. Each in-memory layout is a subclass."""

    format: str  # selects the kernels of the operations that take this matrix
    elements: int  # without any padding
    nbytes: int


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
    source: int = 0  # tokens before this position see all up to it: it ends an encoder's input, or the span's image
    second_segment: int = 0  # where a pair's second text begins, for a model that marks it
    is_long_context: bool = False  # the sequence takes LongRoPE's long factors
    state: SpanState | None = None  # if the model has recurrent layers
    kv_rank: int = 0  # under attention data parallelism, the rank that has its KV
    is_foreign: bool = False  # that is another rank, so the operations on the cache get none of its rows
    adapter_slot: int = 0  # of its LoRA adapter; 0 is none
    axis_positions: Sequence[int] = ()  # each token's on RoPE's `AXES`, if they are not all its place in the sequence

    @property
    def positions_by_axis(self) -> Sequence[int]:
        plain = range(self.start, self.start + len(self.tokens))
        return self.axis_positions or [position for position in plain for _ in range(AXES)]

    @property
    def is_source(self) -> bool:
        """Whether the span is an encoder's input or an image whose tokens all see each other, and cannot be chunked."""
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
        """Returns a view of one layer in every block: [blocks, kv_heads, 2, head_dim * tokens_per_block] of KV.

        A latent is [blocks, 1, tokens_per_block, head_dim], and a state is [blocks, heads, 1, piece] of fp32.
        Of quantized KV, these are the codes.
        """
        heads, spec, tokens = self._heads(layer), self.layout.specs[layer], self.layout.tokens_per_block
        if isinstance(spec, StateSpec):
            return heads.view(torch.float32).unflatten(2, (1, -1))
        return heads[..., : spec.head_elements * tokens].unflatten(
            2, (tokens if isinstance(spec, LatentSpec) else 2, -1)
        )

    def scales_of(self, layer: int) -> torch.Tensor | None:
        """Returns a view of any scales of a layer's KV: [blocks, kv_heads, 2, tokens_per_block], the keys' first."""
        if not self.layout.is_quantized:
            return None
        scales = self._heads(layer)[..., -SCALE_BYTES * self.layout.tokens_per_block :]
        return scales.view(torch.bfloat16).unflatten(2, (2, -1))

    def _heads(self, layer: int) -> torch.Tensor:
        size = self.layout.layer_elements(layer)
        own = self.data.narrow(1, self.layout.place_of(layer)[1] * size, size)
        return own.unflatten(1, (len(self.layout.heads_of(layer)), -1))


@dataclass(frozen=True)
class Rotary:
    """RoPE's tables. They turn the first dimensions of a head, two for each of their columns."""

    cos: torch.Tensor  # [short_positions + positions, pairs], fp32
    sin: torch.Tensor
    # LongRoPE's rows with short factors, which come first. A span that is long-context, or is past them, skips them.
    short_positions: int = 0
    axes: torch.Tensor | None = None  # [pairs], int64: which of a token's positions each pair turns by

    @property
    def positions(self) -> int:
        return len(self.cos) - self.short_positions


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
    """Changes to one row of logits, applied in this order. Each is one IEEE operation, so all back ends agree."""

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


class Ops:
    """The operations of one forward pass: `ops.linear(x, weights)` runs `call("linear", x, weights)`.

    The files in `reference/ops` define what each operation computes.
    """

    def __init__(self, call: Callable[..., Any]) -> None:
        self.call = call

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return partial(self.call, name)


class Forward(Protocol):
    def __call__(self, spans: Sequence[TokenSpan], meanwhile: Callable[[], None] | None = None) -> torch.Tensor:
        """Runs a pass. The calling thread does `meanwhile` once the pass has been started."""


class Kernels(ABC):
    """One back end. It belongs to one engine, and one thread at a time calls it. The defaults use plain torch."""

    family: str  # back ends of one family return the same bits
    instruction_set: str  # shown to the operator
    find_operation: Callable[..., Callable[..., Any]]  # the `find` of the back end's `OperationTable`
    torch_device = torch.device("cpu")

    @property
    @abstractmethod
    def progress(self) -> int:
        """A count that rises while a pass runs. Any thread may read it."""

    @abstractmethod
    def prepare(self, forward: Callable[[Ops], Rows], max_tokens: int, max_logit_rows: int) -> Forward:
        """Makes `forward` runnable on batches within these limits. A result lasts until the next run.

        A back end may call `forward` once and replay it, so it must not depend on the batch.
        """

    def prepare_in_turn(self, forwards: Sequence[Callable[[Ops], Rows]], max_tokens: int) -> list[Forward]:
        """Prepares passes that may share their memory, since a result need only last until any of them runs."""
        return [self.prepare(forward, max_tokens, 1) for forward in forwards]

    @abstractmethod
    def sample(self, logits: torch.Tensor, draws: Sequence[SampleSpec], num_tokens: int) -> list[SampleResult]:
        """Returns one token for each draw. Ids from `num_tokens` up are padding, and are never returned."""

    def place(self, tensor: torch.Tensor) -> torch.Tensor:
        """Puts a tensor, such as a gain or a RoPE table, where the operations can read it."""
        return tensor.to(self.torch_device).contiguous()

    def sharing(self, name: str) -> AbstractContextManager[object]:
        """Shares the matrices packed in this block with processes that pack the same ones under the same name.

        Later processes find them for as long as the value that this gives is kept.
        """
        return nullcontext()

    def new_arena(self) -> Any:  # noqa: B027
        """Returns the memory in which `pack_lora` lays one adapter's terms end to end, if the back end has such."""

    def share_cores(self, board: CoreBoard) -> bool:
        """Makes the kernels' threads obey the board's gates from now on. Returns whether this back end can."""
        return False

    def pack(self, weight: Weight, bias: torch.Tensor | None = None, whole_outputs: int = 0) -> Matrix:
        """Copies an [outputs, inputs] matrix into the back end's layout for its format.

        If these are some rows of a matrix of `whole_outputs`, their products have the bits that they have there.
        """
        return self.find_operation("pack", format_of(weight))(self, weight, bias, whole_outputs)

    def pack_gated(self, weight: Weight, bias: torch.Tensor | None = None) -> Matrix:
        """Packs a matrix for a gated `activated_linear`: the gate's rows, then the up projection's."""
        return self.find_operation("pack_gated", format_of(weight))(self, weight, bias)

    def stack_experts(self, parts: Sequence[Matrix]) -> Any:
        """Returns what `ExpertMatrices.stacked` holds, for packed matrices of one shape and format."""
        return self.find_operation("stack_experts", parts[0].format)(self, parts)

    def allocate_cache(self, layout: KVLayout, num_blocks: int) -> KVCache:
        dtype = POOL_DTYPES[layout.dtype]
        return KVCache(layout, torch.empty(num_blocks, layout.block_elements, dtype=dtype, device=self.torch_device))

    def expect_writes(self, cache: KVCache, blocks: range) -> None:  # noqa: B027
        """Hints that these unused blocks are about to be filled. It returns at once, and any thread may call it."""

    def copy_lines(
        self, source: torch.Tensor, read: Sequence[int], target: torch.Tensor, written: Sequence[int]
    ) -> None:
        target[list(written)] = source[list(read)]

    def copy_block(self, cache: KVCache, source: int, target: int) -> None:
        """Copies a block between steps. The source may be overwritten as soon as this returns."""
        cache.data[target] = cache.data[source]
        self.finish()

    def pool_memory(self, cache: KVCache) -> PoolMemory:
        if cache.data.is_cpu:
            return HostPool(cache.data.flatten(1).view(torch.uint8).numpy())
        return StagedPool(cache.data, self.copy_lines)

    def warm_up(self, forward: Forward, cache: KVCache, num_tokens: int) -> None:  # noqa: B027
        """Checks and tunes the back end before the pool is in use. Raises `SetupError` if it must not serve.

        `num_tokens` is 0 for an encoder's pass, which is not sampled from.
        """

    def tuning_of(self, forward: Forward) -> Any:  # noqa: B027
        """Returns what `warm_up` has chosen for a pass. It refers to no weights."""

    def retune(self, forward: Forward, tuning: Any) -> None:  # noqa: B027
        """Readies a pass over other weights of the same shapes, between two steps. It compiles nothing."""

    def keep_cache(self, cache: KVCache, is_kept: bool) -> None:  # noqa: B027
        """Frees the pool's memory, and with it all KV, or takes it back. Each pass then needs `retune`."""

    def copy_rows(self, logits: torch.Tensor, rows: Sequence[int]) -> torch.Tensor:
        """Returns logits that the caller may change, and pass on as `SampleSpec.processed`."""
        copies = empty_logits(len(rows), logits.shape[1], logits.device)
        return torch.index_select(logits, 0, torch.tensor(rows, device=logits.device), out=copies)

    def penalize(self, logits: torch.Tensor, by_row: Mapping[int, Penalties]) -> None:
        """Changes a result of `copy_rows` in place."""
        on_host = logits.cpu()
        with np.errstate(over="ignore"):
            for index, penalties in by_row.items():
                row, factor = on_host[index].numpy(), penalties.repetition
                seen = row[penalties.repeated]
                row[penalties.repeated] = np.where(seen > 0, seen / factor, seen * factor)
                row[penalties.generated] -= penalties.frequencies
                row[penalties.generated] -= penalties.presence
                row[penalties.biased] += penalties.biases
        if on_host is not logits:
            logits.copy_(on_host)

    def finish(self) -> None:
        """Waits for all that was started. Only then may another thread or process touch the blocks of a pass."""
        if self.torch_device.type == "cuda":
            torch.cuda.current_stream(self.torch_device).synchronize()
