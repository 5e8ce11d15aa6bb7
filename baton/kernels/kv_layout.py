"""The shape of a KV block, which is also its layout on the wire."""

from dataclasses import dataclass

DTYPE_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4}


@dataclass(frozen=True)
class KVLayout:
    """A block is contiguous: for each layer and head, keys as [head_dim][tokens], then values as [tokens][head_dim]."""

    layers: int
    kv_heads: int
    head_dim: int
    tokens_per_block: int
    dtype: str

    @property
    def block_shape(self) -> tuple[int, int, int, int]:
        return self.layers, self.kv_heads, 2, self.head_dim * self.tokens_per_block

    @property
    def block_bytes(self) -> int:
        return self.layers * self.kv_heads * 2 * self.head_dim * self.tokens_per_block * DTYPE_BYTES[self.dtype]

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.tokens_per_block)
