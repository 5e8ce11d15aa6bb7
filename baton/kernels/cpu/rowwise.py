"""Kernels that work on one row at a time."""

import math
from typing import Any

import numpy as np

from baton.kernels.cpu.jit import kernel
from baton.kernels.cpu.records import STRIP
from baton.kernels.cpu.vectors import (
    LANES,
    first_lanes,
    floats_at,
    fma,
    integers_at,
    lane_sum,
    load,
    packed_pointer,
    pointer,
    splat,
    store,
)


@kernel
def embed(op: Any, batch: Any, row: int, weight_tag: Any) -> None:
    """Reads one column of a packed matrix, so that tied embeddings are held once."""
    target = floats_at(op.target) + row * op.target_stride
    if integers_at(batch.virtual_rows)[row]:
        for i in range(op.target_width):
            target[i] = floats_at(integers_at(batch.virtual_rows)[row])[i]
        return
    token, scale = integers_at(batch.tokens)[row], np.float32(op.scale)
    panel = packed_pointer(
        op.weights + (token % STRIP // LANES * op.strips + token // STRIP) * op.panel_bytes, weight_tag
    )
    if op.step_depths == 1:
        for i in range(op.target_width):
            target[i] = panel[i * LANES + token % LANES] * scale
    else:
        for i in range(op.target_width):
            target[i] = panel[i // 2 * 2 * LANES + token % LANES * 2 + (1 - i % 2)] * scale


@kernel
def _inverse_rms(source: Any, width: int, eps: float) -> Any:
    """Order: column i joins lane i % 16's chain of squares; the lanes then meet in a fixed tree."""
    squares = splat(0.0)
    for column in range(0, width, LANES):
        x = first_lanes(load(source + column), width - column, 0.0)
        squares = fma(x, x, squares)
    return np.float32(1.0 / math.sqrt(np.float64(lane_sum(squares)) / width + eps))


@kernel
def rms_norm(op: Any, row: int) -> None:
    source, offset = floats_at(op.source) + row * op.source_stride, row * op.target_stride
    factor = splat(_inverse_rms(source, op.source_width, op.scale))
    for column in range(0, op.source_width, LANES):
        at, value = offset + column, load(source + column) * factor * load(floats_at(op.weights) + column)
        store(floats_at(op.target) + at, value + load(floats_at(op.residual) + at) if op.residual else value)


@kernel
def layer_norm(op: Any, row: int) -> None:
    """Order: the mean is summed like the squares, and taken away before they are."""
    source, target = floats_at(op.source) + row * op.source_stride, floats_at(op.target) + row * op.target_stride
    width, sums = op.source_width, splat(0.0)
    for column in range(0, width, LANES):
        sums = sums + first_lanes(load(source + column), width - column, 0.0)
    mean = splat(lane_sum(sums) / np.float32(width))
    for column in range(0, width, LANES):
        store(target + column, load(source + column) - mean)
    factor, gains, biases = splat(_inverse_rms(target, width, op.scale)), floats_at(op.weights), floats_at(op.bias)
    for column in range(0, width, LANES):
        store(target + column, fma(load(target + column) * factor, load(gains + column), load(biases + column)))


@kernel
def norm_heads(op: Any, row: int) -> None:
    source, target = floats_at(op.source) + row * op.source_stride, floats_at(op.target) + row * op.target_stride
    gains, normed = floats_at(op.weights), op.normed_heads * op.head_dim
    for head in range(0, normed, op.head_dim):
        factor = _inverse_rms(source + head, op.head_dim, op.scale)
        for i in range(head, head + op.head_dim):
            target[i] = source[i] * factor * gains[i]
    for i in range(normed, op.source_width):
        target[i] = source[i]


@kernel
def keep_logit_row(op: Any, batch: Any, row: int) -> None:
    source = floats_at(op.source) + integers_at(batch.logit_row_indices)[row] * op.source_stride
    for column in range(0, op.source_width, LANES):
        store(floats_at(op.target) + (row * op.target_stride + column), load(source + column))


@kernel
def rope_and_store(op: Any, batch: Any, row: int, kv_tag: Any) -> None:
    dim, half, slots = op.head_dim, op.head_dim // 2, op.tokens_per_block
    position = integers_at(batch.positions)[row]
    cos, sin = floats_at(op.cos) + position * half, floats_at(op.sin) + position * half
    source, target = floats_at(op.source) + row * op.source_stride, floats_at(op.target) + row * op.target_stride
    for head in range(0, op.target_width, dim):
        for i in range(half):
            x, y = source[head + i], source[head + half + i]
            target[head + i] = x * cos[i] - y * sin[i]
            target[head + half + i] = y * cos[i] + x * sin[i]

    block = integers_at(batch.tables)[integers_at(batch.table_starts)[row] + position // slots * op.groups + op.group]
    for head in range(op.kv_heads):
        key = source + (op.target_width + head * dim)
        value = key + op.kv_heads * dim
        cached = pointer(op.cache, kv_tag) + (block * op.block_stride + head * 2 * dim * slots)
        cached_key, cached_value = cached + position % slots, cached + (slots + position % slots) * dim
        for i in range(half):
            x, y = key[i], key[half + i]
            cached_key[i * slots] = x * cos[i] - y * sin[i]
            cached_key[(half + i) * slots] = y * cos[i] + x * sin[i]
        for i in range(dim):
            cached_value[i] = value[i]
