"""Linear layers, plain and activated, on packed weights. A task is one block of rows times one strip of columns.

Order: bias, then the chain over the inputs (see matmul), then the residual.
"""

import math
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from baton.kernels.activation import Activation
from baton.kernels.cpu.elementary import gelu, relu, silu, tanh, tanh_gelu
from baton.kernels.cpu.jit import kernel
from baton.kernels.cpu.matmul import LEFT_STRIDE, MAX_DEPTH, TILE_ROWS, multiply, store_operand, widen_step
from baton.kernels.cpu.ops.packing import PackedMatrix
from baton.kernels.cpu.recorder import OPERATIONS, ProgramRecorder, RecordedRows, TaskGrid
from baton.kernels.cpu.records import STRIP
from baton.kernels.cpu.target import IS_INTEL, TARGET
from baton.kernels.cpu.vectors import LANES, address_of, first_lanes, floats_at, load, round_up, store
from baton.kernels.dense import DENSE_FORMATS

_ACTIVATIONS = None, "gelu", "gelu_new", "relu", "tanh", "silu", "gelu_tanh"  # the last two have a gate
GELU, RELU, TANH, SWIGLU, GEGLU = map(_ACTIVATIONS.index, ("gelu", "relu", "tanh", "silu", "gelu_tanh"))
activation_code = _ACTIVATIONS.index
MAX_BLOCK_ROWS = 96
_PANELS = STRIP // LANES
_HALF_STRIP = STRIP // 2
# A product of many rows prefetches the whole next strip. One of few rows is bound by memory: on Zen 3 it gains from
# prefetching the next lines, and on Ice Lake that hinders the core's own prefetcher, by a tenth.
_FEW_ROWS, _NEAR_BYTES = (5, 0) if IS_INTEL else (3, 512)
# A tile that is one panel wide reads one stream, which is too few for the memory's bandwidth. So panels take turns.
_TAKES_TURNS, _WIDE_TILE_ROWS, _TURN_STEPS = TARGET.accumulators == TILE_ROWS and not IS_INTEL, 2, 32


def register_linear(formats: Collection[str], record: Callable[..., RecordedRows]) -> None:
    """Registers both products for some formats. `record` takes the arguments of `_record`."""

    @OPERATIONS.register(formats)
    def linear(
        recorder: ProgramRecorder, x: RecordedRows, weights: Any, residual: RecordedRows | None = None
    ) -> RecordedRows:
        assert residual is None or (residual.width, residual.on_logit_rows) == (weights.outputs, x.on_logit_rows)
        return record(recorder, x, weights, None, residual)

    @OPERATIONS.register(formats)
    def activated_linear(
        recorder: ProgramRecorder, x: RecordedRows, weights: Any, activation: Activation
    ) -> RecordedRows:
        return record(recorder, x, weights, activation, None)


def _record(
    recorder: ProgramRecorder, x: RecordedRows, weights: PackedMatrix, activation: Activation | None, residual: Any
) -> RecordedRows:
    assert x.width == weights.inputs
    parts, layout = math.ceil(x.width / MAX_DEPTH), weights.layout
    # Few enough rows to stay in a core's L2 cache, and enough to hide reading the weights from memory.
    block_rows = max(48, min(MAX_BLOCK_ROWS, 256 * 1024 // (4 * x.width) // TILE_ROWS * TILE_ROWS))
    # A tile that is one panel wide has no time to convert fp16 weights. It can split bf16 pairs on idle ports.
    widens_first = TARGET.accumulators == TILE_ROWS and weights.format == "float16"
    return recorder.record(
        _linear_task,
        x.resized(weights.outputs),
        weights.panels,
        grid=TaskGrid(x.count_field, block_rows, layout["strips"]),
        scratch_floats=MAX_BLOCK_ROWS * STRIP + MAX_DEPTH * LANES + parts * block_rows * LEFT_STRIDE,
        panel_bytes=weights.panels.stride(1) * weights.panels.itemsize,
        source=x,
        residual=residual,
        bias=weights.bias,
        activation=activation_code(activation),
        block_rows=block_rows,
        part_depths=math.ceil(x.width / parts / LANES) * LANES,  # the inputs are staged and multiplied in such parts
        step_bytes=weights.panels.stride(2) * weights.panels.itemsize,
        widen_from_rows=TILE_ROWS if widens_first else MAX_BLOCK_ROWS + 1,  # a panel is then converted to fp32 once
        **layout,
    )


register_linear(DENSE_FORMATS, _record)


@kernel
def _stage_rows(op: Any, first: int, height: int, staged: Any, weights: Any) -> None:
    """Copies input rows into `staged`, as [part][row][LEFT_STRIDE]."""
    for begin in range(0, op.source_width, op.part_depths):
        depths = min(op.part_depths, op.source_width - begin)
        for row in range(first, first + height):
            source = floats_at(op.source) + (row * op.source_stride + begin)
            for column in range(0, depths, LANES):
                store_operand(staged, column, first_lanes(load(source + column), depths - column, 0.0), weights)
            staged = staged + LEFT_STRIDE


@kernel
def _multiply_strip(op: Any, staged: Any, height: int, weights: Any, bias: Any, sums: Any, widened: Any) -> None:
    """Multiplies the staged rows by one strip. Each part continues the chains that the last one left in `sums`."""
    step_stride, part_steps = op.step_depths * LANES, op.part_depths // op.step_depths
    panel_stride, step_bytes = op.strips * op.steps * step_stride, op.step_bytes
    distance = _NEAR_BYTES if height <= _FEW_ROWS else op.steps * step_bytes
    widen = height >= op.widen_from_rows
    turn = part_steps
    if _TAKES_TURNS and _WIDE_TILE_ROWS < height < TILE_ROWS:
        turn, distance = _TURN_STEPS, _TURN_STEPS * step_bytes
    for first in range(0, op.steps, part_steps):
        steps = min(part_steps, op.steps - first)
        for panel in range(_PANELS if widen else 1):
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
                    right = (at, step_stride, panel_stride, count, np.int64(_PANELS))
                    ahead = (address_of(at) + distance, count * step_bytes)
                    multiply((staged + done * op.step_depths, height), right, out if done else start, out, ahead)
        staged = staged + height * LEFT_STRIDE


@kernel
def write_strip(op: Any, first: int, height: int, strip: int, sums: Any) -> None:
    target, residual = floats_at(op.target), floats_at(op.residual)
    for row in range(height):
        line, offset = sums + row * STRIP, (first + row) * op.target_stride
        if op.activation >= SWIGLU:
            for column in range(0, _HALF_STRIP, LANES):
                gate, up = load(line + column), load(line + (_HALF_STRIP + column))
                activated = tanh_gelu(gate) if op.activation == GEGLU else silu(gate)
                store(target + (offset + strip * _HALF_STRIP + column), activated * up)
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
    rows, block, strip = task.items, task.number // op.strips, task.number % op.strips
    blocks = (rows + op.block_rows - 1) // op.block_rows
    even_share = round_up((rows + blocks - 1) // blocks, TILE_ROWS)
    first = block * even_share
    height = min(even_share, rows - first)

    weights = panels + strip * op.steps * op.step_depths * LANES
    sums = floats_at(task.scratch)
    widened = sums + MAX_BLOCK_ROWS * STRIP
    staged = widened + MAX_DEPTH * LANES
    if not 0 <= task.previous - block * op.strips < op.strips:  # otherwise these rows are staged already
        _stage_rows(op, first, height, staged, weights)
    _multiply_strip(op, staged, height, weights, floats_at(op.bias) + strip * STRIP, sums, widened)
    write_strip(op, first, height, strip, sums)
