"""Linear layers on dense weights."""

import torch

from baton.kernels import dense
from baton.kernels.activation import Activation
from baton.kernels.dense import DENSE_FORMATS, DenseMatrix
from baton.kernels.gpu import matmul
from baton.kernels.gpu.launcher import OPERATIONS, Launcher, LazySum

OPERATIONS.register(DENSE_FORMATS)(dense.pack)
OPERATIONS.register(DENSE_FORMATS)(dense.pack_gated)


@OPERATIONS.register(DENSE_FORMATS)
def linear(gpu: Launcher, x: LazySum, weights: DenseMatrix, residual: LazySum | None = None) -> LazySum:
    return LazySum(_multiply(gpu, x, weights, None), gpu.residual(residual))


@OPERATIONS.register(DENSE_FORMATS)
def activated_linear(gpu: Launcher, x: LazySum, weights: DenseMatrix, activation: Activation) -> LazySum:
    return LazySum(_multiply(gpu, x, weights, activation))


def _multiply(gpu: Launcher, x: LazySum, matrix: DenseMatrix, activation: Activation | None) -> torch.Tensor:
    if survey := gpu.survey:
        survey.products.setdefault((matrix.weight.shape, activation), (matrix, activation, survey.is_on_logit_rows))
    tile = gpu.tiles.for_product(matrix, activation, x.parts.shape[1])
    return matmul.multiply(gpu.device, gpu.settled(x, matrix.weight.dtype), matrix, activation, tile)
