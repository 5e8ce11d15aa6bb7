"""Linear layers, plain and activated, on packed weights. A task is one block of rows times one strip of columns.

Order: bias, then the chain over the inputs (see matmul), then any adapter's term, then the residual.
"""

import math
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import numpy as np

from baton.kernels.activation import Activation
from baton.kernels.by_head import HeadMatrices
from baton.kernels.cpu.activations import GELU, RELU, SWIGLU, TANH, activation_fields, gated
from baton.kernels.cpu.elementary import gelu, relu, tanh, tanh_gelu
from baton.kernels.cpu.jit import kernel
from baton.kernels.cpu.matmul import LEFT_STRIDE, MAX_DEPTH, TILE_ROWS, multiply, store_operand, widen_step
from baton.kernels.cpu.ops.packing import PackedMatrix
from baton.kernels.cpu.quantized.routines import call
from baton.kernels.cpu.recorder import OPERATIONS, ProgramRecorder, RecordedRows
from baton.kernels.cpu.records import STRIP
from baton.kernels.cpu.row_blocks import (
    Grouping,
    bias_of,
    is_staged,
    offset_of,
    own_block,
    row_blocks,
    source_row,
    target_row,
)
from baton.kernels.cpu.target import IS_INTEL, TARGET
from baton.kernels.cpu.vectors import LANES, address_of, first_lanes, floats_at, load, store
from baton.kernels.dense import DENSE_FORMATS
from baton.kernels.experts import ExpertMatrices

MAX_BLOCK_ROWS = 96
_PANELS = STRIP // LANES
_HALF_STRIP = STRIP // 2
_STAGED_AT = MAX_BLOCK_ROWS * STRIP + MAX_DEPTH * LANES  # in a thread's scratch, after the sums and a widened panel
# A product of many rows prefetches the whole next strip. One of few rows is bound by memory: on Zen 3 it gains from
# prefetching the next lines, and on Ice Lake that hinders the core's own prefetcher, by a tenth.
_FEW_ROWS, _NEAR_BYTES = (5, 0) if IS_INTEL else (3, 512)
# A tile that is one panel wide reads one stream, which is too few for the memory's bandwidth. So panels take turns.
_TAKES_TURNS, _WIDE_TILE_ROWS, _TURN_STEPS = TARGET.accumulators == TILE_ROWS and not IS_INTEL, 2, 32


class AddedTerms(NamedTuple):
    """What makes a product add adapters' terms to each strip, while its sums are still in the L1 cache."""

    add_terms: int = 0  # the address of the function in `lora.py`, and two of its arguments
    terms: Any = None
    shrunk: RecordedRows | None = None


NO_TERMS = AddedTerms()


def register_linear(formats: Collection[str], record: Callable[..., RecordedRows]) -> None:
    """Registers the products for some formats. `record` takes the arguments of `_record`."""

    @OPERATIONS.register(formats)
    def linear(
        recorder: ProgramRecorder,
        x: RecordedRows,
        weights: Any,
        residual: RecordedRows | None = None,
        terms: AddedTerms = NO_TERMS,
    ) -> RecordedRows:
        assert residual is None or (residual.width, residual.count_field) == (weights.outputs, x.count_field)
        return record(recorder, x, weights, None, residual, terms=terms)

    @OPERATIONS.register(formats)
    def activated_linear(
        recorder: ProgramRecorder, x: RecordedRows, weights: Any, activation: Activation, terms: AddedTerms = NO_TERMS
    ) -> RecordedRows:
        return record(recorder, x, weights, activation, None, terms=terms)

    @OPERATIONS.register(formats)
    def expert_linear(
        recorder: ProgramRecorder,
        x: RecordedRows,
        choices: RecordedRows,
        experts: ExpertMatrices,
        activation: Activation | None = None,
    ) -> RecordedRows:
        layout, _, offsets = experts.stacked
        return record(recorder, x, layout, activation, None, Grouping(choices, experts.held, offsets))


def _record(
    recorder: ProgramRecorder,
    x: RecordedRows,
    weights: PackedMatrix,
    activation: Activation | None,
    residual: Any,
    grouping: Grouping | None = None,
    terms: AddedTerms = NO_TERMS,
) -> RecordedRows:
    assert x.width == weights.inputs
    fields = _product_fields(weights) | terms._asdict()
    blocks = row_blocks(recorder, x, weights, fields["block_rows"], fields.pop("scratch_floats"), grouping)
    return recorder.record(_linear_task, residual=residual, **fields, **activation_fields(activation), **blocks)


@OPERATIONS.register(DENSE_FORMATS)
def linear_by_head(recorder: ProgramRecorder, x: RecordedRows, weights: HeadMatrices) -> RecordedRows:
    fields = _product_fields(weights.stacked)
    fields |= row_blocks(recorder, x, weights.stacked, fields["block_rows"], fields.pop("scratch_floats"), None)
    fields["target"] = x.resized(weights.heads * weights.outputs)
    return recorder.record(_by_head_task, heads=weights.heads, **fields)


def _product_fields(weights: PackedMatrix) -> dict[str, Any]:
    inputs = weights.inputs
    parts = math.ceil(inputs / MAX_DEPTH)
    # Few enough rows to stay in a core's L2 cache, and enough to hide reading the weights from memory.
    block_rows = max(48, min(MAX_BLOCK_ROWS, 256 * 1024 // (4 * inputs) // TILE_ROWS * TILE_ROWS))
    # A tile that is one panel wide has no time to convert fp16 weights. It can split bf16 pairs on idle ports.
    widens_first = TARGET.accumulators == TILE_ROWS and weights.format == "float16"
    return weights.layout | {
        "data": weights.panels,
        "scratch_floats": _STAGED_AT + parts * block_rows * LEFT_STRIDE,
        "inputs": inputs,
        "block_rows": block_rows,
        "part_depths": math.ceil(inputs / parts / LANES) * LANES,  # the inputs are staged and multiplied in such parts
        "step_bytes": weights.panels.stride(2) * weights.panels.itemsize,
        "widen_from_rows": TILE_ROWS if widens_first else MAX_BLOCK_ROWS + 1,  # a panel is then converted to fp32 once
    }


register_linear(DENSE_FORMATS, _record)


@kernel
def _stage_rows(op: Any, task: Any, first: int, height: int, first_input: int, staged: Any, weights: Any) -> None:
    """Copies input rows into `staged`, as [part][row][LEFT_STRIDE]."""
    for row in range(height):
        source, line = source_row(op, task, first + row) + first_input, staged + row * LEFT_STRIDE
        for begin in range(0, op.inputs, op.part_depths):
            depths = min(op.part_depths, op.inputs - begin)
            for column in range(0, depths, LANES):
                store_operand(line, column, first_lanes(load(source + (begin + column)), depths - column, 0.0), weights)
            line = line + height * LEFT_STRIDE


@kernel
def _multiply_strip(op: Any, staged: Any, height: int, weights: Any, panels: int, bias: Any, sums: Any) -> None:
    """Multiplies the staged rows by a strip's first panels. Each part continues the chains left in `sums`."""
    widened = sums + MAX_BLOCK_ROWS * STRIP
    step_stride, part_steps = op.step_depths * LANES, op.part_depths // op.step_depths
    panel_stride, step_bytes = op.strips * op.steps * step_stride, op.step_bytes
    distance = _NEAR_BYTES if height <= _FEW_ROWS else op.steps * step_bytes
    widen = height >= op.widen_from_rows
    turn = part_steps
    if _TAKES_TURNS and _WIDE_TILE_ROWS < height < TILE_ROWS:
        turn, distance = _TURN_STEPS, _TURN_STEPS * step_bytes
    for first in range(0, op.steps, part_steps):
        steps = min(part_steps, op.steps - first)
        for panel in range(panels if widen else 1):
            part = weights + (panel * panel_stride + first * step_stride)
            out = (sums + panel * LANES, np.int64(STRIP))
            start = out if first else (bias + panel * LANES, np.int64(0))
            ahead = (address_of(part) + distance, steps * step_bytes)
            if widen:
                for step in range(steps):
                    widen_step(part + step * step_stride, widened + step * step_stride)
                multiply(
                    (staged, height),
                    (widened, np.int64(LANES), np.int64(0), steps * op.step_depths, np.int64(1)),
                    start,
                    out,
                    ahead,
                )
            else:
                for done in range(0, steps, turn):
                    count, at = min(turn, steps - done), part + done * step_stride
                    right = (at, step_stride, panel_stride, count, panels)
                    ahead = (address_of(at) + distance, count * step_bytes)
                    multiply((staged + done * op.step_depths, height), right, out if done else start, out, ahead)
        staged = staged + height * LEFT_STRIDE


@kernel
def write_strip(op: Any, batch: Any, first: int, height: int, strip: int, sums: Any) -> None:
    if op.add_terms:
        call(op.add_terms, (op.terms, batch.counts, op.shrunk, first, height, strip, address_of(sums), np.int64(0)))
    target, residual = floats_at(op.target), floats_at(op.residual)
    for row in range(height):
        line, offset = sums + row * STRIP, target_row(op, first + row) * op.target_stride
        if op.activation >= SWIGLU:
            for column in range(0, _HALF_STRIP, LANES):
                gate, up = load(line + column), load(line + (_HALF_STRIP + column))
                store(target + (offset + strip * _HALF_STRIP + column), gated(op, gate, up))
        elif op.activation == GELU:
            for column in range(0, STRIP, LANES):
                store(target + (offset + strip * STRIP + column), gelu(load(line + column)))
        elif op.activation:
            for column in range(0, STRIP, LANES):
                x = load(line + column)
                value = relu(x) if op.activation == RELU else tanh(x) if op.activation == TANH else tanh_gelu(x)
                store(target + (offset + strip * STRIP + column), value)
        else:
            for column in range(0, STRIP, LANES):
                at, value = offset + strip * STRIP + column, load(line + column)
                store(target + at, value + load(residual + at) if op.residual else value)


@kernel
def _linear_task(op: Any, batch: Any, task: Any, panels: Any) -> None:
    (first, height, expert), strip = own_block(op, task, TILE_ROWS), task.number % op.strips
    elements = op.step_depths * LANES  # of a step
    weights = panels + (offset_of(op, expert) * elements // op.step_bytes + strip * op.steps * elements)
    sums = floats_at(task.scratch)
    staged = sums + _STAGED_AT
    if not is_staged(op, task):
        _stage_rows(op, task, first, height, np.int64(0), staged, weights)
    # A rank's share often ends in half a strip. The rest of its sums only reach the row's padding.
    is_half = op.activation < SWIGLU and op.target_width - strip * STRIP <= _HALF_STRIP
    panels = np.int64(_PANELS // 2 if is_half else _PANELS)
    _multiply_strip(op, staged, height, weights, panels, bias_of(op, expert) + strip * STRIP, sums)
    write_strip(op, batch, first, height, strip, sums)


@kernel
def _by_head_task(op: Any, batch: Any, task: Any, panels: Any) -> None:
    (first, height, _), strip = own_block(op, task, TILE_ROWS), task.number % op.strips
    strips, outputs = op.strips // op.heads, op.target_width // op.heads  # of each head
    head, column = strip // strips, strip % strips * STRIP
    weights, sums = panels + strip * op.steps * op.step_depths * LANES, floats_at(task.scratch)
    staged = sums + _STAGED_AT
    if task.previous < 0 or task.previous // strips != task.number // strips:
        _stage_rows(op, task, first, height, head * (op.source_width // op.heads), staged, weights)
    _multiply_strip(op, staged, height, weights, np.int64(_PANELS), floats_at(op.bias), sums)
    for row in range(height):
        target = floats_at(op.target) + ((first + row) * op.target_stride + head * outputs + column)
        for i in range(min(STRIP, outputs - column)):
            target[i] = sums[row * STRIP + i]
