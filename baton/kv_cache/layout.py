"""The shape of a KV block, which is also its layout on the wire, and how many blocks a request needs."""

import bisect
import math
from dataclasses import dataclass
from functools import cached_property

DTYPE_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4}
NO_BLOCK = -1  # in a block table: behind a sliding window, and never read
_MOST_PADDING = 0.1


@dataclass(frozen=True)
class KVLayout:
    """A block is contiguous: for each layer and head, keys as [head_dim][tokens], then values as [tokens][head_dim].

    Layers are dealt into groups of one size, all full or all sliding, and a block holds one group's layers. So one
    pool serves every group, and a sliding group can give up its old blocks. A block table is flat: the nth stretch
    of tokens has its blocks at `n * groups + group`. The ranks of an instance share their tables, and each holds its
    own layers and heads of every block.
    """

    layers: int  # 0 for an encoder, whose requests then need no blocks
    kv_heads: int
    head_dim: int
    tokens_per_block: int
    dtype: str
    window: int = 0  # a token of a sliding layer sees this many, itself included
    sliding_layers: tuple[int, ...] = ()
    held_layers: range | None = None  # None is all
    first_position: int = 0  # earlier slots are never written, and no token sees them

    @cached_property
    def group_layers(self) -> int:
        """The largest size that leaves little of the last groups empty."""
        counts = [count for count in (self.layers - len(self.sliding_layers), len(self.sliding_layers)) if count]
        sizes = range(1, min(counts, default=1) + 1)
        return max(size for size in sizes if sum(-count % size for count in counts) <= _MOST_PADDING * self.layers)

    @cached_property
    def full_groups(self) -> int:
        """They come first."""
        return -(-(self.layers - len(self.sliding_layers)) // self.group_layers)

    @cached_property
    def groups(self) -> int:
        return self.full_groups + -(-len(self.sliding_layers) // self.group_layers)

    @cached_property
    def layers_by_group(self) -> list[list[int]]:
        """Those that are held. They are dealt in turn, so that a pipeline stage has its share of every group."""
        full = [layer for layer in range(self.layers) if layer not in self.sliding_layers]
        kinds = (full, self.full_groups), (self.sliding_layers, self.groups - self.full_groups)
        held = self.held_layers or range(self.layers)
        return [[layer for layer in kind[at::count] if layer in held] for kind, count in kinds for at in range(count)]

    def place_of(self, layer: int) -> tuple[int, int]:
        """Its group, and its index within that group's blocks."""
        return next((group, held.index(layer)) for group, held in enumerate(self.layers_by_group) if layer in held)

    @cached_property
    def block_shape(self) -> tuple[int, int, int, int]:
        return max(map(len, self.layers_by_group), default=0), self.kv_heads, 2, self.head_dim * self.tokens_per_block

    @property
    def block_bytes(self) -> int:
        return math.prod(self.block_shape) * DTYPE_BYTES[self.dtype]

    def logical_blocks_for(self, tokens: int) -> int:
        """A stretch is `tokens_per_block` tokens: one block in each group."""
        return -(-tokens // self.tokens_per_block)

    def first_in_window(self, position: int) -> int:
        """The first stretch that the token at `position`, or any later one, reads in a sliding layer."""
        # Even a window of one keeps the token before, so that a handoff always has a last block to pull.
        return max(0, position + 1 - max(2, self.window)) // self.tokens_per_block if self.sliding_layers else 0

    def entries_read(self, first: int, end: int, position: int) -> list[int]:
        """The table entries of these stretches that the token at `position` reads."""
        visible = self.first_in_window(position)
        return [
            stretch * self.groups + group
            for stretch in range(first, end)
            for group in range(self.groups if stretch >= visible else self.full_groups)
        ]

    def blocks_needed(self, tokens: int, chunk_tokens: int, branches: int = 1, shared_tokens: int = 0) -> int:
        """The most blocks held at once by `branches` sequences of `tokens`, computed in chunks of that size."""
        shared = shared_tokens // self.tokens_per_block
        full = shared + branches * (self.logical_blocks_for(tokens) - shared)
        sliding = min(full, branches * (self.logical_blocks_for(self.window + chunk_tokens) + 1))
        return self.full_groups * full + (self.groups - self.full_groups) * sliding

    def tokens_held_by(self, blocks: int, chunk_tokens: int, at_most: int) -> int:
        """The longest single sequence that fits in these blocks."""
        lengths = range(1, at_most + 1)
        return bisect.bisect_right(lengths, blocks, key=lambda tokens: self.blocks_needed(tokens, chunk_tokens))
