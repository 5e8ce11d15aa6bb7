"""Operations that combine the products of two matrices."""

import triton
import triton.language as tl

from baton.kernels.activation import Activation
from baton.kernels.gpu.elementary import apply_gate
from baton.kernels.gpu.launcher import OPERATIONS, Launcher, LazySum
from baton.kernels.gpu.rowwise import cover, own_tile
from baton.kernels.joined import register_products

register_products(OPERATIONS)


@OPERATIONS.register()
def join_columns(gpu: Launcher, left: LazySum, right: LazySum) -> LazySum:
    (_, rows, first), second = left.parts.shape, right.parts.shape[2]
    out, (grid, tile) = gpu.device.empty(1, rows, first + second), cover(rows, first + second)
    gpu.device.launch(side_by_side, grid, gpu.settled(left), gpu.settled(right), out, rows, first, second, *tile)
    return LazySum(out)


@OPERATIONS.register()
def gate(gpu: Launcher, gates: LazySum, ups: LazySum, activation: Activation) -> LazySum:
    _, rows, width = gates.parts.shape
    out, (grid, tile) = gpu.device.empty(1, rows, width, dtype=gpu.dtype), cover(rows, width)
    gpu.device.launch(gated, grid, gpu.settled(gates), gpu.settled(ups), out, rows, activation, width, 0, *tile)
    return LazySum(out)


@OPERATIONS.register()
def gate_halves(gpu: Launcher, x: LazySum, activation: Activation) -> LazySum:
    both, rows, width = gpu.settled(x), x.parts.shape[1], x.parts.shape[2] // 2
    out, (grid, tile) = gpu.device.empty(1, rows, width, dtype=gpu.dtype), cover(rows, width)
    gpu.device.launch(gated, grid, both, both, out, rows, activation, width, width, *tile)
    return LazySum(out)


@triton.jit(do_not_specialize=["rows"])
def side_by_side(
    left: tl.tensor,
    right: tl.tensor,
    out: tl.tensor,
    rows: tl.int32,
    LEFT: tl.constexpr,
    RIGHT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column, live = own_tile(rows, LEFT + RIGHT, ROWS, COLUMNS)
    first = tl.load(left + row * LEFT + column, live & (column < LEFT), 0.0)
    second = tl.load(right + row * RIGHT + column - LEFT, live & (column >= LEFT), 0.0)
    tl.store(out + row * (LEFT + RIGHT) + column, tl.where(column < LEFT, first, second), live)


@triton.jit(do_not_specialize=["rows"])
def gated(
    gates: tl.tensor,
    ups: tl.tensor,
    out: tl.tensor,
    rows: tl.int32,
    ACTIVATION: tl.constexpr,
    WIDTH: tl.constexpr,
    FIRST_UP: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column, live = own_tile(rows, WIDTH, ROWS, COLUMNS)
    place = row * (FIRST_UP + WIDTH) + column
    y = apply_gate(tl.load(gates + place, live, 0.0), tl.load(ups + FIRST_UP + place, live, 0.0), ACTIVATION)
    tl.store(out + row * WIDTH + column, y.to(out.dtype.element_ty), live)
