"""Activation functions on 16 values at once, built from basic IEEE operations and our own exp."""

from typing import Any

from baton.kernels.cpu.elementary import exp
from baton.kernels.cpu.jit import inline_kernel
from baton.kernels.cpu.vectors import fma, larger, splat

# GELU's tanh form is x * sigmoid(x * (_GELU_LINEAR + _GELU_CUBIC * x * x)).
_GELU_LINEAR = 1.5957691216057308
_GELU_CUBIC = 0.044715 * _GELU_LINEAR


@inline_kernel
def silu(x: Any) -> Any:
    return x / (splat(1.0) + exp(splat(0.0) - x))


@inline_kernel
def tanh_gelu(x: Any) -> Any:
    return x / (splat(1.0) + exp(splat(0.0) - x * (splat(_GELU_LINEAR) + splat(_GELU_CUBIC) * x * x)))


@inline_kernel
def relu(x: Any) -> Any:
    return larger(splat(0.0), x)


@inline_kernel
def tanh(x: Any) -> Any:
    return splat(2.0) / (splat(1.0) + exp(splat(-2.0) * x)) - splat(1.0)


@inline_kernel
def gelu(x: Any) -> Any:
    """Returns the exact form of GELU. The normal tail is Abramowitz and Stegun's 26.2.17, which is within 7.5e-8."""
    size = larger(splat(0.0) - x, x)
    t = splat(1.0) / fma(splat(0.2316419), size, splat(1.0))
    series = fma(fma(splat(0.530702714), t, splat(-0.726576013)), t, splat(0.710706871))
    series = fma(fma(series, t, splat(-0.142248368)), t, splat(0.127414796)) * t
    return relu(x) - size * series * exp(splat(-0.5) * x * x)
