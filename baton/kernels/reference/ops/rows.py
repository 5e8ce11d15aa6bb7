"""Operations that look up, select or pass on whole rows."""

from collections.abc import Callable

import torch

from baton.kernels.dense import DENSE_FORMATS, DenseMatrix
from baton.kernels.interface import Move
from baton.kernels.reference.backend import OPERATIONS, ReferenceBatch


@OPERATIONS.register(DENSE_FORMATS)
def embed(batch: ReferenceBatch, table: DenseMatrix, scale: float = 1.0, is_input: bool = True) -> torch.Tensor:
    """Returns the table's row for each token, times `scale`. A virtual token's own row is not scaled.

    That row stands in for the input embedding alone. In another table, a virtual token gets the row of token 0.
    """
    return look_up(batch, table.weight.__getitem__, len(table.weight), scale, is_input)


def look_up(
    batch: ReferenceBatch,
    rows_of: Callable[[torch.Tensor], torch.Tensor],
    vocab_size: int,
    scale: float,
    is_input: bool,
) -> torch.Tensor:
    ids = torch.tensor([token for span in batch.spans for token in span.tokens])
    x = rows_of(torch.where(ids < vocab_size, ids, 0)).float() * scale
    for span, rows in zip(batch.spans, batch.by_span(x), strict=True):
        if span.virtual and is_input:
            rows[span.virtual.offsets] = span.virtual.rows.to(x.device)
    return x


@OPERATIONS.register()
def keep_logit_rows(batch: ReferenceBatch, x: torch.Tensor) -> torch.Tensor:
    """Returns only the rows that `TokenSpan.logit_rows` asks for, in order."""
    parts, batch.is_on_logit_rows = zip(batch.spans, batch.by_span(x), strict=True), True
    return torch.cat([rows[span.logit_offsets.start : span.logit_offsets.stop] for span, rows in parts])


@OPERATIONS.register()
def relay(batch: ReferenceBatch, x: torch.Tensor | None, width: int, move: Move) -> torch.Tensor:
    """Returns rows that `move` fills outside the kernels, such as from other ranks. It reads `x`, if there is one."""
    if x is None:
        x = torch.empty(sum(len(span.tokens) for span in batch.spans), 0, device=batch.device)
    move(x, result := x.new_empty(len(x), width))
    return result


@OPERATIONS.register()
def relay_rows(batch: ReferenceBatch, x: torch.Tensor, is_to_own: bool, move: Move) -> torch.Tensor:
    """Relays from all the batch's rows to those of the spans that are not foreign, or else from those to all."""
    spans, batch.is_on_own_rows = batch.own.spans if is_to_own else batch.spans, is_to_own
    move(x, result := x.new_empty(sum(len(span.tokens) for span in spans), x.shape[1]))
    return result
