"""A pass's spans as the record that compiled code reads."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from baton.kernels.cpu import records
from baton.kernels.interface import TokenSpan
from baton.kernels.lora import BLOCK_FIELDS, ROW_SETS, blocks_by_slot
from baton.kernels.recurrent import STATE_FIELDS, describe_state


def describe_batch(spans: Sequence[TokenSpan], words: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the batch's record, which begins a buffer of so many `words`, and the array that it points into."""
    tokens: list[int] = []
    virtual_rows: list[int] = []
    foreign_ranks: list[int] = []
    rank_places: list[int] = []
    rows_by_rank: dict[int, int] = {}
    positions: list[int] = []
    long_contexts: list[int] = []
    sources: list[int] = []
    table_starts: list[int] = []
    tables: list[int] = []
    logit_rows: list[int] = []
    tile_starts: list[int] = []
    states: list[int] = []
    for span in spans:
        first, first_own, count = len(tokens), len(positions), len(span.tokens)
        tokens += span.tokens
        virtual_rows += [0] * count
        if virtual := span.virtual:
            for offset, row in zip(virtual.offsets, virtual.rows, strict=True):
                virtual_rows[first + offset] = row.data_ptr()
        logit_rows += [first + offset for offset in span.logit_offsets]
        rank = span.kv_rank if span.is_foreign else -1
        end = rows_by_rank[rank] = rows_by_rank.get(rank, 0) + count
        foreign_ranks += [rank] * count
        rank_places += range(end - count, end)
        if span.is_foreign:
            continue
        positions += range(span.start, span.start + count)
        long_contexts += [span.is_long_context] * count
        sources += [span.source] * count
        table_starts += [len(tables)] * count
        tables += span.blocks
        tile_starts += range(first_own, first_own + count, records.QUERY_TILE)
        if span.state:
            states += describe_state(span, first_own, tables)
    tile_starts.append(len(positions))
    by_axis = [span for span in spans if not span.is_foreign] if any(span.axis_positions for span in spans) else []
    axis_positions = [position for span in by_axis for position in span.positions_by_axis]
    parts: list[Any] = [  # in the record's order
        *(len(tokens), tokens, virtual_rows, foreign_ranks, rank_places),
        *(len(positions), positions, long_contexts, len(by_axis), axis_positions, sources, table_starts, tables),
        *(len(logit_rows), logit_rows, len(tile_starts) - 1, tile_starts, len(states) // STATE_FIELDS, states),
    ]
    has_adapters = any(span.adapter_slot for span in spans)
    for which in ROW_SETS:
        blocks, places = blocks_by_slot(spans, which, records.LORA_ROWS) if has_adapters else ([], [])
        parts += len(blocks) // BLOCK_FIELDS, blocks, places
    joined: list[int] = []
    for part in parts:
        if isinstance(part, list):
            joined += part
    arrays, counts = np.array(joined, np.int64), np.zeros(words, np.int64)
    address, fields = arrays.ctypes.data, []
    for part in parts:
        if isinstance(part, list):
            fields.append(address)
            address += 8 * len(part)
        else:
            fields.append(part)
    fields.append(counts.ctypes.data)
    counts[: len(fields)] = fields
    return counts[: len(fields)].view(records.BATCH), arrays
