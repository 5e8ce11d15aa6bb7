"""Linear layers and embeddings on quantized weights. A task is one block of rows times one strip of columns.

Order: bias, then the chain over the groups (see `quantized/products.py`), then the residual.
"""

from typing import Any

import numpy as np

from baton.kernels.activation import Activation
from baton.kernels.cpu.jit import kernel
from baton.kernels.cpu.ops.linear import activation_code, register_linear, write_strip
from baton.kernels.cpu.ops.quantized_packing import QuantizedPanels
from baton.kernels.cpu.quantized.inputs import PART
from baton.kernels.cpu.quantized.products import FEW_ROWS
from baton.kernels.cpu.quantized.routines import call, products_for, routine_addresses
from baton.kernels.cpu.recorder import OPERATIONS, ProgramRecorder, RecordedRows, TaskGrid, task_rows
from baton.kernels.cpu.records import STRIP
from baton.kernels.cpu.target import INTEGERS
from baton.kernels.cpu.vectors import (
    LANES,
    address_of,
    first_lanes,
    floats_at,
    integers_at,
    load,
    round_up,
    splat,
    store,
    words_at,
)
from baton.kernels.quantized import BLOCK, QUANTIZED

_MAX_BLOCK_ROWS = 128
_STAGED_BYTES = 384 << 10  # of a block of rows, which should stay in a core's L2 cache
_PANELS, _PART_BLOCKS = STRIP // LANES, PART // BLOCK


def _record(
    recorder: ProgramRecorder, x: RecordedRows, weights: QuantizedPanels, activation: Activation | None, residual: Any
) -> RecordedRows:
    assert x.width == weights.inputs
    products, (_, strips, panel_bytes) = products_for(weights.form, INTEGERS), weights.panels.shape
    row_bytes = -(-x.width // PART) * products.staged.size
    block_rows = max(48, min(_MAX_BLOCK_ROWS, _STAGED_BYTES // row_bytes))
    block_rows += -block_rows % products.tile_rows
    decoded_bytes = PART // weights.form.group * products.decoded_bytes
    return recorder.record(
        _linear_task,
        x.resized(weights.outputs),
        weights.panels,
        element="float32",
        grid=TaskGrid(x.count_field, block_rows, strips),
        scratch_floats=block_rows * STRIP + (decoded_bytes + (block_rows + products.tile_rows) * row_bytes) // 4,
        panel_bytes=panel_bytes,
        source=x,
        residual=residual,
        bias=weights.bias,
        order=weights.order,
        activation=activation_code(activation),
        block_rows=block_rows,
        tile_rows=products.tile_rows,
        tile_panels=products.tile_panels,
        strips=strips,
        blocks=weights.blocks,
        strip_bytes=panel_bytes,
        part_groups=PART // weights.form.group,
        staged_bytes=products.staged.size,
        decoded_bytes=decoded_bytes,
        **routine_addresses(weights.form, INTEGERS),
    )


register_linear(QUANTIZED, _record)


@kernel
def _stage_rows(op: Any, first: int, height: int, staged: int, spare: Any) -> None:
    """Stages the input rows, as [part][row]. A part that is short or reordered is first copied to `spare`."""
    for row in range(height):
        source = floats_at(op.source) + (first + row) * op.source_stride
        for begin in range(0, op.source_width, PART):
            part, count = source + begin, min(PART, op.source_width - begin)
            if op.order:
                for column in range(PART):
                    spare[column] = source[words_at(op.order)[begin + column]] if column < count else np.float32(0)
            elif count < PART:
                for column in range(0, PART, LANES):
                    store(
                        spare + column,
                        first_lanes(load(part + column), count - column, 0.0) if column < count else splat(0.0),
                    )
            at = staged + (begin // PART * height + row) * op.staged_bytes
            call(op.stage, (address_of(spare if op.order or count < PART else part), at))


@kernel
def _multiply_strip(op: Any, height: int, strip: int, staged: int, decoded: int, sums: int) -> None:
    panel_stride = op.strips * op.strip_bytes
    if height <= FEW_ROWS:
        for first in range(0, op.blocks, _PART_BLOCKS):
            call(op.few, (height, strip, panel_stride, first, min(_PART_BLOCKS, op.blocks - first), staged, sums))
            staged += height * op.staged_bytes
        return
    tiles = (height + op.tile_rows - 1) // op.tile_rows
    least, taller = divmod(height, tiles)  # evenly, since a last tile of few rows would wait on its own sums
    block_bytes = op.strip_bytes // op.blocks + 1
    ahead_step = block_bytes * _PART_BLOCKS // (tiles * op.part_groups) + 1
    for first in range(0, op.blocks, _PART_BLOCKS):
        blocks = min(_PART_BLOCKS, op.blocks - first)
        for panel in range(0, _PANELS, op.tile_panels):
            weights, row = strip + panel * panel_stride, 0
            call(op.decode, (weights, panel_stride, first, blocks, decoded))
            ahead = weights + (first + 2 * _PART_BLOCKS) * block_bytes
            for tile in range(tiles):
                rows, own = least + (tile < taller), sums + 4 * (row * STRIP + panel * LANES)
                call(
                    op.tile,
                    (rows, decoded, blocks, staged + row * op.staged_bytes, own, ahead, ahead_step, panel_stride),
                )
                row += rows
                ahead += ahead_step * (op.part_groups * blocks // _PART_BLOCKS)
        staged += height * op.staged_bytes
    call(op.finish, ())


@kernel
def _linear_task(op: Any, batch: Any, task: Any, panels: Any) -> None:
    rows, block, strip = task.items, task.number // op.strips, task.number % op.strips
    blocks = (rows + op.block_rows - 1) // op.block_rows
    even_share = round_up((rows + blocks - 1) // blocks, op.tile_rows)
    first = block * even_share
    height = min(even_share, rows - first)

    sums, decoded = floats_at(task.scratch), task.scratch + 4 * op.block_rows * STRIP
    staged = decoded + op.decoded_bytes
    if not 0 <= task.previous - block * op.strips < op.strips:  # otherwise these rows are staged already
        _stage_rows(op, first, height, staged, floats_at(decoded))
    for row in range(height):
        for column in range(0, STRIP, LANES):
            store(sums + (row * STRIP + column), load(floats_at(op.bias) + (strip * STRIP + column)))
    _multiply_strip(op, height, address_of(panels) + strip * op.strip_bytes, staged, decoded, task.scratch)
    write_strip(op, first, height, strip, sums)


@OPERATIONS.register(QUANTIZED)
def embed(recorder: ProgramRecorder, table: QuantizedPanels, scale: float = 1.0) -> RecordedRows:
    assert table.order is None
    _, strips, strip_bytes = table.panels.shape
    return recorder.record(
        _embed_task,
        RecordedRows(table.inputs, False),
        table.panels,
        element="float32",
        scratch_floats=table.blocks * BLOCK,
        scale=float(scale),
        strips=strips,
        strip_bytes=strip_bytes,
        blocks=table.blocks,
        skipped=table.skipped,
        look_up=routine_addresses(table.form, INTEGERS)["look_up"],
    )


@kernel
def _embed_task(op: Any, batch: Any, task: Any, panels: Any) -> None:
    for row in task_rows(task):
        target, virtual = floats_at(op.target) + row * op.target_stride, integers_at(batch.virtual_rows)[row]
        source, scale = floats_at(virtual), np.float32(1)
        if not virtual:
            token = integers_at(batch.tokens)[row]
            panel = address_of(panels) + (token % STRIP // LANES * op.strips + token // STRIP) * op.strip_bytes
            call(op.look_up, (panel, token % LANES, op.blocks, task.scratch))
            source, scale = floats_at(task.scratch) + op.skipped, np.float32(op.scale)
        for i in range(op.target_width):
            target[i] = source[i] * scale
