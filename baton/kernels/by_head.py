"""A product in which each head has a matrix of its own, as latent attention needs to absorb its keys and values."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

from baton.kernels.interface import Kernels, Matrix

HEAD_ROWS = 64  # each head's outputs are padded to a multiple, so that no tile of a product has two heads


@dataclass(frozen=True, eq=False)
class HeadMatrices(Matrix):
    heads: int
    outputs: int  # of each head
    stacked: Any  # all of them, packed as one matrix

    @staticmethod
    def pack(kernels: Kernels, weight: torch.Tensor) -> "HeadMatrices":
        """`weight` is dense, and [heads, outputs, inputs]."""
        heads, outputs, _ = weight.shape
        stacked = kernels.pack(F.pad(weight, (0, 0, 0, -outputs % HEAD_ROWS)).flatten(0, 1))
        return HeadMatrices(stacked.format, weight.numel(), weight.nbytes, heads, outputs, stacked)


def heads_together(heads: int, most: int) -> int:
    """Returns how many of the heads that share a latent are attended for at once. The bits do not depend on it."""
    return max(count for count in range(1, most + 1) if heads % count == 0)
