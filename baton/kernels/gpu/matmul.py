"""Matrix products, for one row or thousands, with any activation at their end.

Order: the inputs are cut into equal parts, whose number follows from the whole matrix's shape alone. Each part is one
ascending chain of 16-deep tensor-core steps (of FMAs in fp32), and the first part then takes the bias. Whoever reads
the result adds the parts in ascending order.

The weights are the left operand. So a tile is at least 64 high however few the tokens, and sm_90 always uses `wgmma`.

The product of a layer's experts is one launch, in one part. Its row tiles each have slots of one expert. The grid has
as many as any routing could need, so the host need not know it, and a tile that is left over reads no weights.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from baton.kernels.activation import Activation, is_gated
from baton.kernels.dense import DenseMatrix
from baton.kernels.gpu.device import Device
from baton.kernels.gpu.elementary import activate, apply_gate
from baton.kernels.quantized import QuantizedMatrix

PlainMatrix = DenseMatrix | QuantizedMatrix
# A narrow matrix is cut until one row's product has this many tiles: fewer cannot draw a large card's bandwidth.
_ENOUGH_TILES = 96
_MOST_PARTS, _LEAST_PART_INPUTS = 4, 512
_BAND = tl.constexpr(8)  # row tiles that run side by side, and so share the weights that they bring into L2


class MatmulTile(NamedTuple):
    rows: int
    outputs: int
    inputs: int
    warps: int
    stages: int
    is_persistent: bool = False  # see `persistent_matmul`


# The first sets the bits that the others must match. `tiles.fitted` cuts each down to what a card can hold.
_TENSOR_CORE_TILES = (
    MatmulTile(64, 64, 64, 4, 4),
    MatmulTile(16, 64, 256, 4, 4),
    MatmulTile(16, 64, 128, 4, 5),
    MatmulTile(32, 64, 128, 4, 4),
    MatmulTile(64, 64, 128, 4, 5),
    MatmulTile(64, 128, 64, 4, 4),
    MatmulTile(128, 64, 64, 4, 4),
    MatmulTile(128, 128, 64, 8, 4),
    MatmulTile(256, 128, 64, 8, 3),
    MatmulTile(128, 256, 64, 8, 4),
    MatmulTile(128, 128, 64, 8, 4, is_persistent=True),
    MatmulTile(256, 128, 64, 8, 3, is_persistent=True),
)
_FP32_TILES = (MatmulTile(64, 64, 32, 4, 3), MatmulTile(16, 64, 32, 4, 3))


def tiles_for(dtype: torch.dtype) -> tuple[MatmulTile, ...]:
    return _FP32_TILES if dtype == torch.float32 else _TENSOR_CORE_TILES


def parts_of(outputs: int, inputs: int, unit: int = 64) -> int:
    parts = 1
    while parts < _MOST_PARTS and parts * triton.cdiv(outputs, 64) < _ENOUGH_TILES:
        if inputs % (2 * parts * unit) or inputs < 2 * parts * _LEAST_PART_INPUTS:
            break
        parts *= 2
    return parts


class Grouping(NamedTuple):
    """What makes a product one of experts, whose matrices lie one under another."""

    choices: torch.Tensor
    slots: torch.Tensor  # as in `Choices`
    held: range

    def sizes(self, x: torch.Tensor) -> tuple[int, int, int, int, int]:
        """Returns the number of slots, and then the kernels' FIRST_EXPERT, EXPERTS, TOP_K and SLOTS_A_SOURCE."""
        tokens, top_k = len(self.choices), self.choices.shape[1] // 2
        return tokens * top_k, self.held.start, len(self.held), top_k, top_k if len(x) == tokens else 1


class Product(NamedTuple):
    """A product's result, its grid, and the arguments that its kernel passes on to `place_tile`."""

    out: torch.Tensor
    grid: tuple[int, int]
    rows: tuple[Any, ...]


def allocate_product(
    device: Device,
    x: torch.Tensor,
    matrix: PlainMatrix,
    activation: Activation | None,
    tile: MatmulTile,
    grouping: Grouping | None,
    unit: int = 64,
) -> Product:
    """If a product has several parts, each has a multiple of `unit` inputs."""
    rows, (height, inputs) = x.shape[0], matrix.shape
    parts = 1 if activation or grouping else parts_of(matrix.whole_outputs or height, inputs, unit)
    row_tiles = -(-rows // tile.rows)
    lists: tuple[Any, ...] = None, 0, 0, 0, 0
    if grouping:
        (rows, *sizes), experts = grouping.sizes(x), len(grouping.held)
        lists, height = (grouping.slots, *sizes), height // experts
        row_tiles = min(rows, experts + rows // tile.rows)
    outputs = height // 2 if is_gated(activation) else height
    out = device.empty(parts, rows, outputs, dtype=x.dtype if activation else torch.float32)
    return Product(out, (row_tiles * -(-height // tile.outputs), parts), (rows, *lists))


def multiply(
    device: Device,
    x: torch.Tensor,
    matrix: DenseMatrix,
    activation: Activation | None,
    tile: MatmulTile,
    grouping: Grouping | None = None,
) -> torch.Tensor:
    """Returns [parts, rows, outputs] in fp32; after an activation, one part in the weights' dtype."""
    out, grid, rows = allocate_product(device, x, matrix, activation, tile, grouping)
    (parts, _, outputs), inputs = out.shape, x.shape[1]
    args = x, matrix.weight, matrix.bias, out, *rows, -(-inputs // parts // tile.inputs)
    shape = outputs, inputs, inputs // parts, activation or "", is_gated(activation)
    sides = tile.rows, tile.outputs, tile.inputs
    device.launch(product, grid, *args, *shape, *sides, warps=tile.warps, stages=tile.stages)
    return out


@triton.jit(do_not_specialize=["rows", "steps"])
def product(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: tl.int32,
    slots: tl.tensor,
    FIRST_EXPERT: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    SLOTS_A_SOURCE: tl.constexpr,
    steps: tl.int32,  # not a constant, or the compiler unrolls a short loop until it spills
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
    part, depth = tl.program_id(1), tl.arange(0, TILE_INPUTS)
    left = weight + line.to(tl.int64)[:, None] * INPUTS + (part * PART_INPUTS + depth)[None, :]
    right = x + read[None, :] * INPUTS + (part * PART_INPUTS + depth)[:, None]

    sums = tl.full([TILE_OUTPUTS, TILE_ROWS], 0.0, tl.float32)
    for step in range(steps):
        if PART_INPUTS % TILE_INPUTS == 0:
            weights, inputs = tl.load(left), tl.load(right)
        else:
            inside = depth < PART_INPUTS - step * TILE_INPUTS
            weights, inputs = tl.load(left, inside[None, :], 0.0), tl.load(right, inside[:, None], 0.0)
        sums = tl.dot(weights, inputs, sums, input_precision="ieee")
        left += TILE_INPUTS
        right += TILE_INPUTS
    finish_tile(sums, bias, out, rows, row, first, line, OUTPUTS, ACTIVATION, IS_GATED, TILE_ROWS, TILE_OUTPUTS)


@triton.constexpr_function
def _power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


@triton.jit
def _expert_tile(
    rows: tl.tensor,
    slots: tl.tensor,
    tile: tl.tensor,
    FIRST_EXPERT: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    TILE_ROWS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns a row tile's expert among the held ones, its slots with `rows` for a gap, and whether it has any."""
    held = tl.arange(0, _power_of_two(EXPERTS))
    stride = (1 + rows // TOP_K).to(tl.int64)
    tiles = (tl.load(slots + (FIRST_EXPERT + held) * stride, held < EXPERTS, 0) + TILE_ROWS - 1) // TILE_ROWS
    is_before = (tl.cumsum(tiles, 0) <= tile) & (held < EXPERTS - 1)
    expert = tl.sum(is_before.to(tl.int32), 0)
    first, own = (tile - tl.sum(tl.where(is_before, tiles, 0), 0)) * TILE_ROWS, slots + (FIRST_EXPERT + expert) * stride
    place, count = first + tl.arange(0, TILE_ROWS), tl.load(own)
    return expert, tl.load(own + 1 + place, place < count, rows), first < count


@triton.jit
def banded_tile(
    tile: tl.tensor, rows: tl.tensor, OUTPUTS: tl.constexpr, TILE_ROWS: tl.constexpr, WRITTEN: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the first row and the first output of the tile with this number."""
    ACROSS: tl.constexpr = (OUTPUTS + WRITTEN - 1) // WRITTEN
    band, within = tile // (_BAND * ACROSS), tile % (_BAND * ACROSS)
    height = tl.minimum((rows + TILE_ROWS - 1) // TILE_ROWS - band * _BAND, _BAND)
    return (band * _BAND + within % height) * TILE_ROWS, within // height * WRITTEN


@triton.jit
def place_tile(
    rows: tl.tensor,
    slots: tl.tensor,
    FIRST_EXPERT: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    SLOTS_A_SOURCE: tl.constexpr,
    steps: tl.tensor,
    OUTPUTS: tl.constexpr,
    IS_GATED: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Returns the rows that this program writes and reads, its first output, its lines of weights, and its steps."""
    WRITTEN: tl.constexpr = TILE_OUTPUTS // 2 if IS_GATED else TILE_OUTPUTS
    ACROSS: tl.constexpr = (OUTPUTS + WRITTEN - 1) // WRITTEN
    if slots is None:
        first_row, first = banded_tile(tl.program_id(0), rows, OUTPUTS, TILE_ROWS, WRITTEN)
        row = first_row + tl.arange(0, TILE_ROWS)
        read = tl.minimum(row, rows - 1)
    else:
        tile = tl.program_id(0) // ACROSS
        expert, row, has_slots = _expert_tile(rows, slots, tile, FIRST_EXPERT, EXPERTS, TOP_K, TILE_ROWS)
        read, first = tl.minimum(row, rows - 1) // SLOTS_A_SOURCE, tl.program_id(0) % ACROSS * WRITTEN
        steps = tl.where(has_slots, steps, 0)
    lane = tl.arange(0, TILE_OUTPUTS)
    # Past an edge the last line is read again, and never stored.
    if IS_GATED:
        # Eight gates, then their eight ups: a tensor core leaves lines 8 apart in one thread.
        line = tl.minimum(first + lane // 16 * 8 + lane % 8, OUTPUTS - 1) + lane // 8 % 2 * OUTPUTS
    else:
        line = tl.minimum(first + lane, OUTPUTS - 1)
    if slots is not None:
        line += expert * (2 * OUTPUTS if IS_GATED else OUTPUTS)
    return row, read.to(tl.int64), first, line, steps


@triton.jit
def finish_tile(
    sums: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    row: tl.tensor,
    first: tl.tensor,
    line: tl.tensor,
    OUTPUTS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    IS_GATED: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
) -> None:
    WRITTEN: tl.constexpr = TILE_OUTPUTS // 2 if IS_GATED else TILE_OUTPUTS
    y = with_bias(sums, bias, line)
    if IS_GATED:
        pairs = tl.permute(tl.reshape(y, [TILE_ROWS, WRITTEN // 8, 2, 8]), (0, 1, 3, 2))
        gate, up = tl.split(tl.reshape(pairs, [TILE_ROWS, WRITTEN, 2]))
        y = apply_gate(gate, up, ACTIVATION)
    elif ACTIVATION != "":
        y = activate(y, ACTIVATION)
    store_tile(y, out, rows, row, first, OUTPUTS)


@triton.jit
def with_bias(sums: tl.tensor, bias: tl.tensor, line: tl.tensor) -> tl.tensor:
    """Returns [rows, lines], with any bias added in the first part."""
    # Transposed first: the compiler folds a sum that directly follows a lone dot into the start of its chain.
    y = tl.trans(sums)
    if bias is not None:
        y += tl.load(bias + line, tl.program_id(1) == 0, 0.0).to(tl.float32)[None, :]
    return y


@triton.jit
def store_tile(
    y: tl.tensor, out: tl.tensor, rows: tl.tensor, row: tl.tensor, first: tl.tensor, OUTPUTS: tl.constexpr
) -> None:
    column = first + tl.arange(0, y.shape[1])
    places = out + (tl.program_id(1).to(tl.int64) * rows + row)[:, None] * OUTPUTS + column[None, :]
    tl.store(places, y.to(out.dtype.element_ty), (row < rows)[:, None] & (column < OUTPUTS)[None, :])
