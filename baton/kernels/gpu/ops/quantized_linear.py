"""Linear layers and embeddings on quantized weights."""

import triton
import triton.language as tl

from baton.kernels import quantized
from baton.kernels.gpu.dequantize import dequantized, stored_args
from baton.kernels.gpu.launcher import OPERATIONS, Launcher, LazySum
from baton.kernels.gpu.ops import linear
from baton.kernels.quantized import BLOCK, QUANTIZED, QuantizedMatrix

_ROWS, _COLUMNS = 4, 256  # of one program's embeddings

OPERATIONS.register(QUANTIZED)(quantized.pack)
OPERATIONS.register(QUANTIZED)(quantized.pack_gated)
OPERATIONS.register(QUANTIZED)(linear.linear)
OPERATIONS.register(QUANTIZED)(linear.activated_linear)


@OPERATIONS.register(QUANTIZED)
def embed(gpu: Launcher, table: QuantizedMatrix, scale: float = 1.0, is_input: bool = True) -> LazySum:
    assert table.order is None
    if survey := gpu.survey:
        survey.vocab_size = table.shape[0]
    batch, rows = gpu.batch, gpu.batch.tokens.shape[0]
    out, grid = (
        gpu.device.empty(1, rows, table.inputs),
        (-(-rows // _ROWS), -(-table.rows.codes.shape[1] * BLOCK // _COLUMNS)),
    )
    args = (
        batch.tokens,
        batch.virtual if is_input else None,
        out,
        rows,
        scale,
        table.skipped,
        table.inputs,
        _ROWS,
        _COLUMNS,
    )
    gpu.device.launch(look_up_quantized, grid, *stored_args(table), *args)
    return LazySum(out)


@triton.jit(do_not_specialize=["rows"])
def look_up_quantized(
    codes: tl.tensor,
    scales: tl.tensor,
    subscales: tl.tensor,
    BLOCKS: tl.constexpr,
    FORM: tl.constexpr,
    tokens: tl.tensor,
    virtual: tl.tensor,
    out: tl.tensor,
    rows: tl.int32,
    scale: tl.float32,
    SKIPPED: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Writes each token's embedding. A negative token is the complement of a row of `virtual`."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    token = tl.load(tokens + row, row < rows, 0).to(tl.int64)
    line, block = tl.maximum(token, 0), tl.program_id(1) * (COLUMNS // 32)
    x = dequantized(codes, scales, subscales, BLOCKS, FORM, line, block, BLOCKS, ROWS, COLUMNS) * scale
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :] - SKIPPED
    live, is_virtual = (row < rows)[:, None] & (column >= 0) & (column < WIDTH), (token < 0)[:, None]
    if virtual is not None:
        x = tl.where(is_virtual, tl.load(virtual + (-1 - token)[:, None] * WIDTH + column, live & is_virtual, 0.0), x)
    tl.store(out + row[:, None] * WIDTH + column, x, live)
