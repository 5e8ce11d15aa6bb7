"""Paged attention, the same arithmetic for prefill, decode and encoders.

A task is a few consecutive tokens of one sequence, with all the query heads of one KV head, or some of a latent's.

Order: keys come in tiles of KEY_TILE at fixed absolute positions. A score is one chain over the head's
dimensions, then any bias. After each tile the running sums are rescaled to the largest score so far. The weights' total
is 16 chains, by position % 16; each output is one chain over the positions. Slots that a query may not see hold
anything, NaN included: their scores are selected out, and their values never enter a chain. A tile that
lies wholly behind a token's window is skipped, and blocks behind every token's window need not exist.
A sink is the first score, and its weight begins the first of the total's chains.

With quantized KV the chains run over the codes. A finished score is multiplied by its key's scale, before any bias, and
a weight by its value's scale once the total has it. A latent's key has two scales, which its codes take first.
"""

from typing import Any, get_args

import numpy as np
import torch
import torch.nn.functional as F

from baton.kernels.by_head import heads_together
from baton.kernels.cpu.elementary import exp
from baton.kernels.cpu.jit import inline_kernel, kernel
from baton.kernels.cpu.matmul import LEFT_STRIDE, MAX_DEPTH, multiply
from baton.kernels.cpu.paged_kv import KEY_TILE, keys_at, scales_at, values_at
from baton.kernels.cpu.quantized_decode import TABLE_FLOATS, list_pieces, mix_codes, score_codes
from baton.kernels.cpu.quantized_kv import is_quantized, load_scales
from baton.kernels.cpu.recorder import OPERATIONS, ProgramRecorder, RecordedRows, TaskGrid
from baton.kernels.cpu.records import QUERY_TILE
from baton.kernels.cpu.vectors import (
    LANES,
    address_of,
    first_lanes,
    floats_at,
    fma,
    integers_at,
    lane_max,
    lane_sum,
    larger,
    load,
    round_up,
    splat,
    store,
    transpose,
)
from baton.kernels.interface import KVCache, MaskType
from baton.kv_cache.spec import LatentSpec

SEES_TARGET, SEES_SOURCE = map(get_args(MaskType).index, ("target", "source"))
_NO_WINDOW = 1 << 40
_LATENT_HEADS = 8  # of one task. More would leave threads idle in a decode, and fewer would each stage the same keys


def cache_fields(cache: KVCache, layer: int) -> dict[str, Any]:
    """Returns the keywords of `ProgramRecorder.record` that tell a kernel where a layer's KV is."""
    layout, spec = cache.layout, cache.layout.spec_of(layer)
    assert layout.tokens_per_block % LANES == 0 and KEY_TILE % layout.tokens_per_block == 0
    return {
        "data": cache.of_layer(layer),
        "element": layout.dtype,
        "groups": layout.groups,
        "group": layout.place_of(layer)[0],
        "window": spec.window or _NO_WINDOW,
        "first_position": layout.first_position,
        "block_stride": cache.data.stride(0),
        "head_stride": layout.head_stride(layer),
        "code_bytes": spec.head_elements * layout.tokens_per_block,  # of a quantized head, whose scales follow them
        "tokens_per_block": layout.tokens_per_block,
        "block_shift": layout.tokens_per_block.bit_length() - 1,  # decode would spend much of its attention dividing
        "kv_heads": spec.kv_heads,
        "head_dim": spec.head_dim,
        "output_dim": spec.output_dim,
    }


@OPERATIONS.register()
def attend(
    recorder: ProgramRecorder,
    queries: RecordedRows,
    cache: KVCache,
    layer: int,
    scale: float,
    sees: MaskType = "earlier",
    bias: torch.Tensor | None = None,
    sinks: torch.Tensor | None = None,
) -> RecordedRows:
    fields = cache_fields(cache, layer)
    dim, is_latent = fields["head_dim"], isinstance(cache.layout.specs[layer], LatentSpec)
    heads, key_elements = queries.width // dim, 0 if is_latent else dim * fields["tokens_per_block"]
    if is_latent:  # as if it were several KV heads in one place, with their keys where their values are
        fields |= {"kv_heads": heads // heads_together(heads, _LATENT_HEADS), "head_stride": 0}
    kv_heads = fields["kv_heads"]
    padded, rows, parts = dim + LANES, QUERY_TILE * (heads // kv_heads), -(-dim // MAX_DEPTH)
    return recorder.record(
        _attention_task,
        queries.resized(heads * fields["output_dim"]),
        grid=TaskGrid("query_tiles", 1, kv_heads),
        scratch_floats=KEY_TILE * (3 + padded) + TABLE_FLOATS + rows * (padded + (1 + parts) * LEFT_STRIDE + 2 * LANES),
        source=queries,
        scale=float(scale),
        sees=get_args(MaskType).index(sees),
        # The ends of the bias are repeated, so that a tile's entries always lie side by side.
        bias=None if bias is None else F.pad(bias.float(), (KEY_TILE, KEY_TILE - 1), "replicate"),
        reach=0 if bias is None else bias.shape[1] // 2,
        sinks=sinks,
        key_elements=key_elements,
        **fields,
    )


@inline_kernel
def _stage_scales(op: Any, paged: Any, first: int, count: int, staged: Any) -> None:
    """Widens the scales of a tile's keys, and those of its values to KEY_TILE further on."""
    for offset in range(0, count, LANES):
        scales = scales_at(op, paged, first + offset)
        store(staged + offset, load_scales(scales, paged[0]))
        store(staged + (KEY_TILE + offset), load_scales(scales + op.tokens_per_block, paged[0]))


@inline_kernel
def _apply_scales(row: Any, scales: Any) -> None:
    for i in range(0, KEY_TILE, LANES):
        store(row + i, load(row + i) * load(scales + i))


@inline_kernel
def _score(queries: Any, keys: Any, scores: Any, zeros: Any, ahead: Any) -> None:
    """Multiplies as `multiply` does. A head too wide for one call has its queries in parts, a stride apart."""
    (left, height, part_stride), (right, step_stride, panel_stride, dim, panels) = queries, keys
    out = (scores, np.int64(LEFT_STRIDE))
    for begin in range(0, dim, MAX_DEPTH):
        part = (right + begin * step_stride, step_stride, panel_stride, min(MAX_DEPTH, dim - begin), panels)
        multiply((left, height), part, out if begin else (zeros, np.int64(0)), out, ahead)
        left, ahead = left + part_stride, (ahead[0], np.int64(0))


@kernel
def _score_in_place(op: Any, paged: Any, first: int, count: int, queries: Any, scores: Any, zeros: Any) -> None:
    """Scores one token, which is bound by memory: reads each block of keys in place, and prefetches its values."""
    slots = op.tokens_per_block
    for offset in range(0, count, slots):
        keys, values = keys_at(op, paged, first + offset), values_at(op, paged, first + offset)
        right = (keys, slots, np.int64(LANES), op.head_dim, (min(slots, count - offset) + LANES - 1) // LANES)
        ahead = (address_of(values), address_of(values) - address_of(keys))
        _score(queries, right, scores + offset, zeros, ahead)


@kernel
def _mix_in_place(op: Any, paged: Any, first: int, count: int, left: Any, sums: Any, following: Any) -> None:
    """Adds up one token's weighted values, reading each block in place. `first` may lie inside a block.

    The next tile's keys are prefetched or, near the end, the first keys of the `following` sequence.
    """
    weights, rows = left
    slots, end = op.tokens_per_block, paged[2]
    position = first
    while position < first + count:
        values, steps = values_at(op, paged, position), min(slots - (position & (slots - 1)), first + count - position)
        ahead = (address_of(values), np.int64(0))
        size = address_of(values + slots * op.head_dim) - address_of(values)
        if position + KEY_TILE < end:
            ahead = (address_of(keys_at(op, paged, position + KEY_TILE)), size)
        elif position % KEY_TILE < following[2]:
            ahead = (address_of(keys_at(op, following, position % KEY_TILE)), size)
        right = (values, op.head_dim, np.int64(LANES), steps, sums[1] // LANES)
        multiply((weights + (position - first), rows), right, sums, sums, ahead)
        position += steps


@inline_kernel
def _stage_latents(op: Any, paged: Any, first: int, panel: Any) -> None:
    dim, latents = op.head_dim, values_at(op, paged, first)
    if not is_quantized(latents):
        for i in range(0, dim, LANES):
            transpose(latents + i, dim, panel + i * LANES, None)
        return
    scales = scales_at(op, paged, first)
    for begin, end, at in (np.int64(0), op.output_dim, op.tokens_per_block), (op.output_dim, dim, np.int64(0)):
        factors = load_scales(scales + at, latents)
        for i in range(begin, end, LANES):  # what runs past a part's end is written over by the next
            transpose(latents + i, dim, panel + i * LANES, factors)


@kernel
def _score_staged(
    op: Any, paged: Any, first: int, count: int, queries: Any, scores: Any, zeros: Any, staged: Any
) -> None:
    """Scores many tokens: widens the keys once, to fp32 panels of [16 positions][dimension][16]."""
    dim, slots = op.head_dim, op.tokens_per_block
    for offset in range(0, count, LANES):
        if op.key_elements:
            keys = keys_at(op, paged, first + offset)
            for i in range(dim):
                store(staged + (offset * dim + i * LANES), load(keys + i * slots))
        else:
            _stage_latents(op, paged, first + offset, staged + offset * dim)
    right = (staged, np.int64(LANES), dim * LANES, dim, (count + LANES - 1) // LANES)
    _score(queries, right, scores, zeros, (address_of(staged), np.int64(0)))


@kernel
def _stage_values(op: Any, paged: Any, first: int, count: int, staged: Any) -> None:
    """Widens values to fp32 panels of [16 dimensions][position][16]."""
    dim = op.head_dim
    for offset in range(0, count, LANES):
        values = values_at(op, paged, first + offset)
        for i in range(0, op.output_dim, LANES):
            for slot in range(LANES):
                store(staged + (i * KEY_TILE + (offset + slot) * LANES), load(values + (slot * dim + i)))


@kernel
def _mix_staged(staged: Any, begin: int, end: int, weights: Any, rows: int, sums: Any) -> None:
    if begin < end:
        right = (staged + begin * LANES, np.int64(LANES), np.int64(KEY_TILE * LANES), end - begin, sums[1] // LANES)
        multiply((weights + begin, rows), right, sums, sums, (address_of(staged), np.int64(0)))


@inline_kernel
def _seen(op: Any, view: Any, position: int, first: int, count: int) -> Any:
    """Returns the begin and end of what the token at `position` sees, among `count` keys from `first`."""
    lowest, seen_by_all = view
    return max(0, max(lowest, position + 1 - op.window) - first), min(count, max(seen_by_all, position + 1) - first)


@kernel
def _add_bias(op: Any, head: int, distance: int, count: int, scores: Any) -> None:
    """Adds the position bias to one row of scores. `distance` is the first key's position less the query's."""
    half = op.reach + KEY_TILE
    bias = floats_at(op.bias) + (head * 2 * half + half + max(-half, min(op.reach, distance)))
    for i in range(0, count, LANES):
        store(scores + i, load(scores + i) + load(bias + i))


@inline_kernel
def _scores_to_weights(scores: Any, seen: Any, state: Any, padded_dim: int, scaling: Any) -> None:
    """Takes one row's online softmax over one more tile. `scaling` is the cache, and any scales of its values."""
    cache, value_scales = scaling
    peak, total, output = state
    hidden, visible = seen
    for i in range(hidden):
        scores[i] = np.float32(-np.inf)
    whole = (visible - 1) // LANES * LANES
    last = first_lanes(load(scores + whole), visible - whole, -np.inf)
    store(scores + whole, last)
    old_peak = load(peak)
    highest = larger(last, old_peak)
    for i in range(0, whole, LANES):
        highest = larger(load(scores + i), highest)
    top = lane_max(highest)
    new_peak = splat(top)
    added = splat(0.0)
    for i in range(0, visible, LANES):
        weights = exp(load(scores + i) - new_peak)
        store(scores + i, weights * load(value_scales + i) if is_quantized(cache) else weights)
        added = added + weights
    if top == peak[0]:  # the factor would be exactly 1
        store(total, load(total) + added)
        return
    shrink = exp(old_peak - new_peak)
    store(peak, new_peak)
    store(total, fma(load(total), shrink, added))
    for i in range(0, padded_dim, LANES):
        store(output + i, load(output + i) * shrink)


@kernel
def _attention_task(op: Any, batch: Any, task: Any, cache: Any) -> None:
    kv_head, tile = task.number // batch.query_tiles, task.number % batch.query_tiles
    first_row = integers_at(batch.query_tile_starts)[tile]
    tokens = integers_at(batch.query_tile_starts)[tile + 1] - first_row
    position = integers_at(batch.positions)[first_row]
    table = integers_at(batch.tables + 8 * integers_at(batch.table_starts)[first_row])
    dim, output_dim, padded = op.head_dim, op.output_dim, round_up(op.output_dim, LANES)
    group = op.source_width // dim // op.kv_heads
    rows, source = tokens * group, integers_at(batch.sources)[first_row]
    is_causal = op.sees != SEES_SOURCE and position >= source
    end = position + tokens if is_causal else source
    view = (source if op.sees == SEES_TARGET else op.first_position, 0 if is_causal else source)
    paged = (cache + kv_head * op.head_stride, table, end)
    next_row = min(first_row + tokens, batch.own_rows - 1)
    next_table = integers_at(batch.tables + 8 * integers_at(batch.table_starts)[next_row])
    following = (paged[0], next_table, integers_at(batch.positions)[next_row])

    zeros = floats_at(task.scratch)
    scales = zeros + KEY_TILE
    tables = address_of(scales + 2 * KEY_TILE)
    staged = scales + (2 * KEY_TILE + TABLE_FLOATS)
    queries = staged + KEY_TILE * (dim + LANES)
    outputs = queries + (dim + MAX_DEPTH - 1) // MAX_DEPTH * rows * LEFT_STRIDE
    scores = outputs + rows * padded
    peaks = scores + rows * LEFT_STRIDE
    totals = peaks + rows * LANES
    for i in range(0, KEY_TILE, LANES):
        store(zeros + i, splat(0.0))
    for row in range(rows):
        query = floats_at(op.source) + (
            (first_row + row // group) * op.source_stride + (kv_head * group + row % group) * dim
        )
        for i in range(0, dim, LANES):
            store(
                queries + ((i // MAX_DEPTH * rows + row) * LEFT_STRIDE + i % MAX_DEPTH),
                load(query + i) * splat(op.scale),
            )
        for i in range(0, padded, LANES):
            store(outputs + (row * padded + i), splat(0.0))
        sink = floats_at(op.sinks)[kv_head * group + row % group] if op.sinks else np.float32(-np.inf)
        store(peaks + row * LANES, splat(sink))
        store(totals + row * LANES, first_lanes(splat(1.0), 1 if op.sinks else 0, 0.0))

    oldest = max(view[0], position + 1 - op.window)
    for first in range(oldest // KEY_TILE * KEY_TILE, end, KEY_TILE):
        count = min(KEY_TILE, end - first)
        # The tokens that see any of this tile, and the first of its blocks that one of them reads.
        earliest = max(0, first - position) if is_causal else 0
        latest = min(tokens, first + count - 1 + op.window - position) - 1
        gone = max(0, oldest - first) // op.tokens_per_block * op.tokens_per_block
        top, height = earliest * group, (latest + 1 - earliest) * group
        left, weights = (queries + top * LEFT_STRIDE, height, rows * LEFT_STRIDE), scores + top * LEFT_STRIDE
        if tokens == 1 and is_quantized(cache):
            list_pieces(op, paged, following, first, gone, count, tables)
        if tokens == 1 and op.key_elements and is_quantized(cache):
            score_codes(op, cache, tables, gone, count, left, weights, zeros)
        elif tokens == 1 and op.key_elements:
            _score_in_place(op, paged, first + gone, count - gone, left, weights + gone, zeros)
        else:
            _score_staged(op, paged, first + gone, count - gone, left, weights + gone, zeros, staged)
        if is_quantized(cache):
            _stage_scales(op, paged, first + gone, count - gone, scales + gone)

        for token in range(earliest, latest + 1):
            seen = _seen(op, view, position + token, first, count)
            for row in range(token * group, (token + 1) * group):
                own, scaling = scores + row * LEFT_STRIDE, (cache, scales + KEY_TILE)
                state = (peaks + row * LANES, totals + row * LANES, outputs + row * padded)
                if is_quantized(cache) and op.key_elements:
                    _apply_scales(own, scales)
                if op.bias:
                    head = kv_head * group + row - token * group
                    _add_bias(op, head, first - position - token, count, own)
                if seen[0] == 0 and seen[1] == KEY_TILE:  # as constants, so that its loops unroll
                    _scores_to_weights(own, (np.int64(0), np.int64(KEY_TILE)), state, padded, scaling)
                else:
                    _scores_to_weights(own, seen, state, padded, scaling)

        all_from, all_to = (
            _seen(op, view, position + latest, first, count)[0],
            _seen(op, view, position + earliest, first, count)[1],
        )
        if tokens == 1 and is_quantized(cache):
            mix_codes(op, cache, tables, all_from, count, (weights, rows), (outputs, padded))
            continue
        if tokens == 1:
            seen_weights = (weights + all_from, rows)
            _mix_in_place(op, paged, first + all_from, count - all_from, seen_weights, (outputs, padded), following)
            continue
        # Each token's chains run over what it sees first, then what all these tokens see, then the rest of its own.
        _stage_values(op, paged, first + gone, count - gone, staged + gone * LANES)
        if all_from >= all_to:
            all_from = all_to = count
        for token in range(earliest, latest + 1 if all_from else 0):
            (begin, stop), row = _seen(op, view, position + token, first, count), token * group
            sums = (outputs + row * padded, padded)
            _mix_staged(staged, begin, min(stop, all_from), scores + row * LEFT_STRIDE, group, sums)
        _mix_staged(staged, all_from, all_to, weights, height, (outputs + top * padded, padded))
        for token in range(earliest + 1, latest + 1 if all_to < count else 0):
            stop, row = _seen(op, view, position + token, first, count)[1], token * group
            _mix_staged(staged, all_to, stop, scores + row * LEFT_STRIDE, group, (outputs + row * padded, padded))

    for row in range(rows):
        target = floats_at(op.target) + (
            (first_row + row // group) * op.target_stride + (kv_head * group + row % group) * output_dim
        )
        total = lane_sum(load(totals + row * LANES))
        whole = output_dim // LANES * LANES
        for i in range(0, whole, LANES):
            store(target + i, load(outputs + (row * padded + i)) / splat(total))
        for i in range(whole, output_dim):
            target[i] = outputs[row * padded + i] / total
