"""Operations on each element alone."""

import torch

from baton.kernels.reference.backend import OPERATIONS, ReferenceBatch


@OPERATIONS.register()
def scale_and_add(
    batch: ReferenceBatch, x: torch.Tensor, scale: float, residual: torch.Tensor | None = None
) -> torch.Tensor:
    return x * scale if residual is None else x * scale + residual


@OPERATIONS.register()
def soft_cap(batch: ReferenceBatch, x: torch.Tensor, cap: float) -> torch.Tensor:
    return torch.tanh(x / cap) * cap


@OPERATIONS.register()
def take_columns(batch: ReferenceBatch, x: torch.Tensor, columns: range) -> torch.Tensor:
    return x[:, columns.start : columns.stop]
