"""exp, log and the activations, from basic IEEE operations. A library's last bits differ between machines."""

import math
from typing import Any

from numba import types

from baton.kernels.cpu.jit import inline_kernel, kernel
from baton.kernels.cpu.vectors import FLOATS, INTS, emit_fma, fma, instruction, larger, splat, vector

_LN2 = 0.6931471805599453
_LN2_HIGH = 0.693359375  # few enough bits that n * _LN2_HIGH is exact
_ROUNDER = 12582912.0  # 1.5 * 2**23: adding it leaves a whole number in the low mantissa bits
_TAYLOR = [1 / math.factorial(power) for power in range(7)]
# GELU's tanh form is x * sigmoid(x * (_GELU_LINEAR + _GELU_CUBIC * x * x)).
_GELU_LINEAR = 1.5957691216057308
_GELU_CUBIC = 0.044715 * _GELU_LINEAR


@instruction(vector, vector)
def exp(b: Any, x: Any) -> Any:
    """Returns e**x within 3 ulp. The result is 0 below -87 and stays at e**88 above 88; exp(0) is exactly 1."""
    vanishes = b.fcmp_ordered("<", x, FLOATS(-87.0))
    x = b.select(b.fcmp_ordered("<", FLOATS(88.0), x), FLOATS(88.0), x)
    shifted = emit_fma(b, x, FLOATS(1 / _LN2), FLOATS(_ROUNDER))
    n = b.fsub(shifted, FLOATS(_ROUNDER))
    rest = emit_fma(b, n, FLOATS(_LN2_HIGH - _LN2), emit_fma(b, n, FLOATS(-_LN2_HIGH), x))
    series = FLOATS(_TAYLOR[-1])
    for coefficient in reversed(_TAYLOR[:-1]):
        series = emit_fma(b, series, rest, FLOATS(coefficient))
    two_to_n = b.bitcast(b.shl(b.add(b.bitcast(shifted, INTS), INTS(127)), INTS(23)), FLOATS)
    return b.select(vanishes, FLOATS(0.0), b.fmul(series, two_to_n))


@instruction(types.int32, types.float32)
def float_bits(b: Any, value: Any) -> Any:
    return b.bitcast(value, INTS.element)


@kernel
def log(x: float) -> float:
    """Returns the natural logarithm of a positive, finite float64, by the series of atanh."""
    mantissa, exponent = math.frexp(x)
    if mantissa < 0.7071067811865476:
        mantissa, exponent = mantissa * 2.0, exponent - 1
    ratio = (mantissa - 1.0) / (mantissa + 1.0)
    series = 0.0
    for odd in range(21, 0, -2):
        series = series * (ratio * ratio) + 1.0 / odd
    return exponent * _LN2 + 2.0 * ratio * series


@inline_kernel
def sigmoid(x: Any) -> Any:
    return splat(1.0) / (splat(1.0) + exp(splat(0.0) - x))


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
