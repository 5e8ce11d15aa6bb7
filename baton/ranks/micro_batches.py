"""Cuts a long step up, so that a pipeline's stages all work on it at once. Bits do not depend on the cuts."""

from collections.abc import Sequence

from baton.kernels.interface import Span, VirtualTokens

# Fewer rows would wait on reading the weights.
LEAST_ROWS_ON_CPU, LEAST_ROWS_ON_GPU = 64, 512
_MOST_FOR_EACH_STAGE = 4


def micro_batches(spans: Sequence[Span], stages: int, least_rows: int) -> list[list[Span]]:
    rows = sum(len(span.tokens) for span in spans)
    count = max(1, min(rows // least_rows, _MOST_FOR_EACH_STAGE * stages)) if stages > 1 else 1
    size = -(-rows // count)
    batches: list[list[Span]] = [[]]
    room = size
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
