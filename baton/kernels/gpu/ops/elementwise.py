"""Operations on each element alone."""

import triton
import triton.language as tl

from baton.kernels.gpu.elementary import activate
from baton.kernels.gpu.launcher import OPERATIONS, Launcher, LazySum
from baton.kernels.gpu.rowwise import cover, load_sum, own_tile


@OPERATIONS.register()
def scale_and_add(gpu: Launcher, x: LazySum, scale: float, residual: LazySum | None = None) -> LazySum:
    return LazySum(_map(gpu, x, range(x.parts.shape[2]), scale).parts, gpu.residual(residual))


@OPERATIONS.register()
def soft_cap(gpu: Launcher, x: LazySum, cap: float) -> LazySum:
    return _map(gpu, x, range(x.parts.shape[2]), cap, 1 / cap)


@OPERATIONS.register()
def take_columns(gpu: Launcher, x: LazySum, columns: range) -> LazySum:
    return _map(gpu, x, columns, 1.0)


def _map(gpu: Launcher, x: LazySum, columns: range, scale: float, inner_scale: float | None = None) -> LazySum:
    parts, rows, width = (source := gpu.parts(x)).shape
    out, (grid, tile) = gpu.device.empty(1, rows, len(columns)), cover(rows, len(columns))
    args = source, out, rows, columns.start, scale, inner_scale or 1.0, inner_scale is not None
    gpu.device.launch(scale_columns, grid, *args, parts, width, len(columns), *tile)
    return LazySum(out)


@triton.jit(do_not_specialize=["rows", "first"])
def scale_columns(
    parts: tl.tensor,
    out: tl.tensor,
    rows: tl.int32,
    first: tl.int32,
    scale: tl.float32,
    inner_scale: tl.float32,
    HAS_TANH: tl.constexpr,
    PARTS: tl.constexpr,
    SOURCE_WIDTH: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Writes scale * x, or scale * tanh(inner_scale * x), for the columns from `first` on."""
    row, column, live = own_tile(rows, WIDTH, ROWS, COLUMNS)
    x = load_sum(parts, row * SOURCE_WIDTH + first + column, live, rows.to(tl.int64) * SOURCE_WIDTH, PARTS)
    if HAS_TANH:
        x = activate(x * inner_scale, "tanh")
    tl.store(out + row * WIDTH + column, x * scale, live)
