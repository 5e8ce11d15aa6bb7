"""The gated delta rule and Mamba-2, with their convolution. Prefill and decode both run the plain recurrence.

A task is one head of one span. It gathers the head's state from its blocks, and takes a few tokens at a time through
one panel after another, so that the panel stays in the L1 cache.

Order: a convolution is its bias, then one chain from the oldest tap. A sum of squares is 16 chains that meet in a fixed
tree. Each element of S'k and of S'q is one chain over the key's dimensions.
"""

import math
from typing import Any

import numpy as np

from baton.kernels.cpu.elementary import exp, log, sigmoid, silu
from baton.kernels.cpu.jit import inline_kernel, kernel
from baton.kernels.cpu.recorder import OPERATIONS, ProgramRecorder, RecordedRows, TaskGrid
from baton.kernels.cpu.vectors import (
    LANES,
    address_of,
    first_lanes,
    floats_at,
    fma,
    integers_at,
    lane_max,
    lane_sum,
    load,
    prefetch,
    splat,
    store,
    words_at,
)
from baton.kernels.interface import KVCache
from baton.kernels.recurrent import STATE_FIELDS, Recurrence
from baton.kv_cache.span_state import MAX_DRAFT_TOKENS
from baton.kv_cache.spec import StateSpec, in_panels

_RUN_TOKENS = 16  # taken through a panel at once; it affects only speed
_PIECES_AHEAD, _ROWS_AHEAD = 2, 4  # both lie too far apart for the core's own prefetcher


@OPERATIONS.register()
def recur(recorder: ProgramRecorder, x: RecordedRows, weights: Recurrence, cache: KVCache, layer: int) -> RecordedRows:
    spec, pieces = cache.layout.spec_of(layer), cache.of_layer(layer)
    assert isinstance(spec, StateSpec)
    stored_floats = spec.head_floats(MAX_DRAFT_TOKENS)
    return recorder.record(
        _recur_task,
        x.resized(spec.kv_heads * spec.value_dim),
        pieces,
        grid=TaskGrid("states", 1, spec.kv_heads),
        scratch_floats=stored_floats + (spec.conv_taps + max(3 * _RUN_TOKENS, MAX_DRAFT_TOKENS)) * spec.line_floats,
        source=x,
        is_delta_rule=weights.is_delta_rule,
        columns=weights.columns,
        conv=weights.conv,
        constants=weights.constants,
        heads=spec.kv_heads,
        key_dim=spec.head_dim,
        value_dim=spec.value_dim,
        key_floats=in_panels(spec.head_dim),
        taps=spec.conv_taps,
        line=spec.line_floats,
        matrix_floats=spec.matrix_floats,
        stored_floats=stored_floats,
        piece=pieces.shape[3],
        block_stride=pieces.stride(0),
        snapshot_blocks=cache.layout.state_blocks(),
    )


@kernel
def _gather(op: Any, pieces: Any, blocks: Any, floats: int, target: Any) -> None:
    count = (floats + op.piece - 1) // op.piece
    for index in range(count):
        piece, first = pieces + blocks[index] * op.block_stride, index * op.piece
        ahead = pieces + blocks[min(index + _PIECES_AHEAD, count - 1)] * op.block_stride
        for i in range(0, min(op.piece, floats - first), LANES):
            prefetch(address_of(ahead + i))
            store(target + (first + i), load(piece + i))


@kernel
def _scatter(op: Any, source: Any, begin: int, floats: int, pieces: Any, blocks: Any) -> None:
    """Writes the floats of a head's state from `begin` on."""
    for index in range(begin // op.piece, (begin + floats + op.piece - 1) // op.piece):
        piece, first = pieces + blocks[index] * op.block_stride, index * op.piece
        for i in range(max(0, begin - first), min(op.piece, begin + floats - first), LANES):
            store(piece + i, load(source + (first - begin + i)))


@inline_kernel
def _copy_padded(source: Any, count: int, ahead: int, target: Any) -> None:
    for i in range(0, count, LANES):
        prefetch(address_of(source + (ahead + i)))
        store(target + i, first_lanes(load(source + i), count - i, 0.0))


@kernel
def _fetch_lines(op: Any, span: Any, head: int, stored: Any, begin: int, end: int, lines: Any) -> None:
    """Writes the lines of these positions: from the state before the span's start, and from its rows after."""
    first_row, start, held = span[0], span[2], span[3]
    columns, ahead = words_at(op.columns + 20 * head), _ROWS_AHEAD * op.source_stride
    for position in range(begin, end):
        line = lines + (position - begin) * op.line
        if position < start:
            old = stored + (op.matrix_floats + (position - held + op.taps - 1) * op.line)
            for i in range(0, op.line, LANES):
                store(line + i, load(old + i))
            continue
        row, gates = floats_at(op.source) + (first_row + position - start) * op.source_stride, line + (op.line - LANES)
        _copy_padded(row + np.int64(columns[0]), op.key_dim, ahead, line)
        _copy_padded(row + np.int64(columns[1]), op.key_dim, ahead, line + op.key_floats)
        _copy_padded(row + np.int64(columns[2]), op.value_dim, ahead, line + 2 * op.key_floats)
        store(gates, splat(0.0))
        gates[0], gates[1] = row[np.int64(columns[3])], row[np.int64(columns[4])]


@inline_kernel
def _scale_to(vector: Any, floats: int, squared_length: float) -> None:
    squares = splat(0.0)
    for i in range(0, floats, LANES):
        squares = fma(load(vector + i), load(vector + i), squares)
    factor = splat(math.sqrt(squared_length / (np.float64(lane_sum(squares)) + 1e-6)))
    for i in range(0, floats, LANES):
        store(vector + i, load(vector + i) * factor)


@kernel
def _convolve(op: Any, head: int, lines: Any, count: int, ready: Any) -> None:
    """Writes each token's q, k and v, and in place of its gates the decay and the factor of its update."""
    taps, constants = floats_at(op.conv) + head * (op.taps + 1) * op.line, floats_at(op.constants) + 3 * head
    gates_at = op.line - LANES
    for token in range(count):
        window, target = lines + token * op.line, ready + token * op.line
        for i in range(0, gates_at, LANES):
            total = load(taps + (op.taps * op.line + i))
            for at in range(i, op.taps * op.line, op.line):
                total = fma(load(taps + at), load(window + at), total)
            store(target + i, silu(total))
        gates = window + ((op.taps - 1) * op.line + gates_at)
        x = gates[0] + constants[1]
        factor = step = np.float32(max(x, np.float32(0)) + log(1.0 + np.float64(lane_max(exp(splat(-abs(x)))))))
        if op.is_delta_rule:
            _scale_to(target, op.key_floats, 1.0 / op.key_dim)
            _scale_to(target + op.key_floats, op.key_floats, 1.0)
            factor = lane_max(sigmoid(splat(gates[1])))
        target[gates_at], target[gates_at + 1] = lane_max(exp(splat(constants[0] * step))), factor


@kernel
def _run_panel(op: Any, panel: Any, column: int, ready: Any, count: int, skip: float, outputs: Any) -> None:
    """Takes tokens through 16 columns of the matrix. The loop that updates it also reads it with the next key."""
    recalled, dim, gates_at = splat(0.0), op.key_dim, op.line - LANES
    for i in range(dim if op.is_delta_rule else 0):
        recalled = fma(splat(ready[op.key_floats + i]), load(panel + i * LANES), recalled)
    for token in range(count):
        query = ready + token * op.line
        key, value = query + op.key_floats, load(query + (2 * op.key_floats + column))
        decay, output = splat(query[gates_at]), splat(0.0)
        update, recalled = (value - decay * recalled) * splat(query[gates_at + 1]), splat(0.0)
        if op.is_delta_rule and token + 1 < count:
            following = key + op.line
            for i in range(dim):
                row = fma(splat(key[i]), update, load(panel + i * LANES) * decay)
                store(panel + i * LANES, row)
                output, recalled = fma(splat(query[i]), row, output), fma(splat(following[i]), row, recalled)
        else:
            for i in range(dim):
                row = fma(splat(key[i]), update, load(panel + i * LANES) * decay)
                store(panel + i * LANES, row)
                output = fma(splat(query[i]), row, output)
        store(outputs + (token * op.line + column), fma(splat(skip), value, output))


@kernel
def _save(op: Any, span: Any, head: int, stored: Any, positions: Any, pieces: Any, blocks: Any) -> None:
    """Writes the matrix, which is at the first position, and the lines that it needs up to the second."""
    begin, end, lines = positions[0] - op.taps + 1, positions[1], stored + op.stored_floats
    _fetch_lines(op, span, head, stored, begin, end, lines)
    _scatter(op, stored, np.int64(0), op.matrix_floats, pieces, blocks)
    _scatter(op, lines, op.matrix_floats, (end - begin) * op.line, pieces, blocks)


@kernel
def _recur_task(op: Any, batch: Any, task: Any, cache: Any) -> None:
    head, span = (
        task.number // batch.states,
        integers_at(batch.state_records + 8 * STATE_FIELDS * (task.number % batch.states)),
    )
    first_row, start, end, position, settled = span[0], span[2], span[2] + span[1], span[3], span[4]
    pieces, blocks = cache + head * op.piece, integers_at(batch.tables + 8 * span[5])
    snapshots, snapshot = span[6], batch.tables + 8 * span[7]
    stored = floats_at(task.scratch)
    lines = stored + op.stored_floats
    ready = lines + (op.taps + _RUN_TOKENS) * op.line
    outputs = ready + _RUN_TOKENS * op.line

    floats = op.matrix_floats + (op.taps - 1 + start - position) * op.line
    if position:
        _gather(op, pieces, blocks, floats, stored)
    else:
        for i in range(0, floats, LANES):
            store(stored + i, splat(0.0))
    while True:
        if snapshots and position == integers_at(snapshot)[0]:
            _save(op, span, head, stored, (position, position), pieces, integers_at(snapshot + 8))
            snapshots, snapshot = snapshots - 1, snapshot + 8 * (1 + op.snapshot_blocks)
        if position == settled:
            _save(op, span, head, stored, (position, end), pieces, blocks)
        if position == end:
            return
        stop = integers_at(snapshot)[0] if snapshots else settled if position < settled else end
        count = min(_RUN_TOKENS, stop - position)
        _fetch_lines(op, span, head, stored, position - op.taps + 1, position + count, lines)
        _convolve(op, head, lines, count, ready)
        skip = floats_at(op.constants)[3 * head + 2]
        for column in range(0, op.value_dim, LANES):
            _run_panel(op, stored + column * op.key_dim, column, ready, count, skip, outputs)
        for token in range(max(0, start - position), count):
            row = first_row + position + token - start
            target = floats_at(op.target) + (row * op.target_stride + head * op.value_dim)
            for i in range(op.value_dim):
                target[i] = outputs[token * op.line + i]
        position += count
