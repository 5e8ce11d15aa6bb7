"""The gated delta rule and Mamba-2, with their convolution. Prefill and decode both run the plain recurrence.

A task is a few neighbouring heads of one span, whose pieces of a block lie side by side. It gathers their states, and
takes a few tokens at a time through one panel after another, so that the panel stays in the L1 cache.

Order: a convolution is its bias, then one chain from the oldest tap. A sum of squares is 16 chains that meet in a fixed
tree. Each element of S'k and of S'q is one chain over the key's dimensions.
"""

import math
from typing import Any

import numpy as np

from baton.kernels.cpu.elementary import exp, log, sigmoid, silu
from baton.kernels.cpu.jit import inline_kernel, kernel
from baton.kernels.cpu.recorder import OPERATIONS, ProgramRecorder, RecordedRows, TaskGrid
from baton.kernels.cpu.target import TARGET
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

# These affect only speed.
_RUN_TOKENS = 16  # taken through a panel at once
_PIECES_AHEAD, _ROWS_AHEAD = 4, 4  # both lie too far apart for the core's own prefetcher
_TASK_FLOATS, _MOST_TASK_HEADS = 1 << 16, 16  # the matrices of a task stay in the L2 cache
_IN_PAIRS = TARGET.accumulators > 8  # with a register for a whole row, one panel has too few chains to fill the core


def _heads_of_a_task(spec: StateSpec, threads: int) -> int:
    """Returns as many as still leave one span's tasks to share out evenly."""
    most = min(_MOST_TASK_HEADS, _TASK_FLOATS // spec.matrix_floats)
    tasks = {count: spec.kv_heads // count for count in range(2, most + 1) if spec.kv_heads % count == 0}
    return max((count for count, each in tasks.items() if each % threads == 0 or each > 4 * threads), default=1)


@OPERATIONS.register()
def recur(recorder: ProgramRecorder, x: RecordedRows, weights: Recurrence, cache: KVCache, layer: int) -> RecordedRows:
    spec, pieces = cache.layout.spec_of(layer), cache.of_layer(layer)
    assert isinstance(spec, StateSpec)
    heads, line, stored_floats = (
        _heads_of_a_task(spec, recorder.threads),
        spec.line_floats,
        spec.head_floats(MAX_DRAFT_TOKENS),
    )
    # Each head has its state and then the lines that it will store. The odd stride spreads them over a cache's sets.
    head_stride = stored_floats + (spec.conv_taps + MAX_DRAFT_TOKENS) * line | LANES
    return recorder.record(
        _recur_task,
        x.resized(spec.kv_heads * spec.value_dim),
        pieces,
        grid=TaskGrid("states", 1, spec.kv_heads // heads),
        scratch_floats=heads * head_stride + (spec.conv_taps + 3 * _RUN_TOKENS) * line + spec.head_dim * LANES,
        source=x,
        is_delta_rule=weights.is_delta_rule,
        columns=weights.columns,
        conv=weights.conv,
        constants=weights.constants,
        heads=heads,
        key_dim=spec.head_dim,
        value_dim=spec.value_dim,
        key_floats=in_panels(spec.head_dim),
        taps=spec.conv_taps,
        line=line,
        matrix_floats=spec.matrix_floats,
        stored_floats=stored_floats,
        head_stride=head_stride,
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
        for head in range(op.heads):
            for i in range(0, min(op.piece, floats - first), LANES):
                prefetch(address_of(ahead + (head * op.piece + i)))
                store(target + (head * op.head_stride + first + i), load(piece + (head * op.piece + i)))


@kernel
def _scatter(op: Any, source: Any, begin: int, floats: int, pieces: Any, blocks: Any) -> None:
    """Writes the floats of each head's state from `begin` on."""
    end = (begin + floats + op.piece - 1) // op.piece
    for index in range(begin // op.piece, end):
        piece, first = pieces + blocks[index] * op.block_stride, index * op.piece
        ahead = pieces + blocks[min(index + _PIECES_AHEAD, end - 1)] * op.block_stride
        for head in range(op.heads):
            for i in range(max(0, begin - first), min(op.piece, begin + floats - first), LANES):
                prefetch(address_of(ahead + (head * op.piece + i)))
                store(piece + (head * op.piece + i), load(source + (head * op.head_stride + first - begin + i)))


@inline_kernel
def _copy_padded(source: Any, count: int, ahead: int, target: Any) -> None:
    for i in range(0, count, LANES):
        prefetch(address_of(source + (ahead + i)))
        store(target + i, first_lanes(load(source + i), count - i, 0.0))


@kernel
def _fetch_lines(op: Any, span: Any, head: int, stored: Any, positions: Any, first: int, lines: Any) -> None:
    """Writes a range of positions' lines: from the state before the span's start, and from its rows after.

    `first` is 0 or, to leave the query and the key as they are, the value's place in a line.
    """
    first_row, start, held = span[0], span[2], span[3]
    columns, ahead = words_at(op.columns + 20 * head), _ROWS_AHEAD * op.source_stride
    for position in range(positions[0], positions[1]):
        line = lines + (position - positions[0]) * op.line
        if position < start:
            old = stored + (op.matrix_floats + (position - held + op.taps - 1) * op.line)
            for i in range(first, op.line, LANES):
                store(line + i, load(old + i))
            continue
        row, gates = floats_at(op.source) + (first_row + position - start) * op.source_stride, line + (op.line - LANES)
        if not first:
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
def _convolve(op: Any, head: int, lines: Any, count: int, first: int, ready: Any) -> None:
    """Writes each token's q, k and v from `first` on, and in place of its gates the decay and its update's factor."""
    taps, constants = floats_at(op.conv) + head * (op.taps + 1) * op.line, floats_at(op.constants) + 3 * head
    gates_at = op.line - LANES
    for token in range(count):
        window, target = lines + token * op.line, ready + token * op.line
        for i in range(first, gates_at, LANES):
            total = load(taps + (op.taps * op.line + i))
            for at in range(i, op.taps * op.line, op.line):
                total = fma(load(taps + at), load(window + at), total)
            store(target + i, silu(total))
    for token in range(count):  # in a loop of its own, where the tokens' long chains overlap
        gates, target = lines + ((token + op.taps - 1) * op.line + gates_at), ready + token * op.line
        x = gates[0] + constants[1]
        factor = step = np.float32(max(x, np.float32(0)) + log(1.0 + np.float64(lane_max(exp(splat(-abs(x)))))))
        if op.is_delta_rule:
            factor = lane_max(sigmoid(splat(gates[1])))
        target[gates_at], target[gates_at + 1] = lane_max(exp(splat(constants[0] * step))), factor
    for token in range(count if op.is_delta_rule and not first else 0):
        _scale_to(ready + token * op.line, op.key_floats, 1.0 / op.key_dim)
        _scale_to(ready + (token * op.line + op.key_floats), op.key_floats, 1.0)


@inline_kernel
def _updated(row: Any, decay: Any, key: Any, update: Any) -> Any:
    result = fma(key, update, load(row) * decay)
    store(row, result)
    return result


@kernel
def _run_panels(op: Any, one: Any, two: Any, column: int, ready: Any, count: int, skip: float, outputs: Any) -> None:
    """Takes tokens through 16 columns of the matrix and, `_IN_PAIRS`, the 16 after them.

    The loop that updates a panel also reads it with the next key.
    """
    recalled, recalled_2, dim, gates_at = splat(0.0), splat(0.0), op.key_dim, op.line - LANES
    for i in range(dim if op.is_delta_rule else 0):
        k = splat(ready[op.key_floats + i])
        recalled = fma(k, load(one + i * LANES), recalled)
        if _IN_PAIRS:
            recalled_2 = fma(k, load(two + i * LANES), recalled_2)
    for token in range(count):
        query = ready + token * op.line
        key, values = query + op.key_floats, query + (2 * op.key_floats + column)
        decay, factor = splat(query[gates_at]), splat(query[gates_at + 1])
        update, update_2 = (
            (load(values) - decay * recalled) * factor,
            (load(values + LANES) - decay * recalled_2) * factor,
        )
        output = output_2 = recalled = recalled_2 = splat(0.0)
        if op.is_delta_rule and token + 1 < count:
            following = key + op.line
            for i in range(dim):
                q, k, next_k = splat(query[i]), splat(key[i]), splat(following[i])
                row = _updated(one + i * LANES, decay, k, update)
                output, recalled = fma(q, row, output), fma(next_k, row, recalled)
                if _IN_PAIRS:
                    row = _updated(two + i * LANES, decay, k, update_2)
                    output_2, recalled_2 = fma(q, row, output_2), fma(next_k, row, recalled_2)
        else:
            for i in range(dim):
                q, k = splat(query[i]), splat(key[i])
                output = fma(q, _updated(one + i * LANES, decay, k, update), output)
                if _IN_PAIRS:
                    output_2 = fma(q, _updated(two + i * LANES, decay, k, update_2), output_2)
        store(outputs + (token * op.line + column), fma(splat(skip), load(values), output))
        if _IN_PAIRS:
            store(outputs + (token * op.line + column + LANES), fma(splat(skip), load(values + LANES), output_2))


@kernel
def _advance(op: Any, span: Any, first_head: int, stored: Any, position: int, count: int) -> None:
    """Takes tokens through each of a task's heads, and writes their outputs."""
    lines = stored + op.heads * op.head_stride
    ready = lines + (op.taps + _RUN_TOKENS) * op.line
    outputs = ready + _RUN_TOKENS * op.line
    spare, columns = outputs + _RUN_TOKENS * op.line, words_at(op.columns)  # the mate of an odd last panel
    for head in range(first_head, first_head + op.heads):
        matrix, skip = stored + (head - first_head) * op.head_stride, floats_at(op.constants)[3 * head + 2]
        has_same_key = head > first_head and columns[5 * head] == columns[5 * head - 5]
        first = 2 * op.key_floats * has_same_key
        _fetch_lines(op, span, head, matrix, (position - op.taps + 1, position + count), first, lines)
        _convolve(op, head, lines, count, first, ready)
        for column in range(0, op.value_dim, LANES * (1 + _IN_PAIRS)):
            second = matrix + (column + LANES) * op.key_dim if column + LANES < op.value_dim else spare
            _run_panels(op, matrix + column * op.key_dim, second, column, ready, count, skip, outputs)
        for token in range(max(0, span[2] - position), count):
            row = span[0] + position + token - span[2]
            source, target = (
                outputs + token * op.line,
                floats_at(op.target) + (row * op.target_stride + head * op.value_dim),
            )
            for i in range(0, op.value_dim - LANES + 1, LANES):
                store(target + i, load(source + i))
            for i in range(op.value_dim - op.value_dim % LANES, op.value_dim):  # a vector would reach the next head
                target[i] = source[i]


@kernel
def _save(op: Any, span: Any, first_head: int, stored: Any, positions: Any, pieces: Any, blocks: Any) -> None:
    """Writes the matrices, which are at the first position, and the lines that they need up to the second."""
    begin, end = positions[0] - op.taps + 1, positions[1]
    for index in range(op.heads):
        own = stored + index * op.head_stride
        _fetch_lines(op, span, first_head + index, own, (begin, end), np.int64(0), own + op.stored_floats)
    _scatter(op, stored, np.int64(0), op.matrix_floats, pieces, blocks)
    _scatter(op, stored + op.stored_floats, op.matrix_floats, (end - begin) * op.line, pieces, blocks)


@kernel
def _recur_task(op: Any, batch: Any, task: Any, cache: Any) -> None:
    first_head = task.number // batch.states * op.heads
    span = integers_at(batch.state_records + 8 * STATE_FIELDS * (task.number % batch.states))
    start, end, position, settled = span[2], span[2] + span[1], span[3], span[4]
    pieces, blocks = cache + first_head * op.piece, integers_at(batch.tables + 8 * span[5])
    snapshots, snapshot, stored = span[6], batch.tables + 8 * span[7], floats_at(task.scratch)

    floats = op.matrix_floats + (op.taps - 1 + start - position) * op.line
    if position:
        _gather(op, pieces, blocks, floats, stored)
    else:
        for index in range(op.heads):
            for i in range(0, floats, LANES):
                store(stored + (index * op.head_stride + i), splat(0.0))
    while True:
        if snapshots and position == integers_at(snapshot)[0]:
            _save(op, span, first_head, stored, (position, position), pieces, integers_at(snapshot + 8))
            snapshots, snapshot = snapshots - 1, snapshot + 8 * (1 + op.snapshot_blocks)
        if position == settled:
            _save(op, span, first_head, stored, (position, end), pieces, blocks)
        if position == end:
            return
        stop = integers_at(snapshot)[0] if snapshots else settled if position < settled else end
        count = min(_RUN_TOKENS, stop - position)
        _advance(op, span, first_head, stored, position, count)
        position += count
