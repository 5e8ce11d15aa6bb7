"""Linear layers and embeddings on quantized weights: the dense operations on the dequantized matrix."""

import torch
import torch.nn.functional as F

from baton.kernels import quantized
from baton.kernels.activation import Activation
from baton.kernels.quantized import QUANTIZED, QuantizedMatrix
from baton.kernels.reference.backend import OPERATIONS, ReferenceBatch
from baton.kernels.reference.ops.linear import ELEMENTS_AT_ONCE, activate
from baton.kernels.reference.ops.rows import look_up

OPERATIONS.register(QUANTIZED)(quantized.pack)
OPERATIONS.register(QUANTIZED)(quantized.pack_gated)


@OPERATIONS.register(QUANTIZED)
def linear(
    batch: ReferenceBatch, x: torch.Tensor, weights: QuantizedMatrix, residual: torch.Tensor | None = None
) -> torch.Tensor:
    """Returns x @ weights.T + bias + residual. The other back ends first round x, each in its own way."""
    step = ELEMENTS_AT_ONCE // weights.inputs
    parts = (weights.dequantized(slice(first, first + step)) for first in range(0, weights.shape[0], step))
    y = torch.cat([F.linear(x, part) for part in parts], dim=1)
    y = y if weights.bias is None else y + weights.bias.float()
    return y if residual is None else y + residual


@OPERATIONS.register(QUANTIZED)
def activated_linear(
    batch: ReferenceBatch, x: torch.Tensor, weights: QuantizedMatrix, activation: Activation
) -> torch.Tensor:
    return activate(linear(batch, x, weights), activation)


@OPERATIONS.register(QUANTIZED)
def embed(batch: ReferenceBatch, table: QuantizedMatrix, scale: float = 1.0) -> torch.Tensor:
    return look_up(batch, table.dequantized, table.shape[0], scale)
