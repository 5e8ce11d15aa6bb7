"""Rounds vectors to 8-bit KV, as `kernels/quantized_kv.py` defines it, and finds their scales in a block."""

from typing import Any

from numba import types
from numba.extending import intrinsic

from baton.kernels.cpu.jit import inline_kernel
from baton.kernels.cpu.vectors import (
    F32,
    FLOATS,
    FP8_FACTOR,
    I8,
    I16,
    I32,
    INTS,
    LANES,
    Pointer,
    address_of,
    emit_narrow,
    emit_store,
    first_lanes,
    instruction,
    lane_max,
    larger,
    load,
    pointer_cast,
    splat,
    vector,
)
from baton.kernels.quantized_kv import LARGEST_LEVELS, LEAST_SCALE

_INFINITY = float("inf")


@intrinsic
def is_quantized(typing_context: Any, cache: Any) -> Any:
    """A constant of the pointer's type, so that a kernel for 16-bit KV has no trace of the scales."""
    answer = cache.element in LARGEST_LEVELS
    return types.boolean(cache), lambda context, b, *_: context.get_constant(types.boolean, answer)


def _constant_by_element(values: dict[str, float]) -> Any:
    def define(typing_context: Any, cache: Any) -> Any:
        return types.float32(cache), lambda *_: F32(values.get(cache.element, 1.0))

    return intrinsic(define)


_largest_level = _constant_by_element(LARGEST_LEVELS)
_load_factor = _constant_by_element({"fp8": FP8_FACTOR})
_scales_at = pointer_cast(Pointer("bfloat16"), I16)
_bytes_at = pointer_cast(types.CPointer(types.uint8), I8)


@inline_kernel
def scales_of(op: Any, head: Any) -> Any:
    """Returns the keys' scales of the head whose codes begin at `head` in a block. The values' follow them."""
    return _scales_at(address_of(head) + op.code_bytes)


@inline_kernel
def load_scales(scales: Any, codes: Any) -> Any:
    """Returns the factors of what `load` gives for the codes of 16 tokens."""
    return load(scales) * splat(_load_factor(codes))


@instruction(vector, vector)
def _magnitudes(b: Any, x: Any) -> Any:
    """Infinite for a NaN, which a maximum would otherwise lose."""
    size = b.bitcast(b.and_(b.bitcast(x, INTS), INTS(0x7FFFFFFF)), FLOATS)
    return b.select(b.fcmp_ordered("<", size, FLOATS(_INFINITY)), size, FLOATS(_INFINITY))


@instruction(types.float32, types.float32)
def _up_to_bf16(b: Any, x: Any) -> Any:
    x = b.select(b.fcmp_ordered(">", x, F32(LEAST_SCALE)), x, F32(LEAST_SCALE))
    return b.bitcast(b.and_(b.add(b.bitcast(x, I32), I32(0xFFFF)), I32(-0x10000)), F32)


@intrinsic
def _store_codes(typing_context: Any, address: Any, levels: Any, cache: Any) -> Any:
    def emit(context: Any, b: Any, signature: Any, args: Any) -> None:
        numbers = b.select(b.fcmp_ordered("==", args[1], args[1]), args[1], FLOATS(0.0))
        emit_store(b, b.inttoptr(args[0], I8.as_pointer()), emit_narrow(b, numbers, cache.element))

    return types.none(types.int64, vector, cache), emit


@inline_kernel
def quantize(source: Any, count: int, codes: Any, stride: int, spare: int) -> Any:
    """Writes the codes of `count` floats, `stride` apart, and returns their scale.

    `spare` is the address of `count + LANES` bytes of working memory.
    """
    largest = splat(0.0)
    for i in range(0, count, LANES):
        largest = larger(_magnitudes(first_lanes(load(source + i), count - i, 0.0)), largest)
    scale = _up_to_bf16(lane_max(largest) * (types.float32(1) / _largest_level(codes)))
    for i in range(0, count, LANES):
        _store_codes(spare + i, load(source + i) / splat(scale), codes)
    rounded, target = _bytes_at(spare), _bytes_at(address_of(codes))
    for i in range(count):
        target[i * stride] = rounded[i]
    return scale
