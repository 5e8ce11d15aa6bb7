"""Operations that look up, select or pass on whole rows."""

from functools import partial

import torch
import triton
import triton.language as tl

from baton.kernels.dense import DENSE_FORMATS, DenseMatrix
from baton.kernels.gpu.launcher import OPERATIONS, Launcher, LazySum
from baton.kernels.gpu.rowwise import cover, own_tile
from baton.kernels.interface import Move


@OPERATIONS.register(DENSE_FORMATS)
def embed(gpu: Launcher, table: DenseMatrix, scale: float = 1.0, is_input: bool = True) -> LazySum:
    if survey := gpu.survey:
        survey.vocab_size = len(table.weight)
    batch, width = gpu.batch, table.weight.shape[1]
    rows = batch.tokens.shape[0]
    out, (grid, tile) = gpu.device.empty(1, rows, width), cover(rows, width)
    virtual = batch.virtual if is_input else None
    gpu.device.launch(look_up, grid, table.weight, batch.tokens, virtual, out, rows, scale, width, *tile)
    return LazySum(out)


@OPERATIONS.register()
def keep_logit_rows(gpu: Launcher, x: LazySum) -> LazySum:
    if survey := gpu.survey:
        survey.is_on_logit_rows = True
    chosen, gpu.is_on_logit_rows = gpu.batch.logit_rows, True
    out = gpu.device.empty(1, chosen.shape[0], x.parts.shape[2], dtype=x.parts.dtype)
    gpu.write(x, out[0], chosen)
    return LazySum(out)


@OPERATIONS.register()
def relay(gpu: Launcher, x: LazySum | None, width: int, move: Move) -> LazySum:
    if x is None:
        source = gpu.device.empty(gpu.batch.tokens.shape[0], 0)
    else:
        source = gpu.settled(x, x.parts.dtype if x.is_settled else torch.float32)
    out = gpu.device.empty(1, source.shape[0], width, dtype=source.dtype)
    gpu.device.queue(partial(move, source, out[0]))
    return LazySum(out)


@OPERATIONS.register()
def relay_rows(gpu: Launcher, x: LazySum, is_to_own: bool, move: Move) -> LazySum:
    source = gpu.settled(x, x.parts.dtype if x.is_settled and is_to_own else torch.float32)
    rows, gpu.is_on_own_rows = (gpu.batch.positions if is_to_own else gpu.batch.tokens).shape[0], is_to_own
    out = gpu.device.empty(1, rows, source.shape[1], dtype=source.dtype)
    gpu.device.queue(partial(move, source, out[0]))
    return LazySum(out)


@triton.jit(do_not_specialize=["rows"])
def look_up(
    table: tl.tensor,
    tokens: tl.tensor,
    virtual: tl.tensor,
    out: tl.tensor,
    rows: tl.int32,
    scale: tl.float32,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Writes each token's embedding. A negative token is the complement of a row of `virtual`."""
    row, column, live = own_tile(rows, WIDTH, ROWS, COLUMNS)
    token = tl.load(tokens + row, row < rows, 0).to(tl.int64)
    x = tl.load(table + tl.maximum(token, 0) * WIDTH + column, live, 0.0).to(tl.float32) * scale
    if virtual is not None:
        x = tl.where(token < 0, tl.load(virtual + (-1 - token) * WIDTH + column, live & (token < 0), 0.0), x)
    tl.store(out + row * WIDTH + column, x, live)
