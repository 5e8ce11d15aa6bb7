"""The mixers that keep a fixed-size state: the gated delta rule (Yang et al. 2025) and Mamba-2 (Dao and Gu 2024)."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F

from baton.kernels.interface import KVCache, TokenSpan
from baton.kernels.recurrent import Recurrence
from baton.kernels.reference.backend import OPERATIONS, ReferenceBatch
from baton.kv_cache.spec import PANEL, StateSpec, in_panels


@OPERATIONS.register()
def recur(batch: ReferenceBatch, x: torch.Tensor, weights: Recurrence, cache: KVCache, layer: int) -> torch.Tensor:
    """Takes each span's tokens through its state, one at a time, and returns each head's output.

    A token's q, k and v come from a short causal convolution and SiLU. With step = softplus(its input + bias):

        S = exp(rate * step) * S
        S = S + k u', where u is sigmoid(strength) * (v - S'k) under the delta rule, and else step * v
        output = S'q + skip * v

    The delta rule first scales k to length 1, and q to length head_dim ** -0.5.
    """
    spec, own = cache.layout.spec_of(layer), batch.own
    assert isinstance(spec, StateSpec)
    pieces, outputs = cache.of_layer(layer)[:, :, 0], [x.new_empty(0, spec.kv_heads * spec.value_dim)]
    for span, rows in zip(own.spans, own.by_span(x), strict=True):
        outputs.append(_run_span(span, _lines(rows, weights, spec), weights, spec, pieces))
    return torch.cat(outputs)


def _lines(rows: torch.Tensor, weights: Recurrence, spec: StateSpec) -> torch.Tensor:
    """Returns the tokens' inputs as a state stores them, [heads, tokens, line]."""
    query, key, value, step, strength = weights.columns.long().T[:, :, None]
    keys, values = (torch.arange(count, device=rows.device) for count in (spec.head_dim, spec.value_dim))
    parts = [rows[:, at] for at in (query + keys, key + keys, value + values, torch.cat([step, strength], 1))]
    return torch.cat([F.pad(part, (0, -part.shape[2] % PANEL)) for part in parts], 2).transpose(0, 1)


def _run_span(
    span: TokenSpan, lines: torch.Tensor, weights: Recurrence, spec: StateSpec, pieces: torch.Tensor
) -> torch.Tensor:
    state, heads, taps, width = span.state, spec.kv_heads, spec.conv_taps, in_panels(spec.head_dim)
    assert state
    stored = pieces[list(state.blocks)].transpose(0, 1).flatten(1)[:, : spec.head_floats(span.start - state.held)]
    stored = stored if state.held else torch.zeros_like(stored)
    matrix = stored[:, : spec.matrix_floats].reshape(heads, -1, spec.head_dim, PANEL).transpose(1, 2).flatten(2)
    lines = torch.cat([stored[:, spec.matrix_floats :].reshape(heads, -1, spec.line_floats), lines], 1)
    rate, step_bias, skip = weights.constants.T[:, :, None]

    def store(blocks: Sequence[int], kept_lines: torch.Tensor) -> None:
        floats = torch.cat([matrix.unflatten(2, (-1, PANEL)).transpose(1, 2).flatten(1), kept_lines.flatten(1)], 1)
        for block, piece in zip(blocks, floats.split(pieces.shape[2], 1), strict=False):
            pieces[block, :, : piece.shape[1]] = piece

    outputs = []
    if state.settled == state.held:
        store(state.blocks, lines)
    for index, position in enumerate(range(state.held + 1, span.start + len(span.tokens) + 1)):
        window = lines[:, index : index + taps]
        mixed = F.silu((window * weights.conv[:, :-1]).sum(1) + weights.conv[:, -1])
        q, k, v = mixed[:, : spec.head_dim], mixed[:, width : width + spec.head_dim], mixed[:, 2 * width : -PANEL]
        step = F.softplus(window[:, -1, -PANEL, None] + step_bias)
        matrix = matrix * torch.exp(rate * step)[:, :, None]
        update = step * v
        if weights.is_delta_rule:
            q, k = (each * torch.rsqrt(each.square().sum(1, keepdim=True) + 1e-6) for each in (q, k))
            q = q * spec.head_dim**-0.5
            update = window[:, -1, 1 - PANEL, None].sigmoid() * (v - (matrix * k[:, :, None]).sum(1))
        matrix = matrix + k[:, :, None] * update[:, None]
        outputs.append(((matrix * q[:, :, None]).sum(1) + skip * v)[:, : spec.value_dim].flatten())
        for blocks in (blocks for at, blocks in state.due_snapshots if at == position):
            store(blocks, window[:, 1:])
        if position == state.settled:
            store(state.blocks, lines[:, index + 1 :])
    return torch.stack(outputs[span.start - state.held :])
