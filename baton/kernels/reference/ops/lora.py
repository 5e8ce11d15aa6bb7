"""The terms of LoRA adapters."""

from collections.abc import Sequence
from typing import Any

import torch

from baton.kernels.interface import Kernels
from baton.kernels.lora import TABLE_FIELDS, LoraSlots, LoraTerm, register_products
from baton.kernels.reference.backend import OPERATIONS, ReferenceBatch

register_products(OPERATIONS)


@OPERATIONS.register()
def pack_lora(kernels: Kernels, slots: LoraSlots, slot: int, terms: Sequence[LoraTerm], _: Any) -> tuple[Any, None]:
    slots.terms[slot] = [term._replace(down=kernels.place(term.down), up=kernels.place(term.up)) for term in terms]
    return [0] * TABLE_FIELDS, None


@OPERATIONS.register()
def add_lora(batch: ReferenceBatch, y: torch.Tensor, x: torch.Tensor, slots: LoraSlots) -> torch.Tensor:
    """Returns `y`, a product of `x`, plus each row's own terms. A back end may write that over `y`.

    Under bf16 weights, the inputs of both of a term's products are rounded to bf16.
    """

    def multiply(rows: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return (rows.bfloat16().float() if weight.dtype == torch.bfloat16 else rows) @ weight.float().T

    by_row, y = _slots_of(batch, len(x)), y.clone()
    for slot in set(by_row.tolist()):
        own = by_row == slot
        for first, down, up, scale in slots.terms.get(slot, ()):
            y[own, first : first + len(up)] += multiply(multiply(x[own], down) * scale, up)
    return y


def _slots_of(batch: ReferenceBatch, rows: int) -> torch.Tensor:
    """Returns the slot of each row that is left."""
    spans = batch.own.spans if batch.is_on_own_rows else batch.spans
    counts = [span.logit_rows if batch.is_on_logit_rows else len(span.tokens) for span in spans]
    assert sum(counts) == rows
    return torch.tensor([span.adapter_slot for span, count in zip(spans, counts, strict=True) for _ in range(count)])
