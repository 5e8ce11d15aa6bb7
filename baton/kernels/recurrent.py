"""The weights of a recurrent mixer, and how a batch describes its states. `reference/ops/recurrent.py` defines it."""

from dataclasses import dataclass

import torch

from baton.kernels.interface import TokenSpan

STATE_FIELDS = 8  # first row, tokens, start, held, settled, its blocks' place, snapshots, their place


@dataclass(frozen=True, eq=False)
class Recurrence:
    """The heads of one layer that a rank holds. Heads that share a query and a key each have their taps."""

    is_delta_rule: bool  # otherwise Mamba-2
    columns: torch.Tensor  # [heads, 5], int32: where a head's query, key, value, step and strength are in a row
    conv: torch.Tensor  # [heads, taps + 1, line], fp32: the taps from the oldest token's on, and then the bias
    constants: torch.Tensor  # [heads, 3], fp32: the rate of decay, which is negative, the step's bias and the skip


def describe_state(span: TokenSpan, first_row: int, tables: list[int]) -> list[int]:
    """Returns a span's `STATE_FIELDS`, and appends its blocks to `tables`. Each snapshot's follow its position."""
    state = span.state
    assert state
    snapshots, blocks_at = state.due_snapshots, len(tables)
    tables += state.blocks
    snapshots_at = len(tables)
    for position, blocks in snapshots:
        tables += position, *blocks
    return [first_row, len(span.tokens), span.start, state.held, state.settled, blocks_at, len(snapshots), snapshots_at]
