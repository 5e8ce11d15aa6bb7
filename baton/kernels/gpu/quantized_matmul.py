"""Matrix products on quantized weights, with the parts and the tiles of the dense ones.

Order: each weight is dequantized in registers and rounded to the model's dtype, and then the order is the dense one.
On FP8 tensor cores the inputs are rounded to E4M3, with a scale for each token and 128 inputs. A part is then one
ascending chain over those spans, each of which adds (its sum * the weights' scale) * the inputs' scale.
"""

import torch
import triton
import triton.language as tl

from baton.kernels.activation import Activation, is_gated
from baton.kernels.gpu.dequantize import dequantized, stored_args
from baton.kernels.gpu.device import Device
from baton.kernels.gpu.matmul import Grouping, MatmulTile, allocate_product, finish_tile, place_tile
from baton.kernels.gpu.rowwise import cover, own_tile
from baton.kernels.quantized import BLOCK, QuantizedMatrix

_FP8_SPAN = tl.constexpr(128)
_FP8_LARGEST = tl.constexpr(448.0)
_ROUNDED_ROWS = 16  # by one program
_LONGEST_SIDE = 128


def uses_fp8_cores(device: Device, matrix: QuantizedMatrix, dtype: torch.dtype) -> bool:
    form = matrix.form
    is_fp8 = form.levels == "fp8" and form.span >= _FP8_SPAN.value and matrix.order is None
    return is_fp8 and device.has_fp8 and dtype != torch.float32


def narrowed(device: Device, matrix: QuantizedMatrix, dtype: torch.dtype, tile: MatmulTile) -> MatmulTile:
    """Returns the nearest tile that leaves a thread the registers to dequantize in, or to scale each span's sums."""
    rows, outputs, inputs = (min(side, _LONGEST_SIDE) for side in tile[:3])
    if uses_fp8_cores(device, matrix, dtype):
        inputs = _FP8_SPAN.value
    return tile._replace(rows=rows, outputs=outputs, inputs=inputs)


def shared_bytes(device: Device, matrix: QuantizedMatrix, dtype: torch.dtype, tile: MatmulTile) -> tuple[int, int]:
    """Returns the most shared memory that a program takes for each buffer of its pipeline, and beside them."""
    form, weights = matrix.form, tile.outputs * tile.inputs
    if uses_fp8_cores(device, matrix, dtype):
        return (tile.rows + tile.outputs) * (tile.inputs + 4), 0
    # Scales of under four bytes are not loaded ahead.
    scales = weights // form.group * form.scales_a_span * 4 if form.scale == "float32" else 0
    return tile.rows * tile.inputs * dtype.itemsize + weights * form.bits // 8 + scales, weights * dtype.itemsize


def multiply(
    device: Device,
    x: torch.Tensor,
    matrix: QuantizedMatrix,
    activation: Activation | None,
    tile: MatmulTile,
    grouping: Grouping | None = None,
) -> torch.Tensor:
    """Returns what `matmul.multiply` does."""
    if matrix.order is not None:
        x = _reordered(device, x, matrix.order, grouping)
    rows, inputs = x.shape
    is_fp8, shape = uses_fp8_cores(device, matrix, x.dtype), (activation or "", is_gated(activation))
    unit = _FP8_SPAN.value if is_fp8 else 2 * BLOCK
    out, grid, placed = allocate_product(device, x, matrix, activation, tile, grouping, unit)
    parts, _, outputs = out.shape
    options = {"warps": tile.warps, "stages": tile.stages}
    if is_fp8:
        (codes, scales, _), spans = matrix.rows, -(-inputs // _FP8_SPAN.value)
        rounded, factors = (
            device.empty(rows, spans * _FP8_SPAN.value, dtype=torch.float8_e4m3fn),
            device.empty(rows, spans),
        )
        device.launch(
            round_inputs, (-(-rows // _ROUNDED_ROWS), spans), x, rounded, factors, rows, inputs, _ROUNDED_ROWS
        )
        tensors = rounded, factors, codes.view(torch.float8_e4m3fn), scales, matrix.bias, out
        sizes = *placed, spans // parts, outputs, codes.shape[1] * BLOCK, matrix.form.span
        device.launch(fp8_product, grid, *tensors, *sizes, *shape, tile.rows, tile.outputs, **options)
        return out
    args = x, matrix.bias, out, *placed, -(-inputs // parts // tile.inputs), outputs, inputs, inputs // parts
    device.launch(quantized_product, grid, *stored_args(matrix), *args, *shape, *tile[:3], **options)
    return out


def _reordered(device: Device, x: torch.Tensor, order: torch.Tensor, grouping: Grouping | None) -> torch.Tensor:
    """Puts the inputs in the weights' order. Each expert has its own, so there is then a row for each slot."""
    rows, *sizes = grouping.sizes(x) if grouping else (len(x), 0, 1, 1, 1)
    inputs, choices = x.shape[1], grouping.choices if grouping else None
    out, (grid, tile) = device.empty(rows, inputs, dtype=x.dtype), cover(rows, inputs)
    device.launch(reorder, grid, x, order, choices, out, rows, *sizes, inputs, *tile)
    return out


@triton.jit(do_not_specialize=["rows", "steps"])
def quantized_product(
    codes: tl.tensor,
    scales: tl.tensor,
    subscales: tl.tensor,
    BLOCKS: tl.constexpr,
    FORM: tl.constexpr,
    x: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: tl.int32,
    slots: tl.tensor,
    FIRST_EXPERT: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    SLOTS_A_SOURCE: tl.constexpr,
    steps: tl.int32,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    PART_INPUTS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    IS_GATED: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
) -> None:
    row, read, first, line, steps = place_tile(
        rows, slots, FIRST_EXPERT, EXPERTS, TOP_K, SLOTS_A_SOURCE, steps, OUTPUTS, IS_GATED, TILE_ROWS, TILE_OUTPUTS
    )
    begin, depth = tl.program_id(1) * PART_INPUTS, tl.arange(0, TILE_INPUTS)
    right = x + read[None, :] * INPUTS + (begin + depth)[:, None]
    end_block = (begin + PART_INPUTS + 31) // 32
    sums = tl.full([TILE_OUTPUTS, TILE_ROWS], 0.0, tl.float32)
    for step in range(steps):
        block = begin // 32 + step * (TILE_INPUTS // 32)
        weights = dequantized(
            codes, scales, subscales, BLOCKS, FORM, line.to(tl.int64), block, end_block, TILE_OUTPUTS, TILE_INPUTS
        )
        if PART_INPUTS % TILE_INPUTS == 0:
            inputs = tl.load(right)
        else:
            inputs = tl.load(right, (depth < PART_INPUTS - step * TILE_INPUTS)[:, None], 0.0)
        sums = tl.dot(weights.to(inputs.dtype), inputs, sums, input_precision="ieee")
        right += TILE_INPUTS
    finish_tile(sums, bias, out, rows, row, first, line, OUTPUTS, ACTIVATION, IS_GATED, TILE_ROWS, TILE_OUTPUTS)


@triton.jit(do_not_specialize=["rows", "steps"])
def fp8_product(
    x: tl.tensor,
    factors: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: tl.int32,
    slots: tl.tensor,
    FIRST_EXPERT: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    SLOTS_A_SOURCE: tl.constexpr,
    steps: tl.int32,
    OUTPUTS: tl.constexpr,
    STORED: tl.constexpr,  # inputs of a row of weights, with their padding
    SPAN: tl.constexpr,
    ACTIVATION: tl.constexpr,
    IS_GATED: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
) -> None:
    STEPS: tl.constexpr = (STORED + _FP8_SPAN - 1) // _FP8_SPAN
    row, read, first, line, steps = place_tile(
        rows, slots, FIRST_EXPERT, EXPERTS, TOP_K, SLOTS_A_SOURCE, steps, OUTPUTS, IS_GATED, TILE_ROWS, TILE_OUTPUTS
    )
    depth = tl.arange(0, _FP8_SPAN)
    sums = tl.full([TILE_OUTPUTS, TILE_ROWS], 0.0, tl.float32)
    for done in range(steps):
        step = tl.program_id(1) * steps + done
        left = weight + line.to(tl.int64)[:, None] * STORED + (step * _FP8_SPAN + depth)[None, :]
        weights = (
            tl.load(left)
            if STORED == STEPS * _FP8_SPAN
            else tl.load(left, (step * _FP8_SPAN + depth < STORED)[None, :], 0.0)
        )
        inputs = tl.load(x + (read[None, :] * STEPS + step) * _FP8_SPAN + depth[:, None])
        scale = tl.load(scales + line.to(tl.int64) * ((STORED + SPAN - 1) // SPAN) + step // (SPAN // _FP8_SPAN)).to(
            tl.float32
        )
        sums += tl.dot(weights, inputs) * scale[:, None] * tl.load(factors + read * STEPS + step)[None, :]
    finish_tile(sums, bias, out, rows, row, first, line, OUTPUTS, ACTIVATION, IS_GATED, TILE_ROWS, TILE_OUTPUTS)


@triton.jit(do_not_specialize=["rows"])
def round_inputs(
    x: tl.tensor, out: tl.tensor, factors: tl.tensor, rows: tl.int32, INPUTS: tl.constexpr, ROWS: tl.constexpr
) -> None:
    row, span = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.program_id(1)
    depth, place = tl.arange(0, _FP8_SPAN)[None, :], row * ((INPUTS + _FP8_SPAN - 1) // _FP8_SPAN) + span
    column = span * _FP8_SPAN + depth
    values = tl.load(x + row * INPUTS + column, (row < rows) & (column < INPUTS), 0.0).to(tl.float32)
    factor = tl.maximum(tl.max(tl.abs(values), 1, keep_dims=True), 1e-30) * (1.0 / _FP8_LARGEST)
    tl.store(factors + place, factor, row < rows)
    tl.store(out + place * _FP8_SPAN + depth, tl.div_rn(values, factor).to(tl.float8e4nv), row < rows)


@triton.jit(do_not_specialize=["rows"])
def reorder(
    x: tl.tensor,
    order: tl.tensor,
    choices: tl.tensor,
    out: tl.tensor,
    rows: tl.int32,
    FIRST_EXPERT: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    SLOTS_A_SOURCE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column, live = own_tile(rows, WIDTH, ROWS, COLUMNS)
    expert = row * 0
    if choices is not None:
        chosen = tl.load(choices + row // TOP_K * (2 * TOP_K) + row % TOP_K, row < rows, 0.0).to(tl.int64)
        expert = tl.minimum(tl.maximum(chosen - FIRST_EXPERT, 0), EXPERTS - 1)
    source = tl.load(order + expert * WIDTH + column, live, 0)
    tl.store(out + row * WIDTH + column, tl.load(x + row // SLOTS_A_SOURCE * WIDTH + source, live), live)
