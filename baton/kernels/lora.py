"""Matrices to which each row adds the low-rank term of its own adapter (LoRA, Hu et al. 2021).

An adapter is never merged into the weights, so a row's bits do not depend on which adapters its batch mates use, and a
row with none has the base model's. A recorded pass finds the adapters through a table, which changes between passes.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from baton.kernels.activation import Activation
from baton.kernels.interface import Kernels, Matrix, Rows, TokenSpan, Weight
from baton.kernels.operations import OperationTable

ADAPTED = ("adapted",)
RANK_UNIT = 16  # each term's rank is padded to a multiple of this
TABLE_FIELDS = 4
BLOCK_FIELDS = 3  # slot, first place, height
ROW_SETS = "rows", "own_rows", "logit_rows"  # that a product can run on
_IN_ONE_PART = 1 << 30  # a GPU does not cut up the inputs of so tall a matrix, so it sums as in a gated product


class LoraTerm(NamedTuple):
    """Adds scale * up @ down @ x to some columns of a product."""

    first: int  # of those columns
    down: torch.Tensor  # [rank, inputs], PEFT's A
    up: torch.Tensor  # [columns, rank], PEFT's B
    scale: float


class StackedTerms(NamedTuple):
    """A matrix's terms as one, each with its rank padded. `up` is zero outside a term's own columns and depths."""

    down: torch.Tensor  # [depth, inputs]
    up: torch.Tensor  # [outputs, depth]
    scales: torch.Tensor  # [depth], fp32


def padded_rank(rank: int) -> int:
    return rank + -rank % RANK_UNIT


def stack_terms(terms: Sequence[LoraTerm], outputs: int) -> StackedTerms:
    *starts, depth = itertools.accumulate((padded_rank(len(term.down)) for term in terms), initial=0)
    like = terms[0].down
    down, up, scales = like.new_zeros(depth, like.shape[1]), like.new_zeros(outputs, depth), torch.zeros(depth)
    for start, term in zip(starts, terms, strict=True):
        own = slice(start, start + len(term.down))
        down[own], up[term.first : term.first + len(term.up), own], scales[own] = term.down, term.up, term.scale
    return StackedTerms(down, up, scales)


def in_strips(up: torch.Tensor, width: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns `up` as [strips, width, depth], and the first and end depth of each strip's values other than zero.

    The depths that a kernel leaves out would add nothing to a sum.
    """
    strips, depth = F.pad(up, (0, 0, 0, -len(up) % width)).unflatten(0, (-1, width)), up.shape[1]
    is_used = (strips != 0).any(1)
    end = (is_used * torch.arange(1, depth + 1)).amax(1)
    first = torch.where(is_used, torch.arange(depth), depth).amin(1).minimum(end)
    return strips, torch.stack([first - first % RANK_UNIT, end], 1)


class LoraSlots:
    """The terms that each adapter slot has for one matrix. Slot 0 is no adapter."""

    def __init__(
        self, kernels: Kernels, slots: int, outputs: int, most_depth: int, dtype: torch.dtype, is_gated: bool
    ) -> None:
        """A gated matrix's `outputs` count the gate's columns and then the others."""
        self.outputs, self.most_depth, self.dtype, self.is_gated = outputs, most_depth, dtype, is_gated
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
    base: Matrix  # if gated, from `pack_gated_for_lora`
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

    @operations.register()
    def pack_gated_for_lora(kernels: Kernels, weight: Weight, bias: torch.Tensor | None) -> Matrix:
        """Packs a gated matrix as a plain one, since the terms come before the gate."""
        return kernels.pack(weight, bias, _IN_ONE_PART)

    @operations.register(ADAPTED)
    def linear(state: Any, x: Rows, weights: AdaptedMatrix, residual: Rows | None = None) -> Rows:
        ops = operations.bind(state)
        return ops.add_lora(ops.linear(x, weights.base, residual), x, weights.slots)

    @operations.register(ADAPTED)
    def activated_linear(state: Any, x: Rows, weights: AdaptedMatrix, activation: Activation) -> Rows:
        return operations.bind(state).gate_halves(linear(state, x, weights), activation)
