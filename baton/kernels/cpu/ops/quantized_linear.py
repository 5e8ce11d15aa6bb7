"""Linear layers and embeddings on quantized weights. A task is one block of rows times one strip of columns.

Order: bias, then the chain over the groups (see `quantized/products.py`), then the residual.
"""

from typing import Any

import numpy as np

from baton.kernels.activation import Activation
from baton.kernels.cpu.activations import activation_fields
from baton.kernels.cpu.jit import kernel
from baton.kernels.cpu.ops.linear import NO_TERMS, AddedTerms, register_linear, write_strip
from baton.kernels.cpu.ops.quantized_packing import QuantizedPanels
from baton.kernels.cpu.quantized.inputs import PART
from baton.kernels.cpu.quantized.products import FEW_ROWS
from baton.kernels.cpu.quantized.routines import call, products_for, routine_addresses
from baton.kernels.cpu.recorder import OPERATIONS, ProgramRecorder, RecordedRows, task_rows
from baton.kernels.cpu.records import STRIP
from baton.kernels.cpu.row_blocks import Grouping, bias_of, is_staged, offset_of, own_block, row_blocks, source_row
from baton.kernels.cpu.target import INTEGERS
from baton.kernels.cpu.vectors import (
    LANES,
    address_of,
    first_lanes,
    floats_at,
    integers_at,
    load,
    splat,
    store,
    words_at,
)
from baton.kernels.quantized import BLOCK, QUANTIZED

_MAX_BLOCK_ROWS = 128
_STAGED_BYTES = 384 << 10  # of a block of rows, which should stay in a core's L2 cache
_PANELS, _PART_BLOCKS = STRIP // LANES, PART // BLOCK


def _record(
    recorder: ProgramRecorder,
    x: RecordedRows,
    weights: QuantizedPanels,
    activation: Activation | None,
    residual: Any,
    grouping: Grouping | None = None,
    terms: AddedTerms = NO_TERMS,
) -> RecordedRows:
    assert x.width == weights.inputs
    products, (_, strips, panel_bytes) = products_for(weights.form, INTEGERS), weights.panels.shape
    row_bytes = -(-x.width // PART) * products.staged.size
    block_rows = max(48, min(_MAX_BLOCK_ROWS, _STAGED_BYTES // row_bytes))
    block_rows += -block_rows % products.tile_rows
    decoded_bytes = PART // weights.form.group * products.decoded_bytes
    scratch_floats = block_rows * STRIP + (decoded_bytes + (block_rows + products.tile_rows) * row_bytes) // 4
    return recorder.record(
        _linear_task,
        data=weights.panels,
        element="float32",
        residual=residual,
        order=weights.order,
        block_rows=block_rows,
        tile_rows=products.tile_rows,
        tile_panels=products.tile_panels,
        strips=strips,
        blocks=weights.blocks,
        strip_bytes=panel_bytes,
        part_groups=PART // weights.form.group,
        staged_bytes=products.staged.size,
        decoded_bytes=decoded_bytes,
        **terms._asdict(),
        **routine_addresses(weights.form, INTEGERS),
        **activation_fields(activation),
        **row_blocks(recorder, x, weights, block_rows, scratch_floats, grouping),
    )


register_linear(QUANTIZED, _record)


@kernel
def _stage_rows(op: Any, task: Any, first: int, height: int, expert: int, staged: int, spare: Any) -> None:
    """Stages the input rows, as [part][row]. A part that is short or reordered is first copied to `spare`."""
    order = words_at(op.order + 4 * expert * op.source_width)
    for row in range(height):
        source = source_row(op, task, first + row)
        for begin in range(0, op.source_width, PART):
            part, count = source + begin, min(PART, op.source_width - begin)
            if op.order:
                for column in range(PART):
                    spare[column] = source[order[begin + column]] if column < count else np.float32(0)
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
    (first, height, expert), strip = own_block(op, task, op.tile_rows), task.number % op.strips
    sums, decoded = floats_at(task.scratch), task.scratch + 4 * op.block_rows * STRIP
    staged = decoded + op.decoded_bytes
    if not is_staged(op, task):
        _stage_rows(op, task, first, height, expert, staged, floats_at(decoded))
    for row in range(height):
        for column in range(0, STRIP, LANES):
            store(sums + (row * STRIP + column), load(bias_of(op, expert) + (strip * STRIP + column)))
    weights = address_of(panels) + offset_of(op, expert) + strip * op.strip_bytes
    _multiply_strip(op, height, weights, staged, decoded, task.scratch)
    write_strip(op, batch, first, height, strip, sums)


@OPERATIONS.register(QUANTIZED)
def embed(recorder: ProgramRecorder, table: QuantizedPanels, scale: float = 1.0, is_input: bool = True) -> RecordedRows:
    assert table.order is None
    _, strips, strip_bytes = table.panels.shape
    return recorder.record(
        _embed_task,
        RecordedRows(table.inputs),
        table.panels,
        element="float32",
        scratch_floats=table.blocks * BLOCK,
        scale=float(scale),
        is_input=is_input,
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
        if not (virtual and op.is_input):
            token = 0 if virtual else integers_at(batch.tokens)[row]
            panel = address_of(panels) + (token % STRIP // LANES * op.strips + token // STRIP) * op.strip_bytes
            call(op.look_up, (panel, token % LANES, op.blocks, task.scratch))
            source, scale = floats_at(task.scratch) + op.skipped, np.float32(op.scale)
        for i in range(op.target_width):
            target[i] = source[i] * scale
