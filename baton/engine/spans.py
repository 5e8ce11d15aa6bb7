"""A request's tokens as the kernels take them."""

from collections.abc import Sequence

import numpy as np
import torch

from baton.kernels.interface import Span, VirtualTokens
from baton.protocol.request import PromptTable


def with_table(span: Span, table: PromptTable | None, vocab_size: int) -> Span:
    """Ids from `vocab_size` up get their rows of the table."""
    if table and (offsets := [offset for offset, token in enumerate(span.tokens) if token >= vocab_size]):
        rows = np.frombuffer(table.data, np.float32).reshape(table.rows, -1)
        own = rows[[span.tokens[offset] - vocab_size for offset in offsets]]
        span.virtual = VirtualTokens(offsets, torch.from_numpy(own))
    return span


def trial_spans(rows: int, blocks: Sequence[int]) -> list[Span]:
    """For timing a pass before the pool is in use. All write the same KV to the same slot."""
    return [Span([0], 0, blocks, 1)] * rows


def batches_of(spans: Sequence[Span], size: int) -> list[list[Span]]:
    """The same rows in the same order, `size` at a time."""
    batches: list[list[Span]] = []
    room = 0
    for span in spans:
        begin = 0
        while begin < len(span.tokens):
            if not room:
                batches.append([])
                room = size
            end = min(len(span.tokens), begin + room)
            batches[-1].append(_piece(span, begin, end))
            room, begin = room - (end - begin), end
    return batches


def _piece(span: Span, begin: int, end: int) -> Span:
    if end - begin == len(span.tokens):
        return span
    logit_rows = max(0, end - max(begin, len(span.tokens) - span.logit_rows))
    piece = Span(span.tokens[begin:end], span.start + begin, span.blocks, logit_rows)
    if span.virtual and (kept := [row for row, offset in enumerate(span.virtual.offsets) if begin <= offset < end]):
        piece.virtual = VirtualTokens([span.virtual.offsets[row] - begin for row in kept], span.virtual.rows[kept])
    return piece
