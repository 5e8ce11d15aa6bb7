"""Tells a kernel which activation to apply, and applies those that have a gate."""

from typing import Any

from baton.kernels.activation import Activation, ClampedSwiGLU
from baton.kernels.cpu.elementary import exp, sigmoid, silu, tanh_gelu
from baton.kernels.cpu.jit import inline_kernel
from baton.kernels.cpu.vectors import larger, splat

_CODES = None, "gelu", "gelu_new", "relu", "tanh", "silu", "gelu_tanh", "sigmoid"  # from `silu` on, they have a gate
GELU, RELU, TANH, SWIGLU, GEGLU = map(_CODES.index, ("gelu", "relu", "tanh", "silu", "gelu_tanh"))
_GLU, _CLAMPED = _CODES.index("sigmoid"), len(_CODES)


def activation_fields(activation: Activation | None) -> dict[str, Any]:
    if isinstance(activation, ClampedSwiGLU):
        return {"activation": _CLAMPED, "alpha": float(activation.alpha), "limit": float(activation.limit)}
    return {"activation": _CODES.index(activation), "alpha": 0.0, "limit": 0.0}


@inline_kernel
def gated(op: Any, gate: Any, up: Any) -> Any:
    if op.activation == SWIGLU:
        return silu(gate) * up
    if op.activation == GEGLU:
        return tanh_gelu(gate) * up
    if op.activation == _GLU:
        return sigmoid(gate) * up
    zero, one, least = splat(0.0), splat(1.0), splat(-op.limit)
    gate, up = zero - larger(least, zero - gate), zero - larger(least, zero - larger(least, up))
    return gate / (one + exp(splat(-op.alpha) * gate)) * (up + one)
