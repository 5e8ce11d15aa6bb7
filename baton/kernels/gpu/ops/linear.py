"""Linear layers. Quantized matrices take these too."""

import torch

from baton.kernels import dense
from baton.kernels.activation import Activation
from baton.kernels.dense import DENSE_FORMATS
from baton.kernels.gpu.launcher import OPERATIONS, Launcher, LazySum
from baton.kernels.gpu.matmul import PlainMatrix
from baton.kernels.gpu.tiles import multiply

OPERATIONS.register(DENSE_FORMATS)(dense.pack)
OPERATIONS.register(DENSE_FORMATS)(dense.pack_gated)


@OPERATIONS.register(DENSE_FORMATS)
def linear(gpu: Launcher, x: LazySum, weights: PlainMatrix, residual: LazySum | None = None) -> LazySum:
    return LazySum(_multiply(gpu, x, weights, None), gpu.residual(residual))


@OPERATIONS.register(DENSE_FORMATS)
def activated_linear(gpu: Launcher, x: LazySum, weights: PlainMatrix, activation: Activation) -> LazySum:
    return LazySum(_multiply(gpu, x, weights, activation))


def _multiply(gpu: Launcher, x: LazySum, matrix: PlainMatrix, activation: Activation | None) -> torch.Tensor:
    if survey := gpu.survey:
        survey.products.setdefault((matrix.kind, activation), (matrix, activation, survey.is_on_logit_rows))
    tile = gpu.tiles.for_product(matrix, gpu.dtype, activation, x.parts.shape[1])
    return multiply(gpu.device, gpu.settled(x, gpu.dtype), matrix, activation, tile)
