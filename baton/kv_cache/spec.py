"""Cache specs: what one layer keeps for each sequence, and for how long."""

from dataclasses import dataclass
from typing import ClassVar

PANEL = 16

# On a GPU, attention cuts a long context into splits, and a slot holds one split's result for one token. Short spans
# that find none left are done whole, to the same bits.
MOST_SLOTS = 4096


@dataclass(frozen=True)
class CacheSpec:
    """The keys and values of every token, as full attention and cross-attention keep them.

    A subclass keeps less by overriding the methods below. In a block, each head has its keys as [head_dim][tokens]
    and then its values as [tokens][head_dim].
    """

    keeps_all: ClassVar[bool] = True
    kv_heads: int
    head_dim: int
    window: int = 0  # how many tokens a token sees, itself included; 0 is all

    @property
    def head_elements(self) -> int:
        """The elements that one head keeps for one token."""
        return 2 * self.head_dim

    @property
    def output_dim(self) -> int:
        """The width of one query head's result."""
        return self.head_dim

    @property
    def pair_products(self) -> int:
        """The multiplications with which one query head attends to one token."""
        return self.head_dim + self.output_dim

    def first_block_read(self, position: int, tokens_per_block: int) -> int:
        """The first logical block that the token at `position`, or any later one, reads."""
        return 0

    def most_tokens_held(self, tokens: int, chunk_tokens: int, tokens_per_block: int) -> int:
        """The most room that a sequence of `tokens` takes at once, when it is computed `chunk_tokens` at a time."""
        return tokens


@dataclass(frozen=True)
class SlidingWindowSpec(CacheSpec):
    """The keys and values of the last `window` tokens. Older blocks go back to the pool."""

    keeps_all: ClassVar[bool] = False

    def first_block_read(self, position: int, tokens_per_block: int) -> int:
        # Even a window of one keeps the token before, so that a handoff always has a last block to pull.
        return max(0, position + 1 - max(2, self.window)) // tokens_per_block

    def most_tokens_held(self, tokens: int, chunk_tokens: int, tokens_per_block: int) -> int:
        return self.window + chunk_tokens + tokens_per_block  # a window need not begin on a block's edge


@dataclass(frozen=True, kw_only=True)
class LatentSpec(CacheSpec):
    """One vector for each token, which is every head's key. Its first `value_dim` elements are every head's value.

    A block has it as [tokens][head_dim].
    """

    value_dim: int

    @property
    def head_elements(self) -> int:
        return self.head_dim

    @property
    def output_dim(self) -> int:
        return self.value_dim


@dataclass(frozen=True, kw_only=True)
class StateSpec(CacheSpec):
    """A recurrent state, whose size does not grow with the sequence. `head_dim` is the size of a key.

    Each head keeps one vector of fp32: its matrix, as [panels of `PANEL` values][head_dim][PANEL], and then lines.
    A line is one token's inputs: its query, key, value and two gates, each padded with zeros to whole panels. First
    come the lines that the convolution reads before the state's position. Any after those are of draft tokens.
    """

    value_dim: int
    conv_taps: int

    @property
    def head_elements(self) -> int:
        return 0

    @property
    def pair_products(self) -> int:
        return 0

    @property
    def matrix_floats(self) -> int:
        return self.head_dim * in_panels(self.value_dim)

    @property
    def line_floats(self) -> int:
        return 2 * in_panels(self.head_dim) + in_panels(self.value_dim) + PANEL

    def head_floats(self, draft_tokens: int = 0) -> int:
        return self.matrix_floats + (self.conv_taps - 1 + draft_tokens) * self.line_floats


def in_panels(count: int) -> int:
    return count + -count % PANEL


def attention_spec(kv_heads: int, head_dim: int, window: int = 0) -> CacheSpec:
    return SlidingWindowSpec(kv_heads, head_dim, window) if window else CacheSpec(kv_heads, head_dim)
