"""The weights that the operations of a mixture of experts take. `reference/ops/experts.py` defines those.

`route` returns *choices*: for each token, the ids of its `top_k` experts in ascending order, and then their weights.
A *slot* is one choice of one token. The products of experts have a row for each slot, token by token.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from baton.kernels.dense import DenseMatrix
from baton.kernels.interface import Kernels, Matrix
from baton.kernels.quantized import QuantizedMatrix, QuantRows
from baton.kernels.routing import RoutingRule


@dataclass(frozen=True, eq=False)
class Router:
    """A router's tensors, all in fp32."""

    rule: RoutingRule
    weight: torch.Tensor  # [experts, hidden]
    scales: torch.Tensor  # [experts]: each multiplies the weight that its expert ends up with
    load: torch.Tensor  # [experts], int64: `route` adds the tokens that chose each expert
    bias: torch.Tensor | None = None  # of the logits
    choice_bias: torch.Tensor | None = None  # added to the scores to choose, and not to weigh

    @property
    def chooses_by_logits(self) -> bool:
        """Whether the scores only repeat the logits' order. Rounding could then tie scores whose logits differ."""
        return self.choice_bias is None and self.rule.groups == 1


@dataclass(frozen=True, eq=False)
class ExpertMatrices(Matrix):
    """One projection of the experts that a rank holds."""

    rule: RoutingRule
    held: range
    stacked: Any  # the back end's own form of them all


def stack_plain(kernels: Kernels, parts: Sequence[Any]) -> DenseMatrix | QuantizedMatrix:
    """Stacks matrices in the plain layout as the rows of one. Reordered inputs keep an order for each expert."""
    first = parts[0]
    bias = None if first.bias is None else torch.cat([part.bias for part in parts])
    if isinstance(first, DenseMatrix):
        return replace(first, weight=torch.cat([part.weight for part in parts]), bias=bias)
    rows = QuantRows(*map(torch.cat, zip(*(part.rows for part in parts), strict=True)))
    return replace(first, rows=rows, bias=bias, order=stacked_orders(kernels, parts))


def stacked_orders(kernels: Kernels, parts: Sequence[Any]) -> torch.Tensor | None:
    """Returns each quantized expert's order of inputs, or None if none of them reorders any."""
    if all(part.order is None for part in parts):
        return None
    in_order = kernels.place(torch.arange(parts[0].inputs, dtype=torch.int32))
    return torch.stack([in_order if part.order is None else part.order for part in parts])
