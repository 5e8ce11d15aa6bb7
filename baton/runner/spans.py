"""A request's tokens as the kernels take them."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch

from baton.kernels.interface import AXES, TokenSpan, VirtualTokens
from baton.kv_cache.layout import NO_BLOCK, KVLayout
from baton.kv_cache.span_state import trial_state
from baton.models.config import ModelConfig
from baton.protocol.request import ImageCrop, PromptTable
from baton.runner.plan import PersistentBatch, StepPlan


def spans_of(
    plan: StepPlan, batch: PersistentBatch, config: ModelConfig, columns: range, adapter_slots: Mapping[str, int]
) -> list[TokenSpan]:
    """Returns the plan's chunks for a rank that embeds these columns of the hidden state."""
    spans = []
    for chunk in plan.chunks:
        request, blocks = batch.requests[chunk.sequence], batch.tables[chunk.sequence]
        span = TokenSpan(chunk.tokens, chunk.start, blocks, chunk.logit_rows, source=request.source_tokens)
        span.is_long_context, span.state, span.kv_rank = request.is_long_context, chunk.state, chunk.kv_rank
        span.adapter_slot = adapter_slots[request.adapter]
        if request.encoding:
            span.second_segment = request.encoding.second_segment
        with_table(span, request.prompt_table, config.vocab_size)
        if chunk.image_rows:
            _add_image_rows(span, request.images, chunk.image_rows)
        if virtual := span.virtual:
            virtual.rows = virtual.rows[:, columns.start : columns.stop].contiguous()
        vision = config.vision if request.images else None
        if vision and vision.rope_axes:
            span.axis_positions = axis_positions(request.images, span.start, span.start + len(span.tokens))
        spans += _apart_at_images(span, request.images) if vision and vision.is_bidirectional else [span]
    return spans


def _add_image_rows(span: TokenSpan, crops: Sequence[ImageCrop], data: bytes) -> None:
    start, end = span.start, span.start + len(span.tokens)
    offsets = [at - start for crop in crops for at in range(max(start, crop.start), min(end, crop.end))]
    rows = torch.frombuffer(bytearray(data), dtype=torch.float32).view(len(offsets), -1)
    if table := span.virtual:
        offsets, rows = table.offsets + offsets, torch.cat([table.rows, rows])
    span.virtual = VirtualTokens(offsets, rows)


def axis_positions(crops: Sequence[ImageCrop], start: int, end: int) -> list[int]:
    """Returns the time, row and column of each token. Text goes on from an image's largest, on all three alike."""
    positions: list[int] = []
    saved = 0  # how many fewer positions than tokens the crops so far have taken
    for crop in crops:
        positions += (at - saved for at in range(start, min(end, crop.start)) for _ in range(AXES))
        for at in range(max(start, crop.start), min(end, crop.end)):
            first, (row, column) = crop.start - saved, divmod(at - crop.start, crop.columns)
            positions += first, first + row, first + column
        start, saved = max(start, crop.end), saved + crop.tokens - max(crop.rows, crop.columns)
    return positions + [at - saved for at in range(start, end) for _ in range(AXES)]


def _apart_at_images(span: TokenSpan, crops: Sequence[ImageCrop]) -> list[TokenSpan]:
    """Gives each crop a span of its own, whose tokens all see each other."""
    start, end = span.start, span.start + len(span.tokens)
    ends = {max(start, crop.start): crop.end for crop in crops if crop.start < end and start < crop.end}
    edges = sorted({start, end, *ends, *ends.values()})
    assert edges[-1] == end, "the scheduler ends no chunk inside such a crop"
    pieces = (_piece(span, first - start, stop - start) for first, stop in itertools.pairwise(edges))
    return [replace(piece, source=ends.get(piece.start, 0)) for piece in pieces]


def at_kv_rank(span: TokenSpan, kv_rank: int, first_block: int) -> TokenSpan:
    """Returns the span for a rank whose own pool has the instance's blocks from `first_block` on."""

    def own(blocks: Sequence[int]) -> list[int]:
        return [max(NO_BLOCK, block - first_block) for block in blocks]

    if span.kv_rank != kv_rank:
        return replace(span, blocks=(), state=None, is_foreign=True)
    if state := span.state:
        state = replace(state, blocks=own(state.blocks), snapshots=[(at, own(each)) for at, each in state.snapshots])
    return replace(span, blocks=own(span.blocks), state=state)


def with_table(span: TokenSpan, table: PromptTable | None, vocab_size: int) -> TokenSpan:
    """Gives the span's ids from `vocab_size` up their rows of the prompt table."""
    if table and (offsets := [offset for offset, token in enumerate(span.tokens) if token >= vocab_size]):
        rows = np.frombuffer(table.data, np.float32).reshape(table.rows, -1)
        own = rows[[span.tokens[offset] - vocab_size for offset in offsets]]
        span.virtual = VirtualTokens(offsets, torch.from_numpy(own))
    return span


def trial_spans(rows: int, layout: KVLayout) -> list[TokenSpan]:
    """Returns spans for timing a pass before the pool is in use. They all write the same KV to the same slot."""
    return [TokenSpan([0], 0, range(layout.groups), 1, state=trial_state(layout, layout.groups))] * rows


def split_sources(spans: Sequence[TokenSpan]) -> tuple[list[TokenSpan], list[TokenSpan]]:
    """Returns the spans that an encoder runs, and those that the decoder after it runs."""
    sources = [replace(span, tokens=span.tokens[: span.source], logit_rows=0) for span in spans if span.is_source]
    rest = [replace(s, tokens=s.tokens[s.source :], start=s.source) if s.is_source else s for s in spans]
    return sources, [span for span in rest if span.tokens]


def with_working_blocks(spans: Sequence[TokenSpan], layout: KVLayout) -> list[TokenSpan]:
    """Lends an encoder's spans, which come with no blocks, the first ones for this pass alone."""
    edges = itertools.accumulate((layout.logical_blocks_for(len(span.tokens)) for span in spans), initial=0)
    return [replace(span, blocks=range(*pair)) for span, pair in zip(spans, itertools.pairwise(edges), strict=True)]


def batches_of(spans: Sequence[TokenSpan], size: int) -> list[list[TokenSpan]]:
    """Cuts the spans into batches of `size` rows, in order. A batch may be larger to keep an encoder's input whole."""
    batches: list[list[TokenSpan]] = []
    room = 0
    for span in spans:
        begin = 0
        while begin < len(span.tokens):
            if room <= 0:
                batches.append([])
                room = size
            end = len(span.tokens) if span.is_source else min(len(span.tokens), begin + room)
            batches[-1].append(_piece(span, begin, end))
            room, begin = room - (end - begin), end
    return batches


def _piece(span: TokenSpan, begin: int, end: int) -> TokenSpan:
    if end - begin == len(span.tokens):
        return span
    logit_rows = max(0, end - max(begin, len(span.tokens) - span.logit_rows))
    piece = replace(span, tokens=span.tokens[begin:end], start=span.start + begin, logit_rows=logit_rows, virtual=None)
    piece.axis_positions = span.axis_positions[AXES * begin : AXES * end]
    if span.state:
        piece.state = span.state.between(piece.start, span.start + end, is_first=not begin)
    if span.virtual and (kept := [row for row, offset in enumerate(span.virtual.offsets) if begin <= offset < end]):
        piece.virtual = VirtualTokens([span.virtual.offsets[row] - begin for row in kept], span.virtual.rows[kept])
    return piece
