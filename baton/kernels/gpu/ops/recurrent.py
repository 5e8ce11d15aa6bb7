"""The gated delta rule and Mamba-2, with their convolution. Prefill and decode both run the plain recurrence.

A program keeps one panel of one head's matrix in registers, and takes a span's tokens through it. All of a head's
programs read its stored lines, so a second kernel moves those on afterwards.

Order: a convolution is its bias, then the taps from the oldest. Every sum over a key's dimensions is a `tree_sum`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from baton.kernels.gpu.device import power_of_two
from baton.kernels.gpu.elementary import LOG2_E, activate, divide, sigmoid, softplus, tree_sum
from baton.kernels.gpu.launcher import OPERATIONS, Launcher, LazySum
from baton.kernels.interface import KVCache
from baton.kernels.recurrent import STATE_FIELDS, Recurrence
from baton.kv_cache.spec import PANEL, StateSpec, in_panels

_FIELDS, _PANEL = tl.constexpr(STATE_FIELDS), tl.constexpr(PANEL)


class _Sizes(NamedTuple):
    source_width: int
    heads: int
    key_dim: int
    value_dim: int
    key_floats: int
    taps: int
    line: int
    matrix_floats: int
    piece: int
    block_floats: int
    snapshot_blocks: int


@OPERATIONS.register()
def recur(gpu: Launcher, x: LazySum, weights: Recurrence, cache: KVCache, layer: int) -> LazySum:
    spec, pieces, source = cache.layout.spec_of(layer), cache.of_layer(layer), gpu.settled(x)
    assert isinstance(spec, StateSpec)
    if survey := gpu.survey:
        survey.layout = cache.layout
    shape = spec.kv_heads, spec.head_dim, spec.value_dim, in_panels(spec.head_dim), spec.conv_taps, spec.line_floats
    geometry = spec.matrix_floats, pieces.shape[3], pieces.stride(0), cache.layout.state_blocks()
    sizes, out = (
        _Sizes(source.shape[1], *shape, *geometry),
        gpu.device.empty(1, len(source), spec.kv_heads * spec.value_dim),
    )
    args = source, weights.columns, gpu.batch.states, gpu.batch.tables, pieces
    grid = gpu.batch.states.shape[0] // STATE_FIELDS, spec.kv_heads
    own = weights.conv, weights.constants, out, weights.is_delta_rule, sizes, power_of_two(spec.head_dim, PANEL)
    gpu.device.launch(run_recurrence, (*grid, -(-spec.value_dim // PANEL)), *args, *own, warps=2)
    gpu.device.launch(store_lines, grid, *args, sizes, power_of_two(spec.line_floats))
    return LazySum(out)


@triton.jit
def _places(pieces: tl.tensor, blocks: tl.tensor, at: tl.tensor, live: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Returns pointers to these floats of the state of this program's head."""
    block = tl.load(blocks + at // S.piece, live, 0).to(tl.int64)
    return pieces + block * S.block_floats + tl.program_id(1) * S.piece + at % S.piece


@triton.jit
def _inputs(
    source: tl.tensor,
    column: tl.tensor,
    span: tl.tensor,
    tables: tl.tensor,
    pieces: tl.tensor,
    at: tl.tensor,
    live: tl.tensor,
    position: tl.tensor,
    S: tl.constexpr,
) -> tl.tensor:
    """Returns some of a token's inputs: these columns of its row or, before the span's start, floats of its line."""
    start, held = tl.load(span + 2), tl.load(span + 3)
    if position >= start:
        x = tl.load(source + (tl.load(span) + position - start).to(tl.int64) * S.source_width + column, live, 0.0)
    else:
        stored = S.matrix_floats + (position - held + S.taps - 1) * S.line + at
        x = tl.load(_places(pieces, tables + tl.load(span + 5), stored, live, S), live & (held > 0), 0.0)
    return x


@triton.jit
def _convolved(
    source: tl.tensor,
    column: tl.tensor,
    span: tl.tensor,
    tables: tl.tensor,
    pieces: tl.tensor,
    at: tl.tensor,
    live: tl.tensor,
    position: tl.tensor,
    conv: tl.tensor,
    S: tl.constexpr,
) -> tl.tensor:
    total = tl.load(conv + S.taps * S.line + at, live, 0.0)
    for tap in tl.static_range(S.taps):
        x = _inputs(source, column, span, tables, pieces, at, live, position - S.taps + 1 + tap, S)
        total += tl.load(conv + tap * S.line + at, live, 0.0) * x
    return activate(total, "silu")


@triton.jit
def _scaled_to(x: tl.tensor, SQUARED_LENGTH: tl.constexpr) -> tl.tensor:
    return x * tl.sqrt_rn(divide(tl.full([1], SQUARED_LENGTH, tl.float32), tree_sum(x * x) + 1e-6))[:, None]


@triton.jit
def run_recurrence(
    source: tl.tensor,
    columns: tl.tensor,
    spans: tl.tensor,
    tables: tl.tensor,
    pieces: tl.tensor,
    conv: tl.tensor,
    constants: tl.tensor,
    out: tl.tensor,
    IS_DELTA_RULE: tl.constexpr,
    S: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """The matrix is [values, keys] here. A span that pads a graph's batch has no tokens, and touches nothing."""
    span, head = spans + tl.program_id(0) * _FIELDS, tl.program_id(1)
    tokens, start, held, settled = tl.load(span + 1), tl.load(span + 2), tl.load(span + 3), tl.load(span + 4)
    blocks, snapshots, snapshot = tables + tl.load(span + 5), tl.load(span + 6), tl.load(span + 7)
    columns, conv, constants = columns + 5 * head, conv + head * ((S.taps + 1) * S.line), constants + 3 * head
    key, lane, one = tl.arange(0, KEYS)[None, :], tl.arange(0, _PANEL)[:, None], tl.arange(0, 1)[:, None]
    value = tl.program_id(2) * _PANEL + lane
    is_key, is_value, gates_at = key < S.key_dim, value < S.value_dim, S.line - _PANEL + one
    at, exists = (tl.program_id(2) * S.key_dim + key) * _PANEL + lane, is_key & (lane >= 0) & (tokens > 0)
    matrix = tl.load(_places(pieces, blocks, at, exists, S), exists & (held > 0), 0.0)
    for position in range(held, start + tokens):
        q = _convolved(source, tl.load(columns) + key, span, tables, pieces, key, is_key, position, conv, S)
        k = _convolved(
            source, tl.load(columns + 1) + key, span, tables, pieces, S.key_floats + key, is_key, position, conv, S
        )
        v = _convolved(
            source,
            tl.load(columns + 2) + value,
            span,
            tables,
            pieces,
            2 * S.key_floats + value,
            is_value,
            position,
            conv,
            S,
        )
        step = _inputs(source, tl.load(columns + 3) + one, span, tables, pieces, gates_at, one == 0, position, S)
        step = softplus(step + tl.load(constants + 1))
        matrix *= tl.exp2(tl.load(constants) * step * LOG2_E)
        if IS_DELTA_RULE:
            q, k = _scaled_to(q, 1 / S.key_dim), _scaled_to(k, 1.0)
            strength = _inputs(
                source, tl.load(columns + 4) + one, span, tables, pieces, gates_at + 1, one == 0, position, S
            )
            update = sigmoid(strength) * (v - tree_sum(matrix * k)[:, None])
        else:
            update = step * v
        matrix += update * k
        output = tree_sum(matrix * q)[:, None] + tl.load(constants + 2) * v
        row = (tl.load(span) + position - start).to(tl.int64)
        tl.store(out + (row * S.heads + head) * S.value_dim + value, output, is_value & (position >= start))
        if position + 1 == tl.load(tables + snapshot, snapshots > 0, -1):
            tl.store(_places(pieces, tables + snapshot + 1, at, exists, S), matrix, exists)
            snapshots, snapshot = snapshots - 1, snapshot + 1 + S.snapshot_blocks
        if position + 1 == settled:
            tl.store(_places(pieces, blocks, at, exists, S), matrix, exists)


@triton.jit
def store_lines(
    source: tl.tensor,
    columns: tl.tensor,
    spans: tl.tensor,
    tables: tl.tensor,
    pieces: tl.tensor,
    S: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Writes one head's lines to each snapshot, and then to the state, where they only ever move to the front."""
    span, at = spans + tl.program_id(0) * _FIELDS, tl.arange(0, COLUMNS)
    tokens, snapshots, gates_at = tl.load(span + 1), tl.load(span + 6), S.line - _PANEL
    part = tl.where(at < gates_at, tl.minimum(at // S.key_floats, 2), 3 + at - gates_at)
    offset = tl.where(part < 3, at - part * S.key_floats, 0)
    live = (part < 5) & (offset < tl.where(part == 2, S.value_dim, S.key_dim))
    column = tl.load(columns + 5 * tl.program_id(1) + part, live, 0) + offset
    for index in range(tl.where(tokens > 0, snapshots + 1, 0)):
        if index < snapshots:
            blocks = tables + tl.load(span + 7) + index * (1 + S.snapshot_blocks) + 1
            begin = tl.load(blocks - 1)
            end = begin
        else:
            blocks, begin, end = tables + tl.load(span + 5), tl.load(span + 4), tl.load(span + 2) + tokens
        for line in range(end - begin + S.taps - 1):
            x = _inputs(source, column, span, tables, pieces, at, live, begin - S.taps + 1 + line, S)
            tl.debug_barrier()
            tl.store(_places(pieces, blocks, S.matrix_floats + line * S.line + at, at < S.line, S), x, at < S.line)
