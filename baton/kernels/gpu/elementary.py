"""Arithmetic whose bits depend on no tile shape. The only approximate instruction is `ex2`, a function of its input."""

import math

import triton
import triton.language as tl

LOG2_E = tl.constexpr(math.log2(math.e))
INFINITY = tl.constexpr(math.inf)
_LN_2 = tl.constexpr(math.log(2))


@triton.jit
def tree_sum(x: tl.tensor) -> tl.tensor:
    """Sums each row. Order: the right half is added to the left until one column is left.

    `tl.sum` adds in an order that follows the layout, which follows the tile shape. Two terms have no order.
    """
    for _ in tl.static_range(20):
        if x.shape[1] > 2:
            x = tl.sum(tl.reshape(x, [x.shape[0], 2, x.shape[1] // 2]), 1)
    return tl.sum(x, 1)


@triton.jit
def divide(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """Divides with correct rounding, which `/` lacks."""
    x, y = tl.broadcast(x, y)
    return tl.div_rn(x, y)


@triton.jit
def log_of_ratio(r: tl.tensor) -> tl.tensor:
    """Returns log((1 + r) / (1 - r)) for |r| up to 0.18, by the series of atanh."""
    square = r * r
    return 2.0 * r * (1.0 + square * (1 / 3 + square * (1 / 5 + square * (1 / 7 + square * (1 / 9)))))


@triton.jit
def log(x: tl.tensor) -> tl.tensor:
    """Returns the natural logarithm of a positive, normal fp32."""
    bits = x.to(tl.int32, bitcast=True)
    exponent = (bits - 0x3F3504F3) >> 23  # leaves a mantissa between sqrt(1/2) and sqrt(2)
    mantissa = (bits - (exponent << 23)).to(tl.float32, bitcast=True)
    return exponent.to(tl.float32) * _LN_2 + log_of_ratio(divide(mantissa - 1.0, mantissa + 1.0))


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return divide(tl.full(x.shape, 1.0, tl.float32), 1.0 + tl.exp2(-x * LOG2_E))


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    small = tl.exp2(-tl.abs(x) * LOG2_E)
    return tl.where(x < 0, 0.0, x) + tl.where(small < 0.4, log_of_ratio(divide(small, 2.0 + small)), log(1.0 + small))


@triton.jit
def activate(x: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    if KIND == "relu":
        y = tl.where(x < 0, 0.0, x)
    elif KIND == "tanh":
        y = divide(tl.full(x.shape, 2.0, tl.float32), 1.0 + tl.exp2(-2.0 * x * LOG2_E)) - 1.0
    elif KIND == "gelu":  # the normal tail is Abramowitz and Stegun's 26.2.17
        t = divide(tl.full(x.shape, 1.0, tl.float32), 1.0 + 0.2316419 * tl.abs(x))
        series = t * (0.127414796 + t * (-0.142248368 + t * (0.710706871 + t * (-0.726576013 + t * 0.530702714))))
        y = tl.where(x < 0, 0.0, x) - tl.abs(x) * series * tl.exp2(-0.5 * x * x * LOG2_E)
    else:  # x times a sigmoid, since (1 + tanh(z)) / 2 is sigmoid(2 z)
        z = x if KIND == "silu" else 1.5957691216057308 * (x + 0.044715 * x * x * x)
        y = divide(x, 1.0 + tl.exp2(-z * LOG2_E))
    return y


@triton.jit
def apply_gate(gate: tl.tensor, up: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    if KIND == "silu" or KIND == "gelu_tanh":
        y = activate(gate, KIND) * up
    elif KIND == "sigmoid":
        y = sigmoid(gate) * up
    else:  # a `ClampedSwiGLU`
        gate = tl.where(gate > KIND.limit, KIND.limit, gate)
        up = tl.where(up > KIND.limit, KIND.limit, tl.where(up < -KIND.limit, -KIND.limit, up))
        y = divide(gate, 1.0 + tl.exp2(-KIND.alpha * gate * LOG2_E)) * (up + 1.0)
    return y
