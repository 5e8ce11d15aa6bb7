"""Kernels in which rows do not meet. Their tile shapes follow from the model's widths alone.

Most read a product that is still in parts, [parts, rows, width], and add those in ascending order, then any residual.
"""

import triton
import triton.language as tl

from baton.kernels.gpu.elementary import divide, tree_sum


@triton.jit
def _load_sum(parts: tl.tensor, at: tl.tensor, live: tl.tensor, part_size: tl.tensor, PARTS: tl.constexpr) -> tl.tensor:
    total = tl.load(parts + at, live, 0.0).to(tl.float32)
    for part in tl.static_range(1, PARTS):
        total += tl.load(parts + part * part_size + at, live, 0.0)
    return total


@triton.jit
def _inverse_rms(x: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Order: the squares, padded with zeros to a power of two, meet in `tree_sum`."""
    mean = tree_sum(x * x) * (1 / WIDTH)
    return divide(tl.full([1], 1.0, tl.float32), tl.sqrt_rn(mean + eps))[:, None]


@triton.jit(do_not_specialize=["rows"])
def embed(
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
    """A negative token is the complement of a row of `virtual`."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    live = (row < rows) & (column < WIDTH)
    token = tl.load(tokens + row, row < rows, 0).to(tl.int64)
    looked_up = tl.load(table + token * WIDTH + column, live & (token >= 0), 0.0).to(tl.float32) * scale
    own = tl.load(virtual + (-1 - token) * WIDTH + column, live & (token < 0), 0.0)
    tl.store(out + row * WIDTH + column, tl.where(token < 0, own, looked_up), live)


@triton.jit(do_not_specialize=["rows", "source_rows"])
def settle(
    parts: tl.tensor,
    residual: tl.tensor,
    chosen: tl.tensor,
    out: tl.tensor,
    rows: tl.int32,
    source_rows: tl.int32,
    PARTS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The sum of all rows, or of the `chosen` ones, rounded to the dtype of `out`."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    live = (row < rows) & (column < WIDTH)
    source = row if chosen is None else tl.load(chosen + row, row < rows, 0).to(tl.int64)
    x = _load_sum(parts, source * WIDTH + column, live, source_rows.to(tl.int64) * WIDTH, PARTS)
    if residual is not None:
        x += tl.load(residual + source * WIDTH + column, live, 0.0)
    tl.store(out + row * WIDTH + column, x.to(out.dtype.element_ty), live)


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
    x = _load_sum(parts, at, live, rows.to(tl.int64) * WIDTH, PARTS)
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
def norm_heads(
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
    """A line is one head of one row."""
    line, column = tl.program_id(0).to(tl.int64) * LINES + tl.arange(0, LINES)[:, None], tl.arange(0, COLUMNS)[None, :]
    lines, head = rows.to(tl.int64) * HEADS, line % HEADS
    at, live = line * DIM + column, (line < lines) & (column < DIM)
    x = _load_sum(parts, at, live, lines * DIM, PARTS)
    gain = tl.load(gains + head * DIM + column, live & (head < NORMED_HEADS), 0.0)
    tl.store(out + at, tl.where(head < NORMED_HEADS, x * _inverse_rms(x, eps, DIM) * gain, x), live)


@triton.jit(do_not_specialize=["rows", "group"])
def rope_and_store(
    parts: tl.tensor,
    cosines: tl.tensor,
    sines: tl.tensor,
    positions: tl.tensor,
    table_starts: tl.tensor,
    tables: tl.tensor,
    cache: tl.tensor,
    queries: tl.tensor,
    rows: tl.int32,
    group: tl.int32,
    PARTS: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    SLOTS: tl.constexpr,
    GROUPS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    LINES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A line is one query, key or value head of one row. A row whose table starts below 0 pads a graph's batch."""
    HALF: tl.constexpr = DIM // 2
    ROW_LINES: tl.constexpr = HEADS + 2 * KV_HEADS
    line, column = tl.program_id(0).to(tl.int64) * LINES + tl.arange(0, LINES)[:, None], tl.arange(0, COLUMNS)[None, :]
    row, head = line // ROW_LINES, line % ROW_LINES
    live, part_size = (row < rows) & (column < HALF), rows.to(tl.int64) * (ROW_LINES * DIM)
    x = _load_sum(parts, line * DIM + column, live, part_size, PARTS)
    y = _load_sum(parts, line * DIM + HALF + column, live, part_size, PARTS)
    position, table = tl.load(positions + row, row < rows, 0), tl.load(table_starts + row, row < rows, -1)
    angle = position.to(tl.int64) * HALF + column
    cos, sin = tl.load(cosines + angle, live, 0.0), tl.load(sines + angle, live, 0.0)
    first, second = (x * cos - y * sin).to(cache.dtype.element_ty), (y * cos + x * sin).to(cache.dtype.element_ty)

    query = queries + (row * HEADS + head) * DIM + column
    tl.store(query, first, live & (head < HEADS))
    tl.store(query + HALF, second, live & (head < HEADS))

    block = (
        cache + tl.load(tables + table + position // SLOTS * GROUPS + group, table >= 0, 0).to(tl.int64) * BLOCK_SIZE
    )
    is_key = live & (table >= 0) & (head >= HEADS) & (head < HEADS + KV_HEADS)
    key = block + (head - HEADS) * (2 * DIM * SLOTS) + column * SLOTS + position % SLOTS
    tl.store(key, first, is_key)
    tl.store(key + HALF * SLOTS, second, is_key)
    is_value = live & (table >= 0) & (head >= HEADS + KV_HEADS)
    value = block + (head - HEADS - KV_HEADS) * (2 * DIM * SLOTS) + (SLOTS + position % SLOTS) * DIM + column
    tl.store(value, x.to(cache.dtype.element_ty), is_value)
    tl.store(value + HALF, y.to(cache.dtype.element_ty), is_value)


@triton.jit(do_not_specialize=["count"])
def copy_lines(
    source: tl.tensor, target: tl.tensor, pairs: tl.tensor, count: tl.int32, WIDTH: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    """Gathers and scatters KV blocks, or rows of logits. `pairs` has `count` source lines, then their targets."""
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    read, written = tl.load(pairs + tl.program_id(0)), tl.load(pairs + count + tl.program_id(0))
    words = tl.load(source + read.to(tl.int64) * WIDTH + column, column < WIDTH)
    tl.store(target + written.to(tl.int64) * WIDTH + column, words, column < WIDTH)
