"""Matrices to which each row adds the low-rank term of its own adapter (LoRA, Hu et al. 2021).

An adapter is never merged into the weights, so a row's bits do not depend on which adapters its batch mates use, and a
row with none has the base model's. A recorded pass finds the adapters through a table, which changes between passes.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from baton.kernels.activation import Activation
from baton.kernels.interface import Kernels, Matrix, Rows, TokenSpan
from baton.kernels.operations import OperationTable

ADAPTED = ("adapted",)
RANK_UNIT = 16  # each term's rank is padded to a multiple of this
TABLE_FIELDS = 4
BLOCK_FIELDS = 3  # slot, first place, height
ROW_SETS = "rows", "own_rows", "logit_rows"  # that a product can run on


class LoraTerm(NamedTuple):
    """Adds scale * up @ down @ x to some columns of a product."""

    first: int  # of those columns
    down: torch.Tensor  # [rank, inputs], PEFT's A
    up: torch.Tensor  # [columns, rank], PEFT's B
    scale: float


class StackedTerms(NamedTuple):
    """A matrix's terms as one. `up` is zero outside each term's own columns and depths."""

    down: torch.Tensor  # [depth, inputs]
    up: torch.Tensor  # [outputs, depth]
    scales: torch.Tensor  # [depth], fp32
    depths: torch.Tensor  # [strips, 2]: the range of depths that each strip of columns needs


def stack_terms(terms: Sequence[LoraTerm], outputs: int, strip: int) -> StackedTerms:
    """Pads the outputs to whole strips, and each rank to a multiple of `RANK_UNIT`."""
    *starts, depth = itertools.accumulate((len(t.down) + -len(t.down) % RANK_UNIT for t in terms), initial=0)
    like, strips = terms[0].down, -(-outputs // strip)
    down, up = like.new_zeros(depth, like.shape[1]), like.new_zeros(strips * strip, depth)
    scales, depths = torch.zeros(depth), [[0, 0] for _ in range(strips)]
    for start, term in zip(starts, terms, strict=True):
        own, end = slice(start, start + len(term.down)), term.first + len(term.up)
        down[own], up[term.first : end, own], scales[own] = term.down, term.up, term.scale
        for needed in depths[term.first // strip : -(-end // strip)]:
            needed[:] = needed[0] if needed[1] else start, own.stop
    return StackedTerms(down, up, scales, torch.tensor(depths))


class LoraSlots:
    """The terms that each adapter slot has for one matrix. Slot 0 is no adapter."""

    def __init__(self, kernels: Kernels, slots: int, outputs: int, most_depth: int, dtype: torch.dtype) -> None:
        self.outputs, self.most_depth, self.dtype = outputs, most_depth, dtype
        # What the back end's `pack_lora` returned, or zeros. Every back end's first field is 0 for an empty slot.
        self.table = kernels.place(torch.zeros(slots + 1, TABLE_FIELDS, dtype=torch.int64))
        self.terms: dict[int, Sequence[LoraTerm]] = {}  # only the reference keeps them
        self._memory: dict[int, Any] = {}

    def fill(self, kernels: Kernels, slot: int, terms: Sequence[LoraTerm], arena: Any) -> None:
        """Replaces a slot's terms. No pass that is under way may use that slot."""
        fields, self._memory[slot] = kernels.find_operation("pack_lora")(kernels, self, slot, terms, arena)
        self.table[slot] = torch.tensor(fields)


@dataclass(frozen=True, eq=False)
class AdaptedMatrix(Matrix):
    base: Matrix  # if gated, plainly the gate's rows and then the others
    slots: LoraSlots


def blocks_by_slot(spans: Sequence[TokenSpan], which: str, most_rows: int) -> tuple[list[int], list[int]]:
    """Returns blocks of rows that share an adapter, and the rows that their places index, for one of `ROW_SETS`."""
    by_slot: dict[int, list[int]] = {}
    row = 0
    for span in spans:
        count = span.logit_rows if which == "logit_rows" else len(span.tokens)
        if not (span.is_foreign and which == "own_rows"):
            if span.adapter_slot:
                by_slot.setdefault(span.adapter_slot, []).extend(range(row, row + count))
            row += count
    blocks: list[int] = []
    places: list[int] = []
    for slot, rows in by_slot.items():
        for first in range(0, len(rows), most_rows):
            blocks += slot, len(places) + first, min(most_rows, len(rows) - first)
        places += rows
    return blocks, places


def register_products(operations: OperationTable) -> None:
    """Gives the products of adapted matrices to a back end that has `add_lora` and `gate_halves`."""

    @operations.register(ADAPTED)
    def linear(state: Any, x: Rows, weights: AdaptedMatrix, residual: Rows | None = None) -> Rows:
        ops = operations.bind(state)
        product = ops.linear(x, weights.base) if residual is None else ops.linear(x, weights.base, residual)
        return ops.add_lora(product, x, weights.slots)

    @operations.register(ADAPTED)
    def activated_linear(state: Any, x: Rows, weights: AdaptedMatrix, activation: Activation) -> Rows:
        return operations.bind(state).gate_halves(linear(state, x, weights), activation)
