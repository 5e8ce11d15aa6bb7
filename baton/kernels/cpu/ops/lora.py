"""The terms of LoRA adapters. One operation shrinks the rows, and the matrix's own product then expands them.

Both work on blocks of rows that share an adapter, so a pass with no adapter has nothing to do.

Order: the chain over the inputs (see matmul), then the scale. The chain over the rank continues the product's sum.
Padding and the other terms of a matrix add only zeros to it.
"""

from collections.abc import Sequence
from typing import Any

import numba
import numpy as np
import torch
import torch.nn.functional as F
from numba.core import cgutils

from baton.kernels.activation import Activation
from baton.kernels.cpu import jit
from baton.kernels.cpu.arena import Arena
from baton.kernels.cpu.backend import CpuKernels
from baton.kernels.cpu.jit import inline_kernel, kernel
from baton.kernels.cpu.matmul import LEFT_STRIDE, MAX_DEPTH, multiply, store_operand
from baton.kernels.cpu.ops.linear import AddedTerms
from baton.kernels.cpu.ops.packing import interleave_gate
from baton.kernels.cpu.recorder import OPERATIONS, ProgramRecorder, RecordedRows, TaskGrid
from baton.kernels.cpu.records import BATCH, LORA_ROWS, STRIP
from baton.kernels.cpu.target import TARGET
from baton.kernels.cpu.vectors import (
    F32,
    LANES,
    Pointer,
    address_of,
    first_lanes,
    floats_at,
    instruction,
    integers_at,
    load,
    splat,
    store,
)
from baton.kernels.interface import Matrix, Weight
from baton.kernels.lora import (
    ADAPTED,
    BLOCK_FIELDS,
    TABLE_FIELDS,
    AdaptedMatrix,
    LoraSlots,
    LoraTerm,
    in_strips,
    stack_terms,
)

_PANELS = STRIP // LANES
_HALF = STRIP // 2  # in a gated matrix, each half of a strip has another term
_HALF_FIELDS = 3  # first depth, end depth, the offset of its panels
_THREADS_A_BLOCK = 2  # beyond so many, threads share a block's panels
_AHEAD_BYTES = 4096


def _panels_of(rows: torch.Tensor) -> torch.Tensor:
    """Returns the flat [panels, steps, 16, depths in a step] of a matrix, as `matmul` reads them."""
    depths = 2 if rows.dtype == torch.bfloat16 else 1
    rows = F.pad(rows, (0, -rows.shape[1] % depths))
    return rows.reshape(len(rows) // LANES, LANES, -1, depths).transpose(1, 2).flip(3).flatten()


@OPERATIONS.register()
def pack_gated_for_lora(kernels: CpuKernels, weight: Weight, bias: torch.Tensor | None) -> Matrix:
    return kernels.pack_gated(weight, bias)


@OPERATIONS.register()
def pack_lora(
    kernels: CpuKernels, slots: LoraSlots, slot: int, terms: Sequence[LoraTerm], arena: Arena
) -> tuple[list[int], Any]:
    """Returns the depth, and the addresses of the panels, the scales and the records of the half strips."""
    if not terms:
        return [0] * TABLE_FIELDS, None
    down, up, scales = stack_terms(terms, slots.outputs)
    up = interleave_gate(up) if slots.is_gated else F.pad(up, (0, 0, 0, -len(up) % STRIP))
    halves, depths = in_strips(up, _HALF)
    records = torch.stack([depths[:, 0], depths[:, 1] + depths[:, 1] % 2, torch.zeros_like(depths[:, 0])], 1)
    pieces = [_panels_of(down)]
    for first, end in sorted({(first, end) for first, end, _ in records.tolist() if end}):
        (own,) = ((records[:, 0] == first) & (records[:, 1] == end)).nonzero(as_tuple=True)
        records[own, 2] = sum(map(len, pieces)) + torch.arange(len(own)) * _HALF * (end - first)
        pieces.append(_panels_of(halves[own, :, first:end].flatten(0, 1)))

    def fill(taken: torch.Tensor) -> None:
        torch.cat(pieces, out=taken)

    memory = arena.take((sum(map(len, pieces)),), down.dtype, fill), scales, records
    return [len(down), *(each.data_ptr() for each in memory)], memory


@OPERATIONS.register(ADAPTED)
def linear(
    recorder: ProgramRecorder, x: RecordedRows, weights: AdaptedMatrix, residual: RecordedRows | None = None
) -> RecordedRows:
    return OPERATIONS.bind(recorder).linear(x, weights.base, residual, _shrink(recorder, x, weights.slots))


@OPERATIONS.register(ADAPTED)
def activated_linear(
    recorder: ProgramRecorder, x: RecordedRows, weights: AdaptedMatrix, activation: Activation
) -> RecordedRows:
    return OPERATIONS.bind(recorder).activated_linear(x, weights.base, activation, _shrink(recorder, x, weights.slots))


def _shrink(recorder: ProgramRecorder, x: RecordedRows, slots: LoraSlots) -> AddedTerms:
    """Its result is a left operand for each `MAX_DEPTH` of depth, with the rows in the order of the blocks' places."""
    is_paired, names = slots.dtype == torch.bfloat16, BATCH.names or ()
    element = "bfloat16_pairs" if is_paired else str(slots.dtype).removeprefix("torch.")
    count, shares = f"{x.count_field}_lora", min(_PANELS, -(-recorder.threads // _THREADS_A_BLOCK))
    sizes = 2 if is_paired else 1, 2 if is_paired and TARGET.bf16_dot else 1, slots.dtype.itemsize
    terms = torch.tensor([slots.table.data_ptr(), names.index(count), names.index(x.count_field), *sizes])
    recorder.kept.append(slots)
    shrunk = recorder.record(
        _shrink_task,
        x.resized(-(-slots.most_depth // MAX_DEPTH) * LEFT_STRIDE),
        element=element,
        grid=TaskGrid(count, 1, shares),
        scratch_floats=LORA_ROWS * (LEFT_STRIDE + slots.most_depth) + STRIP,
        source=x,
        terms=terms,
        shares=shares,
    )
    add_terms = jit.callback(_add_terms, numba.void(*[numba.int64] * 7, Pointer(element)))
    return AddedTerms(add_terms.address, terms, shrunk)


# The fields of `terms`. The two counts are indices into the batch.
_TABLE, _BLOCK_COUNT, _ROW_COUNT, _STEP_DEPTHS, _DEPTHS_A_FLOAT, _ELEMENT_BYTES = range(6)


@inline_kernel
def _block_of(terms: Any, counts: Any, number: int) -> Any:
    """Returns a block's slot, its first place, its rows and their number."""
    block = integers_at(counts[terms[_BLOCK_COUNT] + 1] + 8 * BLOCK_FIELDS * number)
    slot = integers_at(terms[_TABLE] + 8 * TABLE_FIELDS * block[0])
    return slot, block[1], integers_at(counts[terms[_BLOCK_COUNT] + 2] + 8 * block[1]), block[2]


@inline_kernel
def _shrunk_row(shrunk: int, terms: Any, counts: Any, place: int, depth: int) -> Any:
    return floats_at(shrunk) + (depth // MAX_DEPTH * counts[terms[_ROW_COUNT]] + place) * LEFT_STRIDE


@kernel
def _shrink_task(op: Any, batch: Any, task: Any, origin: Any) -> None:
    terms, counts, share = integers_at(op.terms), integers_at(batch.counts), task.number % op.shares
    slot, first_place, rows, height = _block_of(terms, counts, task.number // op.shares)
    first, end = slot[0] // LANES * share // op.shares, slot[0] // LANES * (share + 1) // op.shares
    if first == end:
        return
    zeros, weights = floats_at(task.scratch), origin + slot[1] // terms[_ELEMENT_BYTES]
    staged, sums, depths = zeros + STRIP, zeros + (STRIP + LORA_ROWS * LEFT_STRIDE), terms[_STEP_DEPTHS]
    for column in range(0, STRIP, LANES):
        store(zeros + column, splat(0.0))
    width, panel_stride = (end - first) * LANES, (op.source_width + depths - 1) // depths * depths * LANES
    for begin in range(0, op.source_width, MAX_DEPTH):
        count = min(MAX_DEPTH, op.source_width - begin)
        for place in range(height):
            source = floats_at(op.source) + (rows[place] * op.source_stride + begin)
            for column in range(0, count, LANES):
                value = first_lanes(load(source + column), count - column, 0.0)
                store_operand(staged + place * LEFT_STRIDE, column, value, weights)
        steps, panel = (count + depths - 1) // depths, first
        while panel < end:
            panels = _PANELS if end - panel >= _PANELS else min(2, end - panel)
            part, out = weights + (panel * panel_stride + begin * LANES), (sums + (panel - first) * LANES, width)
            ahead = (address_of(part) + _AHEAD_BYTES, count * LANES * terms[_ELEMENT_BYTES])
            right = (part, depths * LANES, panel_stride, steps, panels)
            multiply((staged, height), right, out if begin else (zeros, np.int64(0)), out, ahead)
            panel += panels
    for place in range(height):
        for depth in range(first * LANES, end * LANES, LANES):
            value = load(sums + (place * width + depth - first * LANES)) * load(floats_at(slot[2]) + depth)
            store_operand(
                _shrunk_row(op.target, terms, counts, first_place + place, depth), depth % MAX_DEPTH, value, weights
            )


@instruction(Pointer("float32"))
def _block_of_sums(b: Any) -> Any:
    return cgutils.alloca_once(b, F32, LORA_ROWS * STRIP)


@inline_kernel
def _copy_strip(source: Any, target: Any) -> None:
    for column in range(0, STRIP, LANES):
        store(target + column, load(source + column))


@kernel
def _add_terms(
    terms_at: int, counts_at: int, shrunk: int, first_row: int, height: int, strip: int, sums_at: int, origin: Any
) -> None:
    """Adds each row's term to its sums of one strip, for the rows of one of the product's tasks."""
    terms, counts, gathered = integers_at(terms_at), integers_at(counts_at), _block_of_sums()
    for number in range(counts[terms[_BLOCK_COUNT]]):
        slot, first_place, rows, end = _block_of(terms, counts, number)
        if not slot[0] or rows[end - 1] < first_row or rows[0] >= first_row + height:
            continue
        first = 0
        while rows[first] < first_row:
            first += 1
        while end > first and rows[end - 1] >= first_row + height:
            end -= 1
        if first == end:
            continue
        are_apart = rows[end - 1] - rows[first] >= end - first
        sums = gathered if are_apart else floats_at(sums_at) + (rows[first] - first_row) * STRIP
        for place in range(first, end if are_apart else first):
            _copy_strip(floats_at(sums_at) + (rows[place] - first_row) * STRIP, sums + (place - first) * STRIP)
        weights, halves = origin + slot[1] // terms[_ELEMENT_BYTES], integers_at(slot[3] + 16 * _HALF_FIELDS * strip)
        is_whole = halves[0] == halves[_HALF_FIELDS] and halves[1] == halves[_HALF_FIELDS + 1]
        for half in range(1 if is_whole else 2):
            low, high, offset = (
                halves[_HALF_FIELDS * half],
                halves[_HALF_FIELDS * half + 1],
                halves[_HALF_FIELDS * half + 2],
            )
            panels, out, depth = _PANELS if is_whole else _PANELS // 2, (sums + half * _HALF, np.int64(STRIP)), low
            while depth < high:
                count = min(high - depth, MAX_DEPTH - depth % MAX_DEPTH)
                left = _shrunk_row(shrunk, terms, counts, first_place + first, depth)
                left = left + (depth % MAX_DEPTH >> (terms[_DEPTHS_A_FLOAT] - 1))
                part, panel_stride = weights + (offset + (depth - low) * LANES), (high - low) * LANES
                ahead = (address_of(part + panels * panel_stride), count * LANES * terms[_ELEMENT_BYTES])
                right = (part, terms[_STEP_DEPTHS] * LANES, panel_stride, count >> (terms[_STEP_DEPTHS] - 1), panels)
                multiply((left, end - first), right, out, out, ahead)
                depth += count
        for place in range(first, end if are_apart else first):
            _copy_strip(sums + (place - first) * STRIP, floats_at(sums_at) + (rows[place] - first_row) * STRIP)
