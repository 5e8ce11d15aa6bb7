"""RMS norms and the layer norm. A result that only a product will read is rounded to the weights' dtype."""

import torch
import triton
import triton.language as tl

from baton.kernels.gpu.elementary import divide, tree_sum
from baton.kernels.gpu.launcher import OPERATIONS, Launcher, LazySum
from baton.kernels.gpu.rowwise import cover, load_sum


@OPERATIONS.register()
def rms_norm(gpu: Launcher, x: LazySum, gain: torch.Tensor, eps: float, residual: LazySum | None = None) -> LazySum:
    normed = _norm(gpu, x, gain, None, eps, gpu.dtype if residual is None else torch.float32)
    return LazySum(normed, gpu.residual(residual))


@OPERATIONS.register()
def layer_norm(gpu: Launcher, x: LazySum, gain: torch.Tensor, bias: torch.Tensor, eps: float) -> LazySum:
    return LazySum(_norm(gpu, x, gain, bias, eps, torch.float32))  # it is the next residual too


@OPERATIONS.register()
def norm_heads(gpu: Launcher, x: LazySum, gains: torch.Tensor, eps: float) -> LazySum:
    source, (normed, dim) = gpu.parts(x), gains.shape
    parts, rows, width = source.shape
    out, (grid, tile) = gpu.device.empty(1, rows, width), cover(rows * width // dim, dim, whole_rows=True)
    gpu.device.launch(norm_each_head, grid, source, gains, out, rows, eps, parts, width // dim, normed, dim, *tile)
    return LazySum(out)


def _norm(
    gpu: Launcher, x: LazySum, gain: torch.Tensor, bias: torch.Tensor | None, eps: float, dtype: torch.dtype
) -> torch.Tensor:
    device, (parts, rows, width) = gpu.device, x.parts.shape
    out, sums = device.empty(1, rows, width, dtype=dtype), None if x.is_settled else device.empty(1, rows, width)
    grid, tile = cover(rows, width, whole_rows=True)
    args = x.parts, x.residual, sums, gain, bias, out, rows, eps, parts, width, *tile
    device.launch(add_and_norm, grid, *args, warps=min(16, max(4, tile[1] // 512)))
    if sums is not None:
        x.parts, x.residual = sums, None
    return out


@triton.jit
def _inverse_rms(x: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Returns 1 / RMS of each row. Order: the squares, padded with zeros to a power of two, meet in `tree_sum`."""
    mean = tree_sum(x * x) * (1 / WIDTH)
    return divide(tl.full([1], 1.0, tl.float32), tl.sqrt_rn(mean + eps))[:, None]


@triton.jit(do_not_specialize=["rows"])
def add_and_norm(
    parts: tl.tensor,
    residual: tl.tensor,
    sums: tl.tensor,
    gain: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: tl.int32,
    eps: tl.float32,
    PARTS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Writes the sum, which is the next residual, and its RMS norm. With a bias, that is a layer norm."""
    row, column = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    at, live = row * WIDTH + column, (row < rows) & (column < WIDTH)
    x = load_sum(parts, at, live, rows.to(tl.int64) * WIDTH, PARTS)
    gains = tl.load(gain + column, column < WIDTH, 0.0)
    if residual is not None:
        x += tl.load(residual + at, live, 0.0)
    if sums is not None:
        tl.store(sums + at, x, live)
    if bias is not None:
        x = tl.where(live, x - (tree_sum(x) * (1 / WIDTH))[:, None], 0.0)
    y = x * _inverse_rms(x, eps, WIDTH) * gains
    if bias is not None:
        y += tl.load(bias + column, column < WIDTH, 0.0)
    tl.store(out + at, y.to(out.dtype.element_ty), live)


@triton.jit(do_not_specialize=["rows"])
def norm_each_head(
    parts: tl.tensor,
    gains: tl.tensor,
    out: tl.tensor,
    rows: tl.int32,
    eps: tl.float32,
    PARTS: tl.constexpr,
    HEADS: tl.constexpr,
    NORMED_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    LINES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Norms the first `NORMED_HEADS` of each row. A line is one head of one row."""
    line, column = tl.program_id(0).to(tl.int64) * LINES + tl.arange(0, LINES)[:, None], tl.arange(0, COLUMNS)[None, :]
    lines, head = rows.to(tl.int64) * HEADS, line % HEADS
    at, live = line * DIM + column, (line < lines) & (column < DIM)
    x = load_sum(parts, at, live, lines * DIM, PARTS)
    gain = tl.load(gains + head * DIM + column, live & (head < NORMED_HEADS), 0.0)
    tl.store(out + at, tl.where(head < NORMED_HEADS, x * _inverse_rms(x, eps, DIM) * gain, x), live)
