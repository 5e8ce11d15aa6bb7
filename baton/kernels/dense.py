"""The dense weight formats, and their plain layout, which the GPU and the reference both read."""

from dataclasses import dataclass

import torch

from baton.kernels.interface import DTYPES, Kernels, Matrix, format_of

DENSE_FORMATS = tuple(DTYPES)


@dataclass(frozen=True, eq=False)
class DenseMatrix(Matrix):
    weight: torch.Tensor  # [outputs, inputs], as in the checkpoint
    bias: torch.Tensor | None
    whole_outputs: int = 0  # the height of the whole matrix, if these are one rank's rows

    @property
    def shape(self) -> tuple[int, ...]:
        return self.weight.shape

    @property
    def kind(self) -> object:
        """What tells apart matrices that need different code."""
        return self.format, self.shape


def pack(kernels: Kernels, weight: torch.Tensor, bias: torch.Tensor | None, whole_outputs: int) -> DenseMatrix:
    copy = weight.to(kernels.torch_device, copy=weight.is_cpu).contiguous()  # a checkpoint's tensor maps its file
    bias = None if bias is None else kernels.place(bias)
    return DenseMatrix(format_of(weight), weight.numel(), weight.nbytes, copy, bias, whole_outputs)


def pack_gated(kernels: Kernels, weight: torch.Tensor, bias: torch.Tensor | None) -> Matrix:
    return kernels.pack(weight, bias)
