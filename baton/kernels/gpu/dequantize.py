"""Dequantizes a tile of the plain quantized layout in registers. `kernels/quantized.py` defines the format."""

from typing import Any

import numpy as np
import triton
import triton.language as tl

from baton.kernels.quantized import TABLES, QuantizedMatrix

_IQ4, _FP4 = (tl.constexpr(tuple(np.array(TABLES[name], np.int8).view(np.int32).tolist())) for name in ("iq4", "fp4"))


def stored_args(matrix: QuantizedMatrix) -> tuple[Any, ...]:
    """Returns the first arguments of `dequantized`, which a kernel takes and passes on."""
    form, (codes, scales, subscales) = matrix.form, matrix.rows
    tensors = codes, scales, subscales if form.subscale else None
    return *tensors, codes.shape[1], form


@triton.jit
def _plane(words: tl.tensor, inside: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Returns one bit plane as [lines, blocks, 8 / WIDTH, WIDTH, 4]. `words` is [lines, blocks, 1]."""
    stored = tl.load(words + tl.arange(0, WIDTH)[None, None, :], inside, 0)
    shifts = tl.arange(0, 8 // WIDTH)[:, None, None] * WIDTH + tl.arange(0, 4)[None, None, :] * 8
    return (stored[:, :, None, :, None] >> shifts[None, None, :, :, :]) & ((1 << WIDTH) - 1)


@triton.jit
def _from_table(code: tl.tensor, WORDS: tl.constexpr) -> tl.tensor:
    is_odd = (code & 4) != 0
    word = tl.where(code < 8, tl.where(is_odd, WORDS[1], WORDS[0]), tl.where(is_odd, WORDS[3], WORDS[2]))
    return (word << (24 - (code & 3) * 8) >> 24).to(tl.float32)


@triton.jit
def from_fp8(code: tl.tensor) -> tl.tensor:
    """Widens E4M3 through fp16, which any card can."""
    half = (((code & 128) << 8) | ((code & 127) << 7)).to(tl.int16).to(tl.float16, bitcast=True)
    return half.to(tl.float32) * 256.0


@triton.jit
def dequantized(
    codes: tl.tensor,
    scales: tl.tensor,
    subscales: tl.tensor,
    BLOCKS: tl.constexpr,
    FORM: tl.constexpr,
    line: tl.tensor,
    first_block: tl.tensor,
    end_block: tl.tensor,
    LINES: tl.constexpr,
    INPUTS: tl.constexpr,
) -> tl.tensor:
    """Returns [LINES, INPUTS] in fp32, from `first_block` on. Blocks from `end_block` on are zero."""
    LOW: tl.constexpr = FORM.planes[0][0]
    SHAPE: tl.constexpr = (LINES, INPUTS // FORM.group, FORM.group)
    block = first_block + tl.arange(0, INPUTS // 32)[None, :, None]
    words = codes + (line[:, None, None] * BLOCKS + block) * FORM.bits
    code = tl.reshape(_plane(words, block < end_block, LOW), SHAPE)
    if FORM.bits > LOW:
        code |= tl.reshape(_plane(words + LOW, block < end_block, FORM.bits - LOW), SHAPE) << LOW
    if FORM.levels == "fp8":
        level = from_fp8(code)
    elif FORM.levels == "linear":
        level = (code - (1 << FORM.bits - 1 if FORM.minimum == "" else 0)).to(tl.float32)
    elif FORM.levels == "iq4":
        level = _from_table(code, _IQ4)
    else:
        level = _from_table(code, _FP4)

    NUMBERS: tl.constexpr = FORM.scales_a_span
    group = first_block * (32 // FORM.group) + tl.arange(0, INPUTS // FORM.group)[None, :]
    inside = group < end_block * (32 // FORM.group)
    SPANS: tl.constexpr = (BLOCKS * 32 + FORM.span - 1) // FORM.span
    span = scales + (line[:, None] * SPANS + group // (FORM.span // FORM.group)) * NUMBERS
    scale = tl.load(span, inside, 0.0).to(tl.float32)
    minimum = tl.load(span + (NUMBERS - 1), inside, 0.0).to(tl.float32)
    if FORM.subscale != "":
        BYTES: tl.constexpr = FORM.subscales_a_group
        own = subscales + (line[:, None] * (BLOCKS * 32 // FORM.group) + group) * BYTES
        factor = tl.load(own, inside, 0).to(tl.int32)
        if FORM.subscale == "fp8":
            scale *= from_fp8(factor)
        elif FORM.subscale == "nibbles":
            scale *= (factor & 15).to(tl.float32)
            minimum *= (factor >> 4).to(tl.float32)
        else:
            scale *= (factor << 24 >> 24).to(tl.float32)
            minimum *= (tl.load(own + (BYTES - 1), inside, 0).to(tl.int32) << 24 >> 24).to(tl.float32)
    if FORM.minimum == "zero_point":
        level -= minimum[:, :, None]
    weights = level * scale[:, :, None]
    if FORM.minimum == "added":
        weights += minimum[:, :, None]
    return tl.reshape(weights, (LINES, INPUTS))
