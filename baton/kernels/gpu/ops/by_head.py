"""The product in which each head has its own matrix. It has one tile shape, and adds up the depth in order."""

import torch
import triton
import triton.language as tl

from baton.kernels.by_head import HEAD_ROWS, HeadMatrices
from baton.kernels.dense import DENSE_FORMATS
from baton.kernels.gpu.launcher import OPERATIONS, Launcher, LazySum

_ROWS, _DEPTH = 64, 32


@OPERATIONS.register(DENSE_FORMATS)
def linear_by_head(gpu: Launcher, x: LazySum, weights: HeadMatrices) -> LazySum:
    matrix: torch.Tensor = weights.stacked.weight
    source, heads = gpu.settled(x, matrix.dtype), weights.heads
    rows, width = source.shape
    out, grid = (
        gpu.device.empty(1, rows, heads * weights.outputs),
        (-(-rows // _ROWS), heads, len(matrix) // heads // HEAD_ROWS),
    )
    sizes = heads, width // heads, matrix.shape[1], weights.outputs, _ROWS, HEAD_ROWS, _DEPTH
    gpu.device.launch(product_by_head, grid, source, matrix, out, rows, *sizes, stages=3)
    return LazySum(out)


@triton.jit(do_not_specialize=["rows"])
def product_by_head(
    x: tl.tensor,
    matrix: tl.tensor,
    out: tl.tensor,
    rows: tl.int32,
    HEADS: tl.constexpr,
    HEAD_WIDTH: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    row, head = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.program_id(1)
    column = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    left, right = (
        x + (row * HEADS + head) * HEAD_WIDTH,
        matrix + (head * tl.num_programs(2) * COLUMNS + column) * INPUTS,
    )
    total = tl.full([ROWS, COLUMNS], 0.0, tl.float32)
    for first in range(0, INPUTS, DEPTH):
        depth = first + tl.arange(0, DEPTH)
        inputs = tl.load(left + depth[None, :], (row < rows) & (depth < INPUTS)[None, :], 0.0)
        weights = tl.load(right + depth[:, None], (depth < INPUTS)[:, None], 0.0)
        total = tl.dot(inputs, weights, total, input_precision="ieee")
    tl.store(out + (row * HEADS + head) * OUTPUTS + column, total, (row < rows) & (column < OUTPUTS))
