"""Operations that combine the products of two matrices."""

import torch

from baton.kernels.activation import Activation
from baton.kernels.joined import register_products
from baton.kernels.reference.backend import OPERATIONS, ReferenceBatch
from baton.kernels.reference.ops.linear import activate

register_products(OPERATIONS)


@OPERATIONS.register()
def join_columns(batch: ReferenceBatch, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    return torch.cat([left, right], 1)


@OPERATIONS.register()
def gate(batch: ReferenceBatch, gates: torch.Tensor, ups: torch.Tensor, activation: Activation) -> torch.Tensor:
    """Returns activation(gates) * ups."""
    return activate(torch.cat([gates, ups], 1), activation)


@OPERATIONS.register()
def gate_halves(batch: ReferenceBatch, x: torch.Tensor, activation: Activation) -> torch.Tensor:
    """Returns `gate` of the first half of the columns and the second."""
    return activate(x, activation)
