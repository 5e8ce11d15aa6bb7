"""The terms of LoRA adapters. A task takes a block of rows that share an adapter, so a pass with none has no tasks.

Order: the chain over the inputs (see matmul), the scale, the chain over the rank from zero, and one addition to the
product. Padding and the other terms of a matrix add only zeros to a chain.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from baton.kernels.cpu.arena import Arena
from baton.kernels.cpu.backend import CpuKernels
from baton.kernels.cpu.jit import inline_kernel, kernel
from baton.kernels.cpu.matmul import LEFT_STRIDE, MAX_DEPTH, multiply, store_operand
from baton.kernels.cpu.recorder import OPERATIONS, ProgramRecorder, RecordedRows, TaskGrid
from baton.kernels.cpu.records import BATCH, LORA_ROWS, STRIP
from baton.kernels.cpu.vectors import LANES, address_of, first_lanes, floats_at, integers_at, load, splat, store
from baton.kernels.lora import BLOCK_FIELDS, TABLE_FIELDS, LoraSlots, LoraTerm, register_products, stack_terms

_PANELS = STRIP // LANES
_STRIP_FIELDS = 3  # first depth, end depth, the offset of its panels
_THREADS_A_BLOCK = 2  # beyond so many, threads share a block's panels and strips
_AHEAD_BYTES = 4096  # an adapter's matrices lie in the order that a pass reads them

register_products(OPERATIONS)


def _panels_of(rows: torch.Tensor) -> torch.Tensor:
    """Returns the flat [panels, steps, 16, depths in a step] of a matrix, as `matmul` reads them."""
    depths = 2 if rows.dtype == torch.bfloat16 else 1
    rows = F.pad(rows, (0, -rows.shape[1] % depths))
    return rows.reshape(len(rows) // LANES, LANES, -1, depths).transpose(1, 2).flip(3).flatten()


@OPERATIONS.register()
def pack_lora(
    kernels: CpuKernels, slots: LoraSlots, slot: int, terms: Sequence[LoraTerm], arena: Arena
) -> tuple[list[int], Any]:
    """Returns the depth, and the addresses of the panels, the scales and the strips' records."""
    if not terms:
        return [0] * TABLE_FIELDS, None
    down, up, scales, depths = stack_terms(terms, slots.outputs, STRIP)
    pieces, strips = [_panels_of(down)], list[tuple[int, ...]]()
    offset = len(pieces[0])
    for (first, end), run in itertools.groupby(depths.tolist()):
        end, count = end + end % 2, len(list(run))
        if end:
            pieces.append(_panels_of(up[len(strips) * STRIP :][: count * STRIP, first:end]))
        for _ in range(count):
            strips.append((first, end, offset))
            offset += (end - first) * STRIP
    panels = arena.take((offset,), down.dtype, lambda taken: torch.cat(pieces, out=taken))  # type: ignore[arg-type]
    memory = panels, scales, torch.tensor(strips)
    return [len(down), *(each.data_ptr() for each in memory)], memory


@OPERATIONS.register()
def add_lora(recorder: ProgramRecorder, y: RecordedRows, x: RecordedRows, slots: LoraSlots) -> RecordedRows:
    assert y.width == slots.outputs and x.per_token == 1
    recorder.kept.append(slots)
    is_paired, count = slots.dtype == torch.bfloat16, f"{x.count_field}_lora"
    shares = min(_PANELS, -(-recorder.threads // _THREADS_A_BLOCK))
    common: dict[str, Any] = {
        "element": "bfloat16_pairs" if is_paired else str(slots.dtype).removeprefix("torch."),
        "grid": TaskGrid(count, 1, shares),
        "scratch_floats": LORA_ROWS * (LEFT_STRIDE + slots.most_depth + STRIP) + STRIP,
        "table": slots.table,
        "count": (BATCH.names or ()).index(count),
        "shares": shares,
        "step_depths": 2 if is_paired else 1,
        "element_bytes": slots.dtype.itemsize,
    }
    shrunk = recorder.record(_shrink_task, x.resized(slots.most_depth), source=x, **common)
    recorder.record(_expand_task, x.resized(1), source=shrunk, sums=y, outputs=y.width, stride=y.stride, **common)
    return y


@inline_kernel
def _own_block(op: Any, batch: Any, task: Any) -> Any:
    """Returns the slot's record, the block's rows and their number."""
    fields = integers_at(batch.counts)
    block = integers_at(fields[op.count + 1] + 8 * BLOCK_FIELDS * (task.number // op.shares))
    slot = integers_at(op.table + 8 * TABLE_FIELDS * block[0])
    return slot, integers_at(fields[op.count + 2] + 8 * block[1]), block[2]


@inline_kernel
def _own_share(op: Any, task: Any, count: int) -> Any:
    share = task.number % op.shares
    return count * share // op.shares, count * (share + 1) // op.shares


@kernel
def _stage(op: Any, rows: Any, height: int, first: int, count: int, staged: Any, weights: Any) -> None:
    for place in range(height):
        source = floats_at(op.source) + (rows[place] * op.source_stride + first)
        for column in range(0, count, LANES):
            value = first_lanes(load(source + column), count - column, 0.0)
            store_operand(staged + place * LEFT_STRIDE, column, value, weights)


@inline_kernel
def _scratch_of(task: Any) -> Any:
    """Returns a strip of zeros, the staged rows and the sums."""
    zeros = floats_at(task.scratch)
    for column in range(0, STRIP, LANES):
        store(zeros + column, splat(0.0))
    return zeros, zeros + STRIP, zeros + (STRIP + LORA_ROWS * LEFT_STRIDE)


@kernel
def _shrink_task(op: Any, batch: Any, task: Any, origin: Any) -> None:
    slot, rows, height = _own_block(op, batch, task)
    first, end = _own_share(op, task, slot[0] // LANES)
    if first == end:
        return
    (zeros, staged, sums), weights = _scratch_of(task), origin + slot[1] // op.element_bytes
    step_stride, width = op.step_depths * LANES, (end - first) * LANES
    panel_stride = (op.source_width + op.step_depths - 1) // op.step_depths * step_stride
    for begin in range(0, op.source_width, MAX_DEPTH):
        count = min(MAX_DEPTH, op.source_width - begin)
        _stage(op, rows, height, begin, count, staged, weights)
        steps, panel = (count + op.step_depths - 1) // op.step_depths, first
        while panel < end:
            panels = _PANELS if end - panel >= _PANELS else min(2, end - panel)
            part, out = weights + (panel * panel_stride + begin * LANES), (sums + (panel - first) * LANES, width)
            ahead = (address_of(part) + _AHEAD_BYTES, steps * step_stride * op.element_bytes)
            right = (part, step_stride, panel_stride, steps, panels)
            multiply((staged, height), right, out if begin else (zeros, np.int64(0)), out, ahead)
            panel += panels
    for place in range(height):
        target = floats_at(op.target) + (rows[place] * op.target_stride + first * LANES)
        for column in range(0, width, LANES):
            scales = load(floats_at(slot[2]) + (first * LANES + column))
            store(target + column, load(sums + (place * width + column)) * scales)


@kernel
def _expand_task(op: Any, batch: Any, task: Any, origin: Any) -> None:
    slot, rows, height = _own_block(op, batch, task)
    if not slot[0]:
        return
    (zeros, staged, sums), weights = _scratch_of(task), origin + slot[1] // op.element_bytes
    step_stride, out, staged_first, staged_count = op.step_depths * LANES, (sums, np.int64(STRIP)), -1, 0
    first_strip, end_strip = _own_share(op, task, (op.outputs + STRIP - 1) // STRIP)
    for strip in range(first_strip, end_strip):
        record = integers_at(slot[3] + 8 * _STRIP_FIELDS * strip)
        first, end = record[0], record[1]
        for begin in range(first, end, MAX_DEPTH):
            count = min(MAX_DEPTH, end - begin)
            if begin != staged_first or count != staged_count:
                _stage(op, rows, height, begin, count, staged, weights)
                staged_first, staged_count = begin, count
            part = weights + (record[2] + (begin - first) * LANES)
            ahead = (address_of(part) + _AHEAD_BYTES, count * LANES * op.element_bytes)
            right = (part, step_stride, (end - first) * LANES, count // op.step_depths, np.int64(_PANELS))
            multiply((staged, height), right, out if begin > first else (zeros, np.int64(0)), out, ahead)
        for place in range(height if end else 0):
            target = floats_at(op.sums) + (rows[place] * op.stride + strip * STRIP)
            for column in range(0, STRIP, LANES):
                store(target + column, load(target + column) + load(sums + (place * STRIP + column)))
