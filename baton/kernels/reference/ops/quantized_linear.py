"""Linear layers and embeddings on quantized weights: the dense operations on the dequantized matrix."""

import torch
import torch.nn.functional as F

from baton.kernels import quantized
from baton.kernels.quantized import QUANTIZED, QuantizedMatrix
from baton.kernels.reference.backend import OPERATIONS, ReferenceBatch
from baton.kernels.reference.ops.linear import ELEMENTS_AT_ONCE, register_linear
from baton.kernels.reference.ops.rows import look_up

OPERATIONS.register(QUANTIZED)(quantized.pack)
OPERATIONS.register(QUANTIZED)(quantized.pack_gated)


def _multiply(x: torch.Tensor, weights: QuantizedMatrix) -> torch.Tensor:
    """The other back ends first round x, each in its own way."""
    step = ELEMENTS_AT_ONCE // weights.inputs
    parts = (weights.dequantized(slice(first, first + step)) for first in range(0, weights.shape[0], step))
    return torch.cat([F.linear(x, part) for part in parts], dim=1)


register_linear(QUANTIZED, _multiply)


@OPERATIONS.register(QUANTIZED)
def embed(batch: ReferenceBatch, table: QuantizedMatrix, scale: float = 1.0, is_input: bool = True) -> torch.Tensor:
    return look_up(batch, table.dequantized, table.shape[0], scale, is_input)
