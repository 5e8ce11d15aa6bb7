import torch
import torch.nn.functional as F

from baton.kernels.reference.backend import OPERATIONS, ReferenceBatch


@OPERATIONS.register()
def rms_norm(
    batch: ReferenceBatch, x: torch.Tensor, gain: torch.Tensor, eps: float, residual: torch.Tensor | None = None
) -> torch.Tensor:
    y = F.rms_norm(x, gain.shape, gain.float(), eps)
    return y if residual is None else y + residual


@OPERATIONS.register()
def layer_norm(
    batch: ReferenceBatch, x: torch.Tensor, gain: torch.Tensor, bias: torch.Tensor, eps: float
) -> torch.Tensor:
    return F.layer_norm(x, gain.shape, gain.float(), bias.float(), eps)


@OPERATIONS.register()
def norm_heads(batch: ReferenceBatch, x: torch.Tensor, gains: torch.Tensor, eps: float) -> torch.Tensor:
    """Applies an RMS norm to each of the first heads, with gains [heads, head_dim]. The other heads are kept."""
    heads = x[:, : gains.numel()].unflatten(1, gains.shape)
    normed = F.rms_norm(heads, gains.shape[1:], eps=eps) * gains.float()
    return torch.cat([normed.flatten(1), x[:, gains.numel() :]], dim=1)
