"""Cuts a long step up, so that a pipeline's stages all work on it at once. Bits do not depend on the cuts."""

from collections.abc import Sequence

from baton.kernels.interface import TokenSpan
from baton.runner.spans import batches_of

# Fewer rows would wait on reading the weights.
LEAST_ROWS_ON_CPU, LEAST_ROWS_ON_GPU = 64, 512
_MOST_FOR_EACH_STAGE = 4


def micro_batches(spans: Sequence[TokenSpan], stages: int, least_rows: int) -> list[list[TokenSpan]]:
    rows = sum(len(span.tokens) for span in spans)
    count = max(1, min(rows // least_rows, _MOST_FOR_EACH_STAGE * stages)) if stages > 1 else 1
    return batches_of(spans, -(-rows // count))
