"""RoPE, fused with the write of keys and values to the cache. Queries are rounded to the cache's dtype."""

import triton
import triton.language as tl

from baton.kernels.gpu.launcher import OPERATIONS, Launcher, LazySum
from baton.kernels.gpu.rowwise import TILE_ELEMENTS, cover, load_sum
from baton.kernels.interface import KVCache, Rotary


@OPERATIONS.register()
def rope_and_store(gpu: Launcher, qkv: LazySum, rotary: Rotary, cache: KVCache, layer: int) -> LazySum:
    return _rotate(gpu, qkv, rotary, cache, layer, cache.layout.spec_of(layer).kv_heads)


@OPERATIONS.register()
def rope(gpu: Launcher, queries: LazySum, rotary: Rotary, cache: KVCache, layer: int) -> LazySum:
    return _rotate(gpu, queries, rotary, cache, layer, 0)


def _rotate(gpu: Launcher, qkv: LazySum, rotary: Rotary, cache: KVCache, layer: int, stored_heads: int) -> LazySum:
    batch, layout, spec, source = gpu.batch, cache.layout, cache.layout.spec_of(layer), gpu.parts(qkv)
    parts, rows, width = source.shape
    heads = width // spec.head_dim - 2 * stored_heads
    if survey := gpu.survey:
        survey.layout, survey.positions = layout, rotary.positions
        survey.sharing_heads = max(survey.sharing_heads, heads // spec.kv_heads)
    queries = gpu.device.empty(1, rows, heads * spec.head_dim, dtype=cache.data.dtype)
    grid, tile = cover(rows * width // spec.head_dim, spec.head_dim // 2, True, TILE_ELEMENTS // 2)
    places = batch.positions, batch.table_starts, batch.tables, cache.of_layer(layer)
    args = source, rotary.cos, rotary.sin, *places, queries, batch.long_contexts, rows, layout.place_of(layer)[0]
    sizes = parts, heads, stored_heads, spec.head_dim, layout.tokens_per_block, layout.groups, cache.data.stride(0)
    gpu.device.launch(rotate_and_store, grid, *args, *sizes, rotary.cos.shape[1], rotary.short_positions, *tile)
    return LazySum(queries)


@triton.jit(do_not_specialize=["rows", "group"])
def rotate_and_store(
    parts: tl.tensor,
    cosines: tl.tensor,
    sines: tl.tensor,
    positions: tl.tensor,
    table_starts: tl.tensor,
    tables: tl.tensor,
    cache: tl.tensor,
    queries: tl.tensor,
    long_contexts: tl.tensor,
    rows: tl.int32,
    group: tl.int32,
    PARTS: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    SLOTS: tl.constexpr,
    GROUPS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    PAIRS: tl.constexpr,
    SHORT_POSITIONS: tl.constexpr,
    LINES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Works on lines, each one query, key or value head of a row. A row whose table starts below 0 is padding."""
    HALF: tl.constexpr = DIM // 2
    ROW_LINES: tl.constexpr = HEADS + 2 * KV_HEADS
    line, column = tl.program_id(0).to(tl.int64) * LINES + tl.arange(0, LINES)[:, None], tl.arange(0, COLUMNS)[None, :]
    row, head = line // ROW_LINES, line % ROW_LINES
    live, part_size = (row < rows) & (column < HALF), rows.to(tl.int64) * (ROW_LINES * DIM)
    low, high = column, column + HALF
    if PAIRS < HALF:  # the dimensions that do not turn are paired too, with an angle of zero
        low, high = tl.where(column < PAIRS, column, column + PAIRS), tl.where(column < PAIRS, column + PAIRS, high)
    x = load_sum(parts, line * DIM + low, live, part_size, PARTS)
    y = load_sum(parts, line * DIM + high, live, part_size, PARTS)
    position, table = tl.load(positions + row, row < rows, 0), tl.load(table_starts + row, row < rows, -1)
    angle, turns = position.to(tl.int64) * PAIRS + column, live & (column < PAIRS)
    if SHORT_POSITIONS > 0:
        is_long = (tl.load(long_contexts + row, row < rows, 0) != 0) | (position >= SHORT_POSITIONS)
        angle += tl.where(is_long, SHORT_POSITIONS * PAIRS, 0)
    cos, sin = tl.load(cosines + angle, turns, 1.0), tl.load(sines + angle, turns, 0.0)
    first, second = (x * cos - y * sin).to(cache.dtype.element_ty), (y * cos + x * sin).to(cache.dtype.element_ty)

    query = queries + (row * HEADS + head) * DIM
    tl.store(query + low, first, live & (head < HEADS))
    tl.store(query + high, second, live & (head < HEADS))

    block = (
        cache + tl.load(tables + table + position // SLOTS * GROUPS + group, table >= 0, 0).to(tl.int64) * BLOCK_SIZE
    )
    is_key = live & (table >= 0) & (head >= HEADS) & (head < HEADS + KV_HEADS)
    key = block + (head - HEADS) * (2 * DIM * SLOTS) + position % SLOTS
    tl.store(key + low * SLOTS, first, is_key)
    tl.store(key + high * SLOTS, second, is_key)
    is_value = live & (table >= 0) & (head >= HEADS + KV_HEADS)
    value = block + (head - HEADS - KV_HEADS) * (2 * DIM * SLOTS) + (SLOTS + position % SLOTS) * DIM
    tl.store(value + low, x.to(cache.dtype.element_ty), is_value)
    tl.store(value + high, y.to(cache.dtype.element_ty), is_value)
