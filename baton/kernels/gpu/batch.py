"""A step's spans as index arrays on the card, which can be padded to the fixed size that a CUDA graph reads."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from baton.kernels.gpu.attention import SPLIT_KEYS, TILE_FIELDS, AttentionTile
from baton.kernels.gpu.device import Device
from baton.kernels.interface import AXES, TokenSpan
from baton.kernels.lora import BLOCK_FIELDS, ROW_SETS, blocks_by_slot
from baton.kernels.recurrent import STATE_FIELDS, describe_state
from baton.kv_cache.span_state import MAX_DRAFT_TOKENS
from baton.kv_cache.spec import MOST_SLOTS

_ALIGNMENT = 4  # words. Triton compiles a kernel again for a pointer that is off 16 bytes
_TALL_FROM_TOKENS = 256
_FILLERS = 0, -1, 0, 0, -1, -1  # of the arrays that have an entry for each row
LORA_ROWS = 16  # in a block of rows that share an adapter


@dataclass(frozen=True)
class Batch:
    tokens: torch.Tensor
    row_marks: torch.Tensor  # negative where a row only pads a graph's batch
    positions: torch.Tensor  # this and the next two leave out the rows of foreign spans
    long_contexts: torch.Tensor  # 1 where the sequence takes LongRoPE's long factors
    table_starts: torch.Tensor
    logit_rows: torch.Tensor
    tables: torch.Tensor
    virtual: torch.Tensor
    tiles: dict[AttentionTile, torch.Tensor]  # of attention; each is [tiles * TILE_FIELDS]
    slots: int
    most_splits: int
    states: torch.Tensor  # [spans * STATE_FIELDS]
    adapters: dict[str, tuple[torch.Tensor, torch.Tensor]]  # `blocks_by_slot` of each set of rows
    axis_positions: torch.Tensor  # [positions * AXES], if the model's RoPE has axes


class BatchLayout:
    """A batch's index arrays on the host, before it is known whether a CUDA graph will run them."""

    def __init__(
        self,
        spans: Sequence[TokenSpan],
        shapes: Sequence[AttentionTile],
        sharing_heads: int,
        has_adapters: bool = False,
        has_axes: bool = False,
    ) -> None:
        """`shapes` are the attention tiles that may be used; of two that suit a span, the later is the faster."""
        self.tokens: list[int] = []
        self._positions: list[int] = []
        self._long_contexts: list[int] = []
        self._table_starts: list[int] = []
        self.logit_rows: list[int] = []
        self._tables: list[int] = []
        self._states: list[int] = []
        self._virtual: list[torch.Tensor] = []
        self._axes = AXES if has_axes else 0
        self._axis_positions: list[int] = []
        self._slots = self._most_splits = 0
        self._adapters = [
            part for which in (ROW_SETS if has_adapters else ()) for part in blocks_by_slot(spans, which, LORA_ROWS)
        ]
        wholes = [shape for shape in shapes if not shape.is_split]
        self._short = next((shape for shape in shapes if shape.is_split), wholes[0] if wholes else shapes[0])
        self._tiles: dict[AttentionTile, list[tuple[int, ...]]] = {shape: [] for shape in shapes}
        self.suits_a_graph = _suits_a_graph(spans)
        virtual_rows = 0
        for span in spans:
            row, count, table = len(self.tokens), len(span.tokens), len(self._tables)
            self.tokens += span.tokens
            if span.virtual:
                for index, offset in enumerate(span.virtual.offsets, virtual_rows):
                    self.tokens[row + offset] = ~index
                self._virtual.append(span.virtual.rows)
                virtual_rows += len(span.virtual.offsets)
            self.logit_rows += [row + offset for offset in span.logit_offsets]
            if span.is_foreign:
                continue
            row = len(self._positions)
            self._positions += range(span.start, span.start + count)
            self._long_contexts += [span.is_long_context] * count
            self._table_starts += [table] * count
            self._tables += span.blocks
            if has_axes:
                self._axis_positions += span.positions_by_axis
            if span.state:
                self._states += describe_state(span, row, self._tables)

            shape, splits = self._short, _splits_of(span)
            is_long = count > shape.tokens(sharing_heads) or self._slots + count * splits > MOST_SLOTS
            if wholes and is_long and not self.suits_a_graph:
                shape = [each for each in wholes if count >= _TALL_FROM_TOKENS or each.lines == wholes[0].lines][-1]
            step = shape.tokens(sharing_heads)
            for done in reversed(range(0, count, step)):  # the tiles with the most keys start first
                tokens = min(step, count - done)
                self._tiles[shape].append((row + done, tokens, span.start + done, table, self._slots, span.source))
                if shape.is_split:
                    self._slots, self._most_splits = self._slots + tokens * splits, max(self._most_splits, splits)

    def send(self, device: Device) -> Batch:
        tiles = {shape: list(itertools.chain(*listed)) for shape, listed in self._tiles.items() if listed}
        others = self._axis_positions, self._states, *tiles.values(), self._tables or [0]
        words, cuts = _join([*self._adapters, *self._by_row, *others])
        sent = device.upload(words)
        adapters, cuts = self._take_adapters(sent, cuts)
        tokens, marks, positions, long_contexts, table_starts, logit_rows, axes, states, *tile_parts, tables = (
            sent[cut] for cut in cuts
        )
        virtual = device.upload(torch.cat(self._virtual).numpy()) if self._virtual else device.empty(1)
        by_shape = dict(zip(tiles, tile_parts, strict=True))
        of_rows = tokens, marks, positions, long_contexts, table_starts, logit_rows
        return Batch(*of_rows, tables, virtual, by_shape, self._slots, self._most_splits, states, adapters, axes)

    def padded(self, rows: int) -> tuple[np.ndarray, list[slice]]:
        """Returns the arrays padded to `rows`. A padding row has no table, so it writes no KV."""
        tiles = list(itertools.chain(*self._tiles[self._short]))
        filled = [part + [filler] * (rows - len(part)) for part, filler in zip(self._by_row, _FILLERS, strict=True)]
        states = self._states + [0] * (rows * STATE_FIELDS - len(self._states))
        sizes = itertools.cycle([rows * BLOCK_FIELDS, rows])
        adapters = [part + [0] * (size - len(part)) for part, size in zip(self._adapters, sizes, strict=False)]
        axes = self._axis_positions + [0] * (rows * self._axes - len(self._axis_positions))
        return _join([*adapters, *filled, axes, states, tiles + [0] * (rows * TILE_FIELDS - len(tiles)), self._tables])

    def graph_batch(self, rows: int, words: torch.Tensor, most_splits: int) -> Batch:
        """Returns the batch that is in `words` whenever `padded(rows)` of any layout has been written there."""
        adapters, (*cuts, tables) = self._take_adapters(words, self.padded(rows)[1])
        tokens, marks, positions, long_contexts, table_starts, logit_rows, axes, states, tiles = (
            words[cut] for cut in cuts
        )
        slots, unread = min(MOST_SLOTS, rows * most_splits), words.view(torch.float32)
        of_rows = tokens, marks, positions, long_contexts, table_starts, logit_rows
        return Batch(
            *of_rows, words[tables.start :], unread, {self._short: tiles}, slots, most_splits, states, adapters, axes
        )

    def _take_adapters(self, words: torch.Tensor, cuts: list[slice]) -> tuple[dict[str, Any], list[slice]]:
        """Returns `Batch.adapters`, which come first, and the other cuts."""
        own = [words[cut] for cut in cuts[: len(self._adapters)]]
        return dict(zip(ROW_SETS, zip(own[::2], own[1::2], strict=True), strict=False)), cuts[len(own) :]

    @property
    def _by_row(self) -> list[list[int]]:
        marks = [0] * len(self.tokens)
        return [self.tokens, marks, self._positions, self._long_contexts, self._table_starts, self.logit_rows]


def _suits_a_graph(spans: Sequence[TokenSpan]) -> bool:
    """Whether the spans are all short, as in decode or draft verification.

    Only the step's plan may decide, and never a rank's heads or tiles: a graph pads its rows, so ranks that disagreed
    would wait for ever in collectives of different sizes.
    """
    are_short = all(len(span.tokens) <= 1 + MAX_DRAFT_TOKENS and not span.virtual for span in spans)
    return are_short and sum(len(span.tokens) * _splits_of(span) for span in spans) <= MOST_SLOTS


def _splits_of(span: TokenSpan) -> int:
    return -(-max(span.start + len(span.tokens), span.source) // SPLIT_KEYS)


def graph_words(rows: int, table_entries: int) -> int:
    """Returns the most words that `BatchLayout.padded` returns for spans with so many entries each."""
    each_row = len(_FILLERS) + AXES + STATE_FIELDS + TILE_FIELDS + len(ROW_SETS) * (BLOCK_FIELDS + 1) + table_entries
    return rows * each_row + (len(_FILLERS) + 2 * len(ROW_SETS) + 4) * _ALIGNMENT


def _join(parts: list[list[int]]) -> tuple[np.ndarray, list[slice]]:
    joined: list[int] = []
    cuts = []
    for part in parts:
        cuts.append(slice(len(joined), len(joined) + len(part)))
        joined += part
        joined += [0] * (-len(joined) % _ALIGNMENT)
    return np.array(joined, np.int32), cuts
