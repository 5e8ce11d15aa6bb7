"""RoPE, fused with the write of keys and values to the cache. Queries are rounded to the dtype that attention uses."""

import triton
import triton.language as tl

from baton.kernels.gpu.device import power_of_two
from baton.kernels.gpu.launcher import OPERATIONS, Launcher, LazySum
from baton.kernels.gpu.quantized_kv import magnitudes, scale_for, to_codes
from baton.kernels.gpu.rowwise import TILE_ELEMENTS, cover, load_sum
from baton.kernels.interface import AXES, DTYPES, KVCache, Rotary

_AXES = tl.constexpr(AXES)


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
        survey.has_axes |= rotary.axes is not None
    queries = gpu.device.empty(1, rows, heads * spec.head_dim, dtype=DTYPES[layout.float_dtype])
    grid, tile = cover(rows * width // spec.head_dim, spec.head_dim // 2, True, TILE_ELEMENTS // 2)
    places = batch.positions, batch.table_starts, batch.tables, cache.of_layer(layer), cache.scales_of(layer)
    tables = rotary.cos, rotary.sin, rotary.axes, None if rotary.axes is None else batch.axis_positions
    args = source, *tables, *places, queries, batch.long_contexts, rows, layout.place_of(layer)[0]
    sizes = parts, heads, stored_heads, spec.head_dim, layout.tokens_per_block, layout.groups, cache.data.stride(0)
    turns, stored = (rotary.cos.shape[1], rotary.short_positions), (layout.head_stride(layer), layout.dtype)
    gpu.device.launch(rotate_and_store, grid, *args, *sizes, *turns, *tile, *stored)
    return LazySum(queries)


@triton.jit
def _table_row(
    position: tl.tensor, long_context: tl.tensor, live: tl.tensor, SHORT_POSITIONS: tl.constexpr
) -> tl.tensor:
    row = position.to(tl.int64)
    if SHORT_POSITIONS > 0:
        row += tl.where((tl.load(long_context, live, 0) != 0) | (position >= SHORT_POSITIONS), SHORT_POSITIONS, 0)
    return row


@triton.jit(do_not_specialize=["rows", "group"])
def rotate_and_store(
    parts: tl.tensor,
    cosines: tl.tensor,
    sines: tl.tensor,
    axes: tl.tensor,
    axis_positions: tl.tensor,
    positions: tl.tensor,
    table_starts: tl.tensor,
    tables: tl.tensor,
    cache: tl.tensor,
    scales: tl.tensor,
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
    HEAD_SIZE: tl.constexpr,
    KV: tl.constexpr,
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
    turns = live & (column < PAIRS)
    if axes is None:
        turned_by = position
    else:
        turned_by = tl.load(axis_positions + row * _AXES + tl.load(axes + column, column < PAIRS, 0), turns, 0)
    angle = _table_row(turned_by, long_contexts + row, row < rows, SHORT_POSITIONS) * PAIRS + column
    cos, sin = tl.load(cosines + angle, turns, 1.0), tl.load(sines + angle, turns, 0.0)
    is_value = head >= HEADS + KV_HEADS
    x, y = tl.where(is_value, x, x * cos - y * sin), tl.where(is_value, y, y * cos + x * sin)

    query = queries + (row * HEADS + head) * DIM
    tl.store(query + low, x.to(queries.dtype.element_ty), live & (head < HEADS))
    tl.store(query + high, y.to(queries.dtype.element_ty), live & (head < HEADS))

    block = tl.load(tables + table + position // SLOTS * GROUPS + group, table >= 0, 0).to(tl.int64) * BLOCK_SIZE
    own, slot = block + (head - tl.where(is_value, HEADS + KV_HEADS, HEADS)) * HEAD_SIZE, position % SLOTS
    is_stored = (table >= 0) & (head >= HEADS)
    if scales is None:
        first, second = x.to(cache.dtype.element_ty), y.to(cache.dtype.element_ty)
    else:
        scale = scale_for(tl.max(tl.maximum(magnitudes(x), magnitudes(y)), 1, keep_dims=True), KV)
        tl.store(scales + own // 2 + tl.where(is_value, SLOTS, 0) + slot, scale.to(tl.bfloat16), is_stored)
        first, second = to_codes(x, scale, KV), to_codes(y, scale, KV)
    key, value = cache + own + slot, cache + own + (SLOTS + slot) * DIM
    tl.store(key + low * SLOTS, first, live & is_stored & ~is_value)
    tl.store(key + high * SLOTS, second, live & is_stored & ~is_value)
    tl.store(value + low, first, live & is_stored & is_value)
    tl.store(value + high, second, live & is_stored & is_value)


@OPERATIONS.register()
def rope_and_store_latent(
    gpu: Launcher,
    queries: LazySum,
    absorbed: LazySum,
    latent: LazySum,
    key: LazySum,
    rotary: Rotary,
    cache: KVCache,
    layer: int,
    is_interleaved: bool,
) -> LazySum:
    batch, layout, pairs = gpu.batch, cache.layout, rotary.cos.shape[1]
    if survey := gpu.survey:
        survey.layout, survey.positions = layout, rotary.positions
    (_, rows, rank), sources = latent.parts.shape, map(gpu.settled, (queries, absorbed, latent, key))
    heads = absorbed.parts.shape[2] // rank
    out = gpu.device.empty(1, rows, heads * (rank + 2 * pairs), dtype=DTYPES[layout.float_dtype])
    stored = cache.of_layer(layer), cache.scales_of(layer)
    places = batch.positions, batch.long_contexts, batch.table_starts, batch.tables, *stored, out
    sizes = heads, queries.parts.shape[2] // heads, rank, pairs, is_interleaved, rotary.short_positions
    geometry = layout.tokens_per_block, layout.groups, cache.data.stride(0), power_of_two(max(rank, pairs))
    args = *sources, rotary.cos, rotary.sin, *places, layout.place_of(layer)[0]
    gpu.device.launch(rotate_and_store_latent, (rows, heads + 1), *args, *sizes, *geometry, layout.dtype, warps=2)
    return LazySum(out)


@triton.jit(do_not_specialize=["group"])
def rotate_and_store_latent(
    queries: tl.tensor,
    absorbed: tl.tensor,
    latents: tl.tensor,
    keys: tl.tensor,
    cosines: tl.tensor,
    sines: tl.tensor,
    positions: tl.tensor,
    long_contexts: tl.tensor,
    table_starts: tl.tensor,
    tables: tl.tensor,
    cache: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    group: tl.int32,
    HEADS: tl.constexpr,
    QUERY_DIM: tl.constexpr,
    RANK: tl.constexpr,
    PAIRS: tl.constexpr,
    IS_INTERLEAVED: tl.constexpr,
    SHORT_POSITIONS: tl.constexpr,
    SLOTS: tl.constexpr,
    GROUPS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    COLUMNS: tl.constexpr,
    KV: tl.constexpr,
) -> None:
    """Writes one head of one row. The head after the last is the row's latent, which goes to the cache."""
    DIM: tl.constexpr = RANK + 2 * PAIRS
    row, head, column = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, COLUMNS)
    position, table = tl.load(positions + row), tl.load(table_starts + row)
    line, turns = row * HEADS + head, column < PAIRS
    if head < HEADS:
        begin, end = absorbed + line * RANK, queries + (line + 1) * QUERY_DIM - 2 * PAIRS
    else:
        begin, end = latents + row * RANK, keys + row * (2 * PAIRS)
    plain = tl.load(begin + column, column < RANK, 0.0)
    x = tl.load(end + (2 * column if IS_INTERLEAVED else column), turns, 0.0)
    y = tl.load(end + (2 * column + 1 if IS_INTERLEAVED else column + PAIRS), turns, 0.0)
    angle = _table_row(position, long_contexts + row, table >= 0, SHORT_POSITIONS) * PAIRS + column
    cos, sin = tl.load(cosines + angle, turns, 1.0), tl.load(sines + angle, turns, 0.0)
    x, y = x * cos - y * sin, y * cos + x * sin
    if head < HEADS:
        _store_joined(out + line * DIM, plain, x, y, RANK, PAIRS)
    elif table >= 0:
        block = tl.load(tables + table + position // SLOTS * GROUPS + group).to(tl.int64) * BLOCK_SIZE
        target = cache + block + position % SLOTS * DIM
        if scales is None:
            _store_joined(target, plain, x, y, RANK, PAIRS)
        else:
            of_key = scale_for(tl.max(tl.maximum(magnitudes(x), magnitudes(y)), 0, keep_dims=True), KV)
            of_value = scale_for(tl.max(magnitudes(plain), 0, keep_dims=True), KV)
            own = scales + block // 2 + position % SLOTS + tl.arange(0, 1)
            tl.store(own, of_key.to(tl.bfloat16))
            tl.store(own + SLOTS, of_value.to(tl.bfloat16))
            _store_joined(
                target, to_codes(plain, of_value, KV), to_codes(x, of_key, KV), to_codes(y, of_key, KV), RANK, PAIRS
            )


@triton.jit
def _store_joined(
    target: tl.tensor, plain: tl.tensor, x: tl.tensor, y: tl.tensor, RANK: tl.constexpr, PAIRS: tl.constexpr
) -> None:
    column = tl.arange(0, plain.shape[0])
    tl.store(target + column, plain.to(target.dtype.element_ty), column < RANK)
    tl.store(target + RANK + column, x.to(target.dtype.element_ty), column < PAIRS)
    tl.store(target + RANK + PAIRS + column, y.to(target.dtype.element_ty), column < PAIRS)
