"""Rounds vectors to 8-bit KV, as `kernels/quantized_kv.py` defines it, and widens the codes again.

E4M3 is handled as plain bytes, since cards before sm_89 have no such type.
"""

import triton
import triton.language as tl

from baton.kernels.gpu.dequantize import from_fp8
from baton.kernels.gpu.elementary import INFINITY, divide
from baton.kernels.quantized_kv import LARGEST_LEVELS, LEAST_SCALE

_LEAST_SCALE = tl.constexpr(LEAST_SCALE)
_INT8_STEP, _FP8_STEP = (tl.constexpr(1 / LARGEST_LEVELS[name]) for name in ("int8", "fp8"))


@triton.jit
def magnitudes(x: tl.tensor) -> tl.tensor:
    """Infinite for a NaN, which a maximum would otherwise lose."""
    return tl.where(tl.abs(x) < INFINITY, tl.abs(x), INFINITY)


@triton.jit
def scale_for(largest: tl.tensor, KV: tl.constexpr) -> tl.tensor:
    """Returns the scale of a vector with this largest magnitude, as an fp32 that bf16 holds exactly."""
    least = tl.maximum(largest * (_INT8_STEP if KV == "int8" else _FP8_STEP), _LEAST_SCALE)
    return ((least.to(tl.int32, bitcast=True) + 0xFFFF) & -0x10000).to(tl.float32, bitcast=True)


@triton.jit
def to_codes(x: tl.tensor, scale: tl.tensor, KV: tl.constexpr) -> tl.tensor:
    level = divide(x, scale)
    level = tl.where(level == level, level, 0.0)
    if KV == "int8":  # the sum has the whole number in its low bits
        code = (level + 12582912.0).to(tl.int32, bitcast=True)
    else:
        bits = level.to(tl.int32, bitcast=True)
        size = bits & 0x7FFFFFFF
        normal = ((size + 0x7FFFF + ((size >> 20) & 1)) >> 20) - (120 << 3)
        subnormal = (tl.abs(level) + 16384.0).to(tl.int32, bitcast=True)  # whose last bit is worth 2**-9
        code = tl.where(size < (121 << 23), subnormal, normal) | ((bits >> 24) & 0x80)
    return (code & 0xFF).to(tl.uint8)


@triton.jit
def to_levels(codes: tl.tensor, KV: tl.constexpr) -> tl.tensor:
    """Returns fp32 levels, all of which bf16 holds exactly."""
    if KV == "int8":  # noqa: SIM108
        levels = codes.to(tl.int8, bitcast=True).to(tl.float32)
    else:
        levels = from_fp8(codes.to(tl.int32))
    return levels
