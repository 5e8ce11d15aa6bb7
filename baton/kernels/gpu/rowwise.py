"""Shared parts of the kernels that work row by row. Their tile shapes follow from the model's widths alone.

Most read a product that is still in parts, [parts, rows, width], and add those in ascending order, then any residual.
"""

import triton
import triton.language as tl

from baton.kernels.gpu.device import power_of_two

TILE_ELEMENTS = 2048


def cover(
    rows: int, width: int, whole_rows: bool = False, elements: int = TILE_ELEMENTS
) -> tuple[tuple[int, int], tuple[int, int]]:
    """Returns a grid that covers [rows, width], and the rows and columns of its tile."""
    columns = power_of_two(width if whole_rows else min(width, elements), least=2)
    height = max(1, elements // columns)
    return (-(-rows // height), -(-width // columns)), (height, columns)


@triton.jit
def own_tile(
    rows: tl.tensor, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns this program's rows and columns in a grid from `cover`, and which of its elements exist."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    return row, column, (row < rows) & (column < WIDTH)


@triton.jit
def load_sum(parts: tl.tensor, at: tl.tensor, live: tl.tensor, part_size: tl.tensor, PARTS: tl.constexpr) -> tl.tensor:
    total = tl.load(parts + at, live, 0.0).to(tl.float32)
    for part in tl.static_range(1, PARTS):
        total += tl.load(parts + part * part_size + at, live, 0.0)
    return total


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
    """Writes the sums of all rows, or of the `chosen` ones, rounded to the dtype of `out`. Padding chooses -1."""
    row, column, live = own_tile(rows, WIDTH, ROWS, COLUMNS)
    source = row if chosen is None else tl.maximum(tl.load(chosen + row, row < rows, 0), 0).to(tl.int64)
    x = load_sum(parts, source * WIDTH + column, live, source_rows.to(tl.int64) * WIDTH, PARTS)
    if residual is not None:
        x += tl.load(residual + source * WIDTH + column, live, 0.0)
    tl.store(out + row * WIDTH + column, x.to(out.dtype.element_ty), live)


@triton.jit(do_not_specialize=["count"])
def copy_lines(
    source: tl.tensor, target: tl.tensor, pairs: tl.tensor, count: tl.int32, WIDTH: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    """Gathers and scatters KV blocks, or rows of logits. `pairs` has `count` source lines, then their targets."""
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    read, written = tl.load(pairs + tl.program_id(0)), tl.load(pairs + count + tl.program_id(0))
    words = tl.load(source + read.to(tl.int64) * WIDTH + column, column < WIDTH)
    tl.store(target + written.to(tl.int64) * WIDTH + column, words, column < WIDTH)
