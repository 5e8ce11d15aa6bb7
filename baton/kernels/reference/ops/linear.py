"""Linear layers on dense weights."""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from baton.kernels import dense
from baton.kernels.activation import Activation, ClampedSwiGLU, is_gated
from baton.kernels.by_head import HeadMatrices
from baton.kernels.dense import DENSE_FORMATS, DenseMatrix
from baton.kernels.reference.backend import OPERATIONS, ReferenceBatch

ELEMENTS_AT_ONCE = 1 << 24  # of a matrix, in fp32: a GPU's memory is mostly taken by the pool
_TANH_GELU = partial(F.gelu, approximate="tanh")
_ACTIVATIONS: dict[Activation, Callable[[torch.Tensor], torch.Tensor]] = {
    "silu": F.silu,
    "gelu_tanh": _TANH_GELU,
    "gelu_new": _TANH_GELU,
    "gelu": F.gelu,
    "relu": F.relu,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
}

OPERATIONS.register(DENSE_FORMATS)(dense.pack)
OPERATIONS.register(DENSE_FORMATS)(dense.pack_gated)


def register_linear(formats: Collection[str], multiply: Callable[[torch.Tensor, Any], torch.Tensor]) -> None:
    """Registers both products for some formats. `multiply` returns x @ weights.T."""

    @OPERATIONS.register(formats)
    def linear(
        batch: ReferenceBatch, x: torch.Tensor, weights: Any, residual: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Returns x @ weights.T + bias + residual."""
        y = multiply(x, weights)
        y = y if weights.bias is None else y + weights.bias.float()
        return y if residual is None else y + residual

    @OPERATIONS.register(formats)
    def activated_linear(batch: ReferenceBatch, x: torch.Tensor, weights: Any, activation: Activation) -> torch.Tensor:
        """Returns activation(linear(x)) or, for a gate, activation(gate(x)) * up(x) with weights from `pack_gated`."""
        return activate(linear(batch, x, weights), activation)


def _multiply(x: torch.Tensor, weights: DenseMatrix) -> torch.Tensor:
    """x is first rounded to bf16 weights' dtype, and on a GPU to fp16's."""
    if weights.weight.dtype == torch.bfloat16:
        x = x.bfloat16().float()
    parts = weights.weight.split(ELEMENTS_AT_ONCE // x.shape[1])
    return torch.cat([F.linear(x, part.float()) for part in parts], dim=1)


register_linear(DENSE_FORMATS, _multiply)


def activate(y: torch.Tensor, activation: Activation) -> torch.Tensor:
    if not is_gated(activation):
        return _ACTIVATIONS[activation](y)
    gate, up = y.chunk(2, dim=1)
    if isinstance(activation, ClampedSwiGLU):
        gate, up = gate.clamp(max=activation.limit), up.clamp(-activation.limit, activation.limit)
        return gate * torch.sigmoid(activation.alpha * gate) * (up + 1)
    return _ACTIVATIONS[activation](gate) * up


@OPERATIONS.register(DENSE_FORMATS)
def linear_by_head(batch: ReferenceBatch, x: torch.Tensor, weights: HeadMatrices) -> torch.Tensor:
    """Multiplies each head of `x` by its own matrix. A head that is wider than the matrix gives its first columns."""
    matrices = weights.stacked.weight.unflatten(0, (weights.heads, -1))[:, : weights.outputs]
    heads = x.unflatten(1, (weights.heads, -1))[:, :, : matrices.shape[2]].unbind(1)
    products = [
        _multiply(own, replace(weights.stacked, weight=each)) for own, each in zip(heads, matrices, strict=True)
    ]
    return torch.cat(products, 1)
