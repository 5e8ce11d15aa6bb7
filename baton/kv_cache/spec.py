"""Cache specs: what one layer keeps for each sequence, and for how long."""

from dataclasses import dataclass
from typing import ClassVar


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


def attention_spec(kv_heads: int, head_dim: int, window: int = 0) -> CacheSpec:
    return SlidingWindowSpec(kv_heads, head_dim, window) if window else CacheSpec(kv_heads, head_dim)
