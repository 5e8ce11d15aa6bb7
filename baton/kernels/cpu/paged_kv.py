"""Finds a position's KV. `paged` is (one head in block 0, the sequence's block table, its length)."""

from typing import Any

from baton.kernels.cpu.jit import inline_kernel
from baton.kernels.cpu.quantized_kv import scales_of

KEY_TILE = 128  # the positions that attention takes at once; changing it changes the bits


@inline_kernel
def keys_at(op: Any, paged: Any, position: int) -> Any:
    head, table, _ = paged
    block = table[(position >> op.block_shift) * op.groups + op.group]
    return head + (block * op.block_stride + (position & (op.tokens_per_block - 1)))


@inline_kernel
def values_at(op: Any, paged: Any, position: int) -> Any:
    head, table, _ = paged
    block = table[(position >> op.block_shift) * op.groups + op.group]
    return head + (block * op.block_stride + op.key_elements + (position & (op.tokens_per_block - 1)) * op.head_dim)


@inline_kernel
def scales_at(op: Any, paged: Any, position: int) -> Any:
    """Returns where the scale of a position's key is. That of its value is `tokens_per_block` further on."""
    slot = position & (op.tokens_per_block - 1)
    return scales_of(op, keys_at(op, paged, position - slot)) + slot
