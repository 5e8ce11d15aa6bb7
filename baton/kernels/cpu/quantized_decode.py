"""A decode's two products over a tile of 8-bit KV, read in place. The order is that of `matmul.py`.

With half the bytes to read, arithmetic bounds such a decode. So these loops run across blocks, which keeps more sums in
registers, and for longer, than a `multiply` for each block can. A piece is 16 positions' keys or values. The loops find
the pieces in three tables: the tile's keys, its values, and the keys that are read next. Each product prefetches the
pieces of the table after its own.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from baton.kernels.cpu.jit import inline_kernel, kernel
from baton.kernels.cpu.matmul import LEFT_STRIDE, MAX_DEPTH, TILE_ROWS, emit_step, emit_switch
from baton.kernels.cpu.paged_kv import KEY_TILE, keys_at, scales_at, values_at
from baton.kernels.cpu.target import TARGET
from baton.kernels.cpu.vectors import (
    I8,
    I64,
    LANES,
    address_of,
    emit_load,
    emit_prefetch,
    emit_store,
    integers_at,
    prefetch,
)
from baton.kernels.quantized_kv import LARGEST_LEVELS

_PIECES = KEY_TILE // LANES  # of one table
TABLE_FLOATS = 2 * 3 * _PIECES  # the working memory that the tables take
_ACCUMULATORS = TARGET.accumulators - (TARGET.accumulators == TILE_ROWS)  # only AVX-512 has registers to spare
_TILE_ROWS = min(8, _ACCUMULATORS)
_SHAPES = [(rows, width) for rows in range(1, _TILE_ROWS + 1) for width in (1, 2, 4) if rows * width <= _ACCUMULATORS]
_FRACTION_BITS = 24


class _Operands(NamedTuple):
    left: Any
    begin: Any  # of the steps
    end: Any
    start: Any  # as in `multiply`, with the next three
    start_stride: Any
    out: Any
    out_stride: Any
    table: Any
    stride: Any  # between two steps of a piece
    first_panel: Any
    fetched: Any  # the vectors that the panels before these have prefetched
    dim: Any  # also the vectors of a piece
    reciprocal: Any  # of `dim`, in fixed point


def _piece(b: Any, table: Any, index: Any, offset: Any) -> Any:
    return b.gep(b.inttoptr(b.load(b.gep(table, [index])), I8.as_pointer()), [offset])


def _key_panel(b: Any, args: _Operands, panel: Any, run: Any) -> Any:
    """Points at a run of 16 steps. A panel of keys is 16 positions, and a step is a dimension."""
    return _piece(b, args.table, panel, b.mul(b.mul(run, I64(LANES)), args.stride))


def _value_panel(b: Any, args: _Operands, panel: Any, run: Any) -> Any:
    """Points at a run of 16 steps. A panel of values is 16 dimensions, and a step is a position."""
    return _piece(b, args.table, run, b.mul(panel, I64(LANES)))


def _ahead(b: Any, args: _Operands, vectors: Any) -> Any:
    """Points so many vectors into the next table's pieces. In any other order, prefetching them is much slower."""
    index = b.lshr(b.mul(vectors, args.reciprocal), I64(_FRACTION_BITS))
    offset = b.mul(b.sub(vectors, b.mul(index, args.dim)), I64(LANES))
    return _piece(b, args.table, b.add(b.and_(index, I64(_PIECES - 1)), I64(_PIECES)), offset)


def _emit_tile(b: Any, element: str, panel_at: Callable[..., Any], args: _Operands, height: int, width: int) -> None:
    def place(corner: Any, stride: Any, row: int, panel: int) -> Any:
        return b.gep(corner, [b.add(b.mul(stride, I64(row)), I64(panel * LANES))])

    cells = [(row, panel) for row in range(height) for panel in range(width)]
    initial = {cell: emit_load(b, place(args.start, args.start_stride, *cell), "float32") for cell in cells}
    sums = {cell: cgutils.alloca_once_value(b, value) for cell, value in initial.items()}
    runs = b.lshr(args.begin, I64(4)), b.lshr(b.add(args.end, I64(LANES - 1)), I64(4))
    with cgutils.for_range_slice(b, *runs, I64(1)) as (run, _):
        first = b.mul(run, I64(LANES))
        panels = [panel_at(b, args, b.add(args.first_panel, I64(panel)), run) for panel in range(width)]
        ahead = _ahead(b, args, b.add(args.fetched, b.mul(first, I64(width))))
        begin, end = b.sub(args.begin, first), b.sub(args.end, first)
        begin = b.select(b.icmp_signed(">", begin, I64(0)), begin, I64(0))
        end = b.select(b.icmp_signed("<", end, I64(LANES)), end, I64(LANES))
        with cgutils.for_range_slice(b, begin, end, I64(1)) as (step, _):
            emit_prefetch(b, b.gep(ahead, [b.mul(step, I64(width * LANES))]))
            rows = [b.gep(args.left, [b.add(b.add(first, step), I64(row * LEFT_STRIDE))]) for row in range(height)]
            before = [[b.load(sums[row, panel]) for panel in range(width)] for row in range(height)]
            after = emit_step(b, element, before, rows, [b.gep(each, [b.mul(step, args.stride)]) for each in panels])
            for row, panel in cells:
                b.store(after[row][panel], sums[row, panel])
    for cell in cells:
        emit_store(b, place(args.out, args.out_stride, *cell), b.load(sums[cell]))


def _product_of(panel_at: Callable[..., Any]) -> Any:
    @intrinsic
    def tile(typing_context: Any, height: Any, width: Any, cache: Any, operands: Any) -> Any:
        def emit(context: Any, b: Any, signature: Any, args: Any) -> None:
            values = _Operands(*(b.extract_value(args[3], index) for index in range(len(operands))))
            # A kernel for 16-bit KV never gets here, and should not wait for these loops to compile.
            shapes = _SHAPES if cache.element in LARGEST_LEVELS else []
            emit_switch(b, args[0], args[1], shapes, partial(_emit_tile, b, cache.element, panel_at, values))

        return types.none(types.int64, types.int64, cache, operands), emit

    @kernel
    def product(left: Any, right: Any, steps: Any, start: Any, out: Any) -> None:
        """Computes out = start + left @ right over some steps. `left`, `start` and `out` are as in `multiply`.

        right: (any pointer into the cache, table, step stride, panels, head_dim)
        steps: (begin, end, how many a whole panel has)
        """
        (left_at, rows), (cache, table, stride, panels, dim), (begin, end, depth) = left, right, steps
        (start_at, start_stride), (out_at, out_stride) = start, out
        tiles, width, reciprocal = (rows + _TILE_ROWS - 1) // _TILE_ROWS, 4, (1 << _FRACTION_BITS) // dim + 1
        height = rows if tiles == 1 else (rows + tiles - 1) // tiles
        while width > 1 and (width * height > _ACCUMULATORS or panels & (width - 1)):
            width //= 2
        for panel in range(0, panels, width):
            for row in range(0, rows, height):
                own_start = start_at + (row * start_stride + panel * LANES)
                sums = (own_start, start_stride, out_at + (row * out_stride + panel * LANES), out_stride)
                pieces = (table, stride, panel, panel * depth, dim, reciprocal)
                tile(min(height, rows - row), width, cache, (left_at + row * LEFT_STRIDE, begin, end, *sums, *pieces))

    return product


_multiply_keys, _multiply_values = _product_of(_key_panel), _product_of(_value_panel)


@inline_kernel
def list_pieces(op: Any, paged: Any, following: Any, first: int, gone: int, count: int, tables: int) -> None:
    """Fills the tables for the positions from `first + gone` to `first + count`, and prefetches their scales.

    Near the end of the sequence, the keys that are read next are the first of the `following` one.
    """
    table = integers_at(tables)
    for piece in range(_PIECES):
        offset = piece * LANES
        own = first + min(max(offset, gone), (count - 1) // LANES * LANES)  # where there is no piece, one that exists
        values, scales = values_at(op, paged, own), scales_at(op, paged, own)
        ahead = values
        if first + offset + KEY_TILE < paged[2]:
            ahead = values_at(op, paged, first + offset + KEY_TILE)
        elif offset < following[2]:
            ahead = values_at(op, following, offset)
        table[piece], table[_PIECES + piece] = address_of(keys_at(op, paged, own)), address_of(values)
        table[2 * _PIECES + piece] = address_of(ahead) - op.key_elements
        prefetch(address_of(scales))
        prefetch(address_of(scales + op.tokens_per_block))


@inline_kernel
def score_codes(op: Any, cache: Any, tables: int, gone: int, count: int, queries: Any, scores: Any, zeros: Any) -> None:
    """Scores one token. A head that is wider than `MAX_DEPTH` has its queries in parts."""
    (left, height, part_stride), out, dim = queries, (scores + gone, np.int64(LEFT_STRIDE)), op.head_dim
    panels = (count - gone + LANES - 1) // LANES
    right = (cache, integers_at(tables + 8 * (gone // LANES)), op.tokens_per_block, panels, dim)
    for begin in range(0, dim, MAX_DEPTH):
        steps = (begin, min(begin + MAX_DEPTH, dim), dim)
        _multiply_keys((left, height), right, steps, out if begin else (zeros, np.int64(0)), out)
        left = left + (part_stride - MAX_DEPTH)


@inline_kernel
def mix_codes(op: Any, cache: Any, tables: int, begin: int, end: int, weights: Any, sums: Any) -> None:
    """Adds up one token's weighted values, from `begin` to `end` within the tile."""
    right = (cache, integers_at(tables + 8 * _PIECES), op.head_dim, sums[1] // LANES, op.head_dim)
    _multiply_values(weights, right, (begin, end, np.int64(KEY_TILE)), sums, sums)
