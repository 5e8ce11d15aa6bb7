"""Paged attention for prefill, decode, draft verification and encoders.

Order: keys come in tiles, and tiles in splits of `SPLIT_KEYS`, all at fixed absolute positions. A split starts from
nothing and takes in its tiles in ascending order, by online softmax. The splits are then merged in ascending order,
beginning with any sink.
A tile or split that a query cannot see changes none of its bits.

A long span does all that in one program. A short one gives its splits to many programs, to fill the card, and a second
kernel merges them. Both use `_take_in` and `_merge`, on at least 64 lines, so that sm_90 always uses `wgmma`.
A latent's tiles all have fewer, so it never does. Its scores are a dot over its value part, continued over its end.

Quantized KV is scaled and rounded to bf16 as it is loaded. The rest is as with bf16 KV.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from baton.kernels.gpu.architecture import Architecture
from baton.kernels.gpu.elementary import INFINITY, LOG2_E, divide, tree_sum
from baton.kernels.gpu.quantized_kv import to_levels
from baton.kv_cache.layout import DTYPE_BYTES, KVLayout
from baton.kv_cache.spec import LatentSpec

SPLIT_KEYS = 256
MOST_VALUE_COLUMNS = 256  # of one program, whose registers hold their sums. A wider head's programs each score it all
LATENT_HEADS = 16  # the most in one tile
TILE_FIELDS = 6  # first row, tokens, first position, table start, first slot, source
_TABLE_BYTES = 1024  # of shared memory, for the entries of the block table that are loaded ahead
_SPLIT, _FIELDS = tl.constexpr(SPLIT_KEYS), tl.constexpr(TILE_FIELDS)
_NO_PEAK = tl.constexpr(-1e30)  # finite, so that the difference of two is not NaN


class AttentionTile(NamedTuple):
    """The shape of one program's work. A line is one query head of one token; a tile has all those of a KV head."""

    lines: int
    warps: int
    stages: int
    is_split: bool = False

    def tokens(self, sharing_heads: int) -> int:
        return max(1, self.lines // sharing_heads)


def padded_dim(head_dim: int) -> int:
    return max(16, 1 << (head_dim - 1).bit_length())


def keys_per_tile(head_dim: int, dtype: str) -> int:
    """Returns as many keys as fit 16 KiB, or the least that a dot takes. The number affects the bits."""
    return max(16, min(64, 16384 // (padded_dim(head_dim) * DTYPE_BYTES[dtype])))


def tiles_for(layout: KVLayout) -> tuple[AttentionTile, ...]:
    """Returns the tile shapes, of which the first sets the bits. `fitted` adapts each to a card and a layer."""
    if layout.dtype == "float32":
        return AttentionTile(16, 4, 1), AttentionTile(16, 4, 1, is_split=True)
    if any(isinstance(spec, LatentSpec) for spec in layout.specs):  # 64 of its wide queries would not fit
        lines = 16 if layout.is_quantized else 32  # widening the keys takes the registers of the other 16
        return AttentionTile(lines, 4, 1), AttentionTile(32, 4, 2, is_split=True), AttentionTile(lines, 4, 2)
    # Stages are shared between the block table and the blocks. With fewer than 5, no load overlaps the arithmetic.
    tall = (AttentionTile(128, 8, 5),) if all(spec.head_dim <= 128 for spec in layout.specs) else ()
    return AttentionTile(64, 4, 2), AttentionTile(64, 4, 5, is_split=True), AttentionTile(64, 4, 5), *tall


def fitted(tile: AttentionTile, card: Architecture, layout: KVLayout, value_dim: int, has_bias: bool) -> AttentionTile:
    """Returns the tile with enough warps to hold its sums in registers, and only stages that the card has room for."""
    columns, keys = padded_dim(value_dim), keys_per_tile(value_dim, layout.float_dtype)
    mixed, size = min(columns, MOST_VALUE_COLUMNS), DTYPE_BYTES[layout.float_dtype]
    # Four warps hold so many sums twice: the split's, and the merged ones. `wgmma` needs no registers for operands.
    warps = 8 if tile.lines * mixed > (8192 if card.mma == "wgmma" and tile.lines >= 64 else 4096) else tile.warps
    queries, weights = tile.lines * columns * size, tile.lines * keys * size if tile.lines < mixed else 0
    stage = keys * (columns + mixed) * layout.element_bytes + (tile.lines * keys * 4 if has_bias else 0)
    beside = queries + weights + (keys * mixed * size if layout.is_quantized else 0) + _TABLE_BYTES
    fits = beside + (3 if card.has_async_mma else 2) * stage <= card.shared_bytes
    would_spill = has_bias and not tile.is_split and card.mma == "tcgen05.mma"  # the addresses of the biases
    return tile._replace(warps=warps, stages=tile.stages if fits and not would_spill else min(tile.stages, 2))


@triton.jit
def _nothing(LINES: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    peak, total = tl.full([LINES], _NO_PEAK, tl.float32), tl.full([LINES], 0.0, tl.float32)
    return peak, total, tl.full([LINES, COLUMNS], 0.0, tl.float32)


@triton.jit
def _only_sinks(sinks: tl.tensor, head: tl.tensor, LINES: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    """Returns what the splits are merged into."""
    peak, total, mixed = _nothing(LINES, COLUMNS)
    if sinks is not None:
        peak, total = tl.load(sinks + head) * LOG2_E, total + 1.0
    return peak, total, mixed


@triton.jit
def _keys_of(tile: tl.tensor, WINDOW: tl.constexpr, FIRST: tl.constexpr, SEES: tl.constexpr) -> tl.tensor:
    """Returns the begin and end of the positions that any of a tile's tokens sees."""
    first = tl.load(tile + 2)
    oldest = tl.maximum(first + 1 - WINDOW, 0) if WINDOW > 0 else first * 0
    if FIRST > 0:
        oldest = tl.maximum(oldest, FIRST)
    if SEES == "target":
        oldest = tl.maximum(oldest, tl.load(tile + 5))
    end = tl.load(tile + 5) if SEES == "source" else tl.maximum(first + tl.load(tile + 1), tl.load(tile + 5))
    return oldest, end


@triton.jit
def _load_kv(at: tl.tensor, live: tl.tensor, scale: tl.tensor, AXIS: tl.constexpr, KV: tl.constexpr) -> tl.tensor:
    """Loads a tile whose vectors lie along `AXIS`. With quantized KV, `scale` has a number for each."""
    tile = tl.load(at, live, 0)
    if scale is not None:
        tile = (to_levels(tile, KV) * tl.expand_dims(scale, AXIS)).to(tl.bfloat16)
    return tile


@triton.jit
def _take_in(
    peak: tl.tensor,
    total: tl.tensor,
    mixed: tl.tensor,
    query: tl.tensor,
    query_end: tl.tensor,
    position: tl.tensor,
    newest: tl.tensor,
    start: tl.tensor,
    oldest: tl.tensor,
    end: tl.tensor,
    table: tl.tensor,
    cache: tl.tensor,
    scales: tl.tensor,
    scale: tl.tensor,
    bias: tl.tensor,
    head: tl.tensor,
    DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    SLOTS: tl.constexpr,
    GROUPS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    WINDOW: tl.constexpr,
    FIRST: tl.constexpr,
    SEES: tl.constexpr,
    REACH: tl.constexpr,
    KEYS: tl.constexpr,
    KV: tl.constexpr,
) -> tl.tensor:
    """Takes the softmax over the tile of keys from `start`. Only the blocks of positions `oldest` to `end` exist."""
    key, column = tl.multiple_of(start, KEYS) + tl.arange(0, KEYS), tl.arange(0, query.shape[1])
    # Keys lie along the slots, where a mask would break up the loads. So a block that exists is read in their place.
    logical = tl.minimum(tl.maximum(key // SLOTS, oldest // SLOTS), (end - 1) // SLOTS)
    block = tl.load(table + logical * GROUPS).to(tl.int64) * BLOCK_SIZE
    is_written = (key >= oldest) & (key < end)
    if scales is None:
        key_scale: tl.constexpr = None
        value_scale: tl.constexpr = None
    else:  # a slot that was never written may have NaN for a scale
        own_scales = scales + block // 2 + key % SLOTS
        key_scale = tl.load(own_scales).to(tl.float32)
        value_scale = tl.where(is_written, tl.load(own_scales + SLOTS).to(tl.float32), 0.0)
    if query_end is None:
        slot = block + key % SLOTS
        if scales is not None:  # Triton fails to compile copies of 16 of these bytes at a time for sm_80
            slot = tl.max_contiguous(slot, 8)
        at = cache + slot[None, :] + column[:, None] * SLOTS
        lines = cache + block + (SLOTS + key % SLOTS) * DIM
        scores = tl.dot(query, _load_kv(at, column[:, None] < DIM, key_scale, 0, KV), input_precision="ieee")
    else:
        lines, last = cache + block + key % SLOTS * DIM, VALUE_DIM + tl.arange(0, query_end.shape[1])[:, None]
        keys = _load_kv(lines[None, :] + column[:, None], column[:, None] < VALUE_DIM, value_scale, 0, KV)
        scores = tl.dot(query, keys, input_precision="ieee")
        ends = _load_kv(lines[None, :] + last, last < DIM, key_scale, 0, KV)
        scores = tl.dot(query_end, ends, scores, input_precision="ieee")
    column = tl.program_id(2) * mixed.shape[1] + tl.arange(0, mixed.shape[1])
    if scales is not None and mixed.shape[1] == KEYS:  # a square tile of keys is copied as the values' is
        column = tl.max_contiguous(column, 8)
    live = is_written[:, None] & (column < VALUE_DIM)[None, :]
    values = _load_kv(lines[:, None] + column[None, :], live, value_scale, 1, KV)

    is_seen = key[None, :] < end if SEES == "source" else key[None, :] <= newest[:, None]
    if WINDOW > 0:
        is_seen &= key[None, :] > position[:, None] - WINDOW
    if FIRST > 0 or SEES == "target":
        is_seen &= key[None, :] >= oldest
    scores *= scale
    if bias is not None:
        distance = tl.minimum(tl.maximum(key[None, :] - position[:, None], -REACH), REACH)
        scores += tl.load(bias + (head * (2 * REACH + 1) + REACH)[:, None] + distance) * LOG2_E
    scores = tl.where(is_seen, scores, -INFINITY)
    new_peak = tl.maximum(peak, tl.max(scores, 1))
    weights, fade = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
    mixed = tl.dot(weights.to(values.dtype), values, mixed * fade[:, None], input_precision="ieee")
    return new_peak, total * fade + tree_sum(weights), mixed


@triton.jit
def _merge(
    peak: tl.tensor, total: tl.tensor, mixed: tl.tensor, top: tl.tensor, part_total: tl.tensor, part_mixed: tl.tensor
) -> tl.tensor:
    new_peak = tl.maximum(peak, top)
    fade, part_fade = tl.exp2(peak - new_peak), tl.exp2(top - new_peak)
    return new_peak, total * fade + part_total * part_fade, mixed * fade[:, None] + part_mixed * part_fade[:, None]


@triton.jit
def _finish(total: tl.tensor, mixed: tl.tensor, places: tl.tensor, live: tl.tensor) -> None:
    share = divide(tl.full([1], 1.0, tl.float32), total)
    tl.store(places, (mixed * share[:, None]).to(places.dtype.element_ty), live)


@triton.jit(do_not_specialize=["group"])
def attend(
    queries: tl.tensor,
    cache: tl.tensor,
    scales: tl.tensor,
    tables: tl.tensor,
    tiles: tl.tensor,
    out: tl.tensor,
    stats: tl.tensor,
    bias: tl.tensor,
    sinks: tl.tensor,
    group: tl.int32,
    scale: tl.float32,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    SLOTS: tl.constexpr,
    GROUPS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    WINDOW: tl.constexpr,
    FIRST: tl.constexpr,
    SEES: tl.constexpr,
    REACH: tl.constexpr,
    KEYS: tl.constexpr,
    LINES: tl.constexpr,
    QUERY_COLUMNS: tl.constexpr,
    END_COLUMNS: tl.constexpr,
    COLUMNS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    KV: tl.constexpr,
) -> None:
    """Attends for one tile. `scale` includes log2(e). With `stats`, each split's result goes there and to `out`.

    A latent is wider than its values. It counts as several KV heads that all lie in one place: `HEAD_SIZE` is 0.
    """
    SHARING: tl.constexpr = HEADS // KV_HEADS
    tile, kv_head = tiles + tl.program_id(0) // KV_HEADS * _FIELDS, tl.program_id(0) % KV_HEADS
    tokens, first = tl.load(tile + 1), tl.load(tile + 2)
    oldest, end = _keys_of(tile, WINDOW, FIRST, SEES)
    own_split, splits = oldest // _SPLIT + tl.program_id(1), (end + _SPLIT - 1) // _SPLIT
    if own_split < splits:  # a tile that pads a graph's batch ends at 0
        line, depth = tl.arange(0, LINES), tl.arange(0, QUERY_COLUMNS)[None, :]
        column = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        token, head = line // SHARING, kv_head * SHARING + line % SHARING
        live = (token < tokens)[:, None] & (column < VALUE_DIM)
        at = ((tl.load(tile) + token).to(tl.int64) * HEADS + head)[:, None]
        query = tl.load(queries + at * DIM + depth, (token < tokens)[:, None] & (depth < VALUE_DIM), 0.0)
        position, table = first + tl.minimum(token, tokens - 1), tables + tl.load(tile + 3) + group
        own, newest = cache + kv_head * HEAD_SIZE, tl.maximum(position, tl.load(tile + 5) - 1)
        if scales is None:
            own_scales: tl.constexpr = None
        else:
            own_scales = scales + kv_head * (HEAD_SIZE // 2)
        if VALUE_DIM < DIM:
            last = VALUE_DIM + tl.arange(0, END_COLUMNS)[None, :]
            query_end = tl.load(queries + at * DIM + last, (token < tokens)[:, None] & (last < DIM), 0.0)
        else:
            query_end: tl.constexpr = None  # type: ignore[no-redef]
        if stats is None:
            all_peak, all_total, all_mixed = _only_sinks(sinks, head, LINES, COLUMNS)
            peak, total, mixed = _nothing(LINES, COLUMNS)
            # One loop, so that the loads run ahead across the edge of a split.
            for start in range(oldest // KEYS * KEYS, end, KEYS):
                peak, total, mixed = _take_in(
                    peak, total, mixed, query, query_end, position, newest, start, oldest, end, table, own, own_scales,
                    scale, bias, head, DIM, VALUE_DIM, SLOTS, GROUPS, BLOCK_SIZE, WINDOW, FIRST, SEES, REACH, KEYS, KV,
                )  # fmt: skip
                edge = start + KEYS
                if (edge >= end) | (edge % _SPLIT == 0):
                    all_peak, all_total, all_mixed = _merge(all_peak, all_total, all_mixed, peak, total, mixed)
                    peak, total, mixed = _nothing(LINES, COLUMNS)
            _finish(all_total, all_mixed, out + at * VALUE_DIM + column, live)
        else:
            for split in range(own_split, splits, tl.num_programs(1)):
                peak, total, mixed = _nothing(LINES, COLUMNS)
                since, until = tl.maximum(split * _SPLIT, oldest // KEYS * KEYS), tl.minimum((split + 1) * _SPLIT, end)
                for start in range(since, until, KEYS):
                    peak, total, mixed = _take_in(
                        peak, total, mixed, query, query_end, position, newest, start, oldest, end, table, own,
                        own_scales, scale, bias, head, DIM, VALUE_DIM, SLOTS, GROUPS, BLOCK_SIZE, WINDOW, FIRST, SEES,
                        REACH, KEYS, KV,
                    )  # fmt: skip
                slot = (tl.load(tile + 4) + token * splits + split).to(tl.int64) * HEADS + head
                tl.store(out + slot[:, None] * VALUE_DIM + column, mixed, live)
                tl.store(stats + 2 * slot, peak, token < tokens)
                tl.store(stats + 2 * slot + 1, total, token < tokens)


@triton.jit
def merge_splits(
    partials: tl.tensor,
    stats: tl.tensor,
    tiles: tl.tensor,
    out: tl.tensor,
    sinks: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    WINDOW: tl.constexpr,
    SEES: tl.constexpr,
    LINES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    tile = tiles + tl.program_id(0) * _FIELDS
    row, tokens, first_slot = tl.load(tile), tl.load(tile + 1), tl.load(tile + 4)
    oldest, end = _keys_of(tile, WINDOW, 0, SEES)
    splits = (end + _SPLIT - 1) // _SPLIT
    head, column = tl.program_id(1) * LINES + tl.arange(0, LINES), tl.arange(0, COLUMNS)[None, :]
    live = (head < HEADS)[:, None] & (column < DIM)
    for token in range(tokens):
        peak, total, mixed = _only_sinks(sinks, tl.minimum(head, HEADS - 1), LINES, COLUMNS)
        for split in tl.range(oldest // _SPLIT, splits, num_stages=4):
            slot = (first_slot + token * splits + split).to(tl.int64) * HEADS + head
            part_peak = tl.load(stats + 2 * slot, head < HEADS, 0.0)
            part_total = tl.load(stats + 2 * slot + 1, head < HEADS, 1.0)
            part_mixed = tl.load(partials + slot[:, None] * DIM + column, live, 0.0)
            peak, total, mixed = _merge(peak, total, mixed, part_peak, part_total, part_mixed)
        _finish(total, mixed, out + ((row + token).to(tl.int64) * HEADS + head)[:, None] * DIM + column, live)
