"""Deals a product's rows into blocks. A task multiplies one block by one strip of the weights.

A plain product's blocks are even shares of the batch. The experts' product first sorts the slots by expert, and a
block is then some slots of one expert. So an expert that no token chose has no task, and is never read.
"""

from typing import Any, NamedTuple

import numpy as np
import torch

from baton.kernels.cpu.jit import inline_kernel, kernel
from baton.kernels.cpu.recorder import ProgramRecorder, RecordedRows, TaskGrid
from baton.kernels.cpu.records import STRIP
from baton.kernels.cpu.shares import join_row
from baton.kernels.cpu.vectors import floats_at, integers_at, round_up

_BLOCK_FIELDS = 3  # first, height, expert
_ALL_ROWS = 1 << 30


class StackedPanels(NamedTuple):
    """One projection of a layer's experts."""

    layout: Any  # the first expert's matrix, with a line of `bias` and of any `order` for each expert
    panels: list[torch.Tensor]
    offsets: torch.Tensor  # of each expert's panels from the first one's, in bytes


class Grouping(NamedTuple):
    """What makes a product one of experts."""

    choices: RecordedRows
    held: range
    offsets: torch.Tensor


def row_blocks(
    recorder: ProgramRecorder,
    x: RecordedRows,
    weights: Any,
    block_rows: int,
    scratch_floats: int,
    grouping: Grouping | None,
) -> dict[str, Any]:
    """Returns a product's source, target, grid and scratch, and what the functions below read, for `record`."""
    shares = recorder.fresh_shares.get(x)
    return {
        "source": x if shares is None else None,
        "source_width": x.width,
        "source_stride": x.stride,
        "shares": shares,
        "ranks": 0 if shares is None else len(shares),
        "joined_at": scratch_floats,
        "scratch_floats": scratch_floats + (0 if shares is None else x.stride + STRIP),
        **_blocks(recorder, x, weights, block_rows, grouping),
    }


def _blocks(
    recorder: ProgramRecorder, x: RecordedRows, weights: Any, block_rows: int, grouping: Grouping | None
) -> dict[str, Any]:
    strips, bias = weights.panels.shape[1], weights.bias
    if grouping is None:
        return {
            "target": x.resized(weights.outputs),
            "grid": TaskGrid(x.count_field, block_rows, strips),
            "panel_bytes": weights.panels.stride(1) * weights.panels.itemsize,
            "bias": bias,
            "bias_stride": 0,
            "blocks_at": None,
            "offsets": None,
            "slots_a_source": 1,
        }
    choices, held, offsets = grouping
    top_k, count = choices.width // 2, recorder.new_count()
    # The blocks and then the sorted slots, as integers: the narrowest row has room for a slot's share of both.
    table = RecordedRows(1, x.count_field, top_k)
    recorder.record(
        _sort_task,
        table,
        grid=TaskGrid(x.count_field, _ALL_ROWS),
        scratch_floats=2 * len(held),
        source=choices,
        first_expert=held.start,
        experts=len(held),
        block_rows=block_rows,
        count=count,
    )
    return {
        "target": table.resized(weights.outputs),
        "grid": TaskGrid(count, 1, strips),
        "bias": bias,
        "bias_stride": bias.stride(0),
        "blocks_at": table,
        "offsets": offsets,
        "slots_a_source": top_k // x.per_token,
    }


@kernel
def _sort_task(op: Any, batch: Any, task: Any, _: Any) -> None:
    top_k, ends, table = op.source_width // 2, integers_at(task.scratch), integers_at(op.target)
    for expert in range(op.experts):
        ends[expert] = 0
    for row in range(task.items):
        for choice in range(top_k):
            expert = np.int64(floats_at(op.source)[row * op.source_stride + choice]) - op.first_expert
            if 0 <= expert < op.experts:
                ends[expert] += 1
    blocks, first = 0, _BLOCK_FIELDS * task.items * top_k
    for expert in range(op.experts):
        slots, ends[expert] = ends[expert], first
        for left in range((slots + op.block_rows - 1) // op.block_rows, 0, -1):
            height, at = slots // left, _BLOCK_FIELDS * blocks
            table[at], table[at + 1], table[at + 2] = first, height, expert
            blocks, first, slots = blocks + 1, first + height, slots - height
    for row in range(task.items):
        for choice in range(top_k):
            expert = np.int64(floats_at(op.source)[row * op.source_stride + choice]) - op.first_expert
            if 0 <= expert < op.experts:
                table[ends[expert]] = row * top_k + choice
                ends[expert] += 1
    integers_at(batch.counts)[op.count] = blocks


@inline_kernel
def own_block(op: Any, task: Any, tile_rows: int) -> Any:
    """Returns the first place of the task's block, its height, and the index of its expert among the held ones."""
    block = task.number // op.strips
    if op.blocks_at:
        own = integers_at(op.blocks_at + 8 * _BLOCK_FIELDS * block)
        return own[0], own[1], own[2]
    blocks = (task.items + op.block_rows - 1) // op.block_rows
    even_share = round_up((task.items + blocks - 1) // blocks, tile_rows)
    return block * even_share, min(even_share, task.items - block * even_share), np.int64(0)


@inline_kernel
def is_staged(op: Any, task: Any) -> bool:
    """Whether this thread's last task had the same block, and so left its rows in the scratch memory."""
    return task.previous >= 0 and task.previous // op.strips == task.number // op.strips


@inline_kernel
def target_row(op: Any, place: int) -> int:
    return integers_at(op.blocks_at)[place] if op.blocks_at else place


@inline_kernel
def source_row(op: Any, task: Any, place: int) -> Any:
    """Returns a row of the input. One that is joined from the ranks' shares lasts until the next call."""
    row = target_row(op, place) // op.slots_a_source
    if not op.shares:
        return floats_at(op.source) + row * op.source_stride
    join_row(task.scratch + 4 * op.joined_at, op.shares, op.ranks, row)
    return floats_at(task.scratch) + op.joined_at


@inline_kernel
def offset_of(op: Any, expert: int) -> int:
    """Returns how many bytes an expert's panels lie after the operation's data."""
    return integers_at(op.offsets)[expert] if op.offsets else 0


@inline_kernel
def bias_of(op: Any, expert: int) -> Any:
    return floats_at(op.bias) + expert * op.bias_stride
