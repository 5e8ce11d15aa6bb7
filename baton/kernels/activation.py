"""The activations. This file imports no torch, so that a config reader can use it."""

from dataclasses import dataclass
from typing import Literal, get_args


@dataclass(frozen=True)
class ClampedSwiGLU:
    """gpt-oss's gate: g * sigmoid(alpha * g) * (u + 1), with g at most `limit` and u within it on both sides."""

    alpha: float
    limit: float


GatedActivation = Literal["silu", "gelu_tanh", "sigmoid"]  # activation(gate(x)) * up(x): SwiGLU, GeGLU and GLU
PlainActivation = Literal["gelu", "gelu_new", "relu", "tanh"]  # activation(up(x)); gelu_new is gelu_tanh with no gate
Activation = GatedActivation | ClampedSwiGLU | PlainActivation


def is_gated(activation: Activation | None) -> bool:
    return isinstance(activation, ClampedSwiGLU) or activation in get_args(GatedActivation)
