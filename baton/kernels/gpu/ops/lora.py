"""The terms of LoRA adapters. A program takes a block of rows that share an adapter, and finds its weights by address.

Order: one ascending chain over the inputs, the scale, one over the rank, and one addition to the product. There is one
tile shape, and the grids have room for any batch of the same rows, so a CUDA graph serves every mix of adapters.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from baton.kernels.gpu.batch import LORA_ROWS
from baton.kernels.gpu.launcher import OPERATIONS, Launcher, LazySum
from baton.kernels.interface import Kernels
from baton.kernels.lora import (
    BLOCK_FIELDS,
    RANK_UNIT,
    TABLE_FIELDS,
    LoraSlots,
    LoraTerm,
    in_strips,
    register_products,
    stack_terms,
)

_STRIP, _INPUTS = 128, 128
_BLOCK_FIELDS, _TABLE_FIELDS = tl.constexpr(BLOCK_FIELDS), tl.constexpr(TABLE_FIELDS)

register_products(OPERATIONS)


@OPERATIONS.register()
def pack_lora(
    kernels: Kernels, slots: LoraSlots, slot: int, terms: Sequence[LoraTerm], _: Any
) -> tuple[list[int], Any]:
    """Returns the depth, and the addresses of both matrices, the scales and the strips' depths."""
    if not terms:
        return [0] * TABLE_FIELDS, None
    down, up, scales = stack_terms(terms, slots.outputs)
    up, depths = in_strips(up, _STRIP)
    memory = [
        kernels.place(each) for each in (torch.cat([down.flatten(), up.flatten(0, 1).T.flatten()]), scales, depths)
    ]
    return [len(down), *(each.data_ptr() for each in memory)], memory


@OPERATIONS.register()
def add_lora(gpu: Launcher, y: LazySum, x: LazySum, slots: LoraSlots) -> LazySum:
    if survey := gpu.survey:
        survey.has_adapters = True
    blocks, places = gpu.adapter_blocks
    if not (count := len(blocks) // BLOCK_FIELDS):
        return y
    source, sums = gpu.settled(x, slots.dtype), gpu.settled(y)
    shrunk, strips = gpu.device.empty(len(source), slots.most_depth, dtype=slots.dtype), -(-slots.outputs // _STRIP)
    args = shrunk, slots.table, blocks, places, source.shape[1], slots.most_depth, LORA_ROWS, RANK_UNIT
    gpu.device.launch(shrink, (count, slots.most_depth // RANK_UNIT), source, *args, _INPUTS, stages=3)
    gpu.device.launch(expand, (count, strips), sums, *args, slots.outputs, _STRIP, stages=2)
    return LazySum(sums[None])


@triton.jit
def own_rows(
    table: tl.tensor, blocks: tl.tensor, places: tl.tensor, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns the slot's record, the block's rows, and which of those exist. A block that only pads has slot 0."""
    block, place = blocks + tl.program_id(0) * _BLOCK_FIELDS, tl.arange(0, ROWS)[:, None]
    live = place < tl.load(block + 2)
    return (
        table + tl.load(block) * _TABLE_FIELDS,
        tl.load(places + tl.load(block + 1) + place, live, 0).to(tl.int64),
        live,
    )


@triton.jit
def matrices_of(slot: tl.tensor, like: tl.tensor) -> tl.tensor:
    """The compiler uses wide loads only from an address that it knows to be aligned."""
    return tl.multiple_of(tl.load(slot + 1).to(tl.pointer_type(like.dtype.element_ty)), 16)


@triton.jit
def shrink(
    x: tl.tensor,
    shrunk: tl.tensor,
    table: tl.tensor,
    blocks: tl.tensor,
    places: tl.tensor,
    INPUTS: tl.constexpr,
    MOST_DEPTH: tl.constexpr,
    ROWS: tl.constexpr,
    RANKS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    slot, row, live = own_rows(table, blocks, places, ROWS)
    if tl.program_id(1) * RANKS < tl.load(slot):
        rank = tl.program_id(1) * RANKS + tl.arange(0, RANKS)[None, :]
        down = matrices_of(slot, x) + rank.to(tl.int64) * INPUTS
        total = tl.full([ROWS, RANKS], 0.0, tl.float32)
        for first in range(0, INPUTS, STEP):
            column = first + tl.arange(0, STEP)
            inputs = tl.load(x + row * INPUTS + column[None, :], live & (column < INPUTS)[None, :], 0.0)
            weights = tl.load(down + column[:, None], (column < INPUTS)[:, None], 0.0)
            total = tl.dot(inputs, weights, total, input_precision="ieee")
        scales = tl.load(tl.load(slot + 2).to(tl.pointer_type(tl.float32)) + rank)
        tl.store(shrunk + row * MOST_DEPTH + rank, (total * scales).to(x.dtype.element_ty), live)


@triton.jit
def expand(
    sums: tl.tensor,
    shrunk: tl.tensor,
    table: tl.tensor,
    blocks: tl.tensor,
    places: tl.tensor,
    INPUTS: tl.constexpr,
    MOST_DEPTH: tl.constexpr,
    ROWS: tl.constexpr,
    RANKS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    STRIP: tl.constexpr,
) -> None:
    slot, row, live = own_rows(table, blocks, places, ROWS)
    if tl.load(slot) > 0:
        column, width = tl.program_id(1) * STRIP + tl.arange(0, STRIP)[None, :], tl.num_programs(1) * STRIP
        up = matrices_of(slot, shrunk) + tl.multiple_of(tl.load(slot), RANKS) * INPUTS + column
        depths = tl.load(slot + 3).to(tl.pointer_type(tl.int64)) + 2 * tl.program_id(1)
        total = tl.full([ROWS, STRIP], 0.0, tl.float32)
        for first in range(tl.load(depths), tl.load(depths + 1), RANKS):
            rank = tl.multiple_of(first, RANKS) + tl.arange(0, RANKS)
            inputs = tl.load(shrunk + row * MOST_DEPTH + rank[None, :], live, 0.0)
            total = tl.dot(inputs, tl.load(up + rank[:, None] * width), total, input_precision="ieee")
        place, is_written = sums + row * OUTPUTS + column, live & (column < OUTPUTS)
        tl.store(place, tl.load(place, is_written, 0.0) + total, is_written)
