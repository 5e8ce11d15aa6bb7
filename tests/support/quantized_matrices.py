"""Random matrices in each in-memory quantized format, the same bits on every machine."""

import numpy as np
import torch

from baton.kernels.quantized import BLOCK, WHOLE_ROW, QuantFormat, QuantizedWeight, QuantRows
from tests.support.tiny_model import noise

FORMATS = {
    "q8_0": QuantFormat(8),
    "q4_0": QuantFormat(4),
    "q5_0": QuantFormat(5),
    "q5_1": QuantFormat(5, minimum="added"),
    "q2_k": QuantFormat(2, span=256, minimum="added", group=16, subscale="nibbles"),
    "q3_k": QuantFormat(3, span=256, group=16, subscale="int8"),
    "q4_k": QuantFormat(4, span=256, minimum="added", subscale="int8"),
    "q6_k": QuantFormat(6, span=256, group=16, subscale="int8"),
    "iq4_xs": QuantFormat(4, "iq4", span=256, subscale="int8"),
    "mxfp4": QuantFormat(4, "fp4", scale="bfloat16"),
    "nvfp4": QuantFormat(4, "fp4", WHOLE_ROW, "float32", group=16, subscale="fp8"),
    "awq": QuantFormat(4, span=128, minimum="zero_point"),
    "fp8": QuantFormat(8, "fp8", 128, "float32"),
}


def random_bytes(*shape, seed):
    return (np.random.PCG64(seed).random_raw(int(np.prod(shape))) >> 56).astype(np.uint8).reshape(shape)


def random_weight(form, outputs, inputs, seed=0, order=None, code=None):
    """`code` is that of every weight, if given."""

    def finite(fp8):
        return np.where(fp8 & 127 == 127, fp8 - 1, fp8)

    codes = random_bytes(outputs, inputs, seed=seed) >> (8 - form.bits)
    codes = codes if code is None else np.full_like(codes, code)
    scales = noise(outputs, -(-inputs // form.span), form.scales_a_span, seed=seed + 1)
    scales = scales / (1 << form.bits + (6 if form.subscale else 0))
    if form.minimum == "zero_point":
        scales[..., 1] = torch.from_numpy(random_bytes(*scales.shape[:2], seed=seed + 2) >> (8 - form.bits))
    groups = -(-inputs // BLOCK) * BLOCK // form.group
    subscales = finite(random_bytes(outputs, groups, form.subscales_a_group, seed=seed + 3)) if form.subscale else None
    rows = QuantRows.of(form, finite(codes) if form.levels == "fp8" else codes, scales, subscales)
    return QuantizedWeight(form, outputs, inputs, lambda first, end: rows.select(slice(first, end)), order)


def exact_inputs(rows, inputs):
    """Returns inputs that rounding to 8 bits or to bf16 leaves as they are: whole steps, up to 127 in each 16."""
    steps = (noise(rows, inputs, seed=7) * 127).round()
    steps[:, ::16] = 127 * noise(rows, -(-inputs // 16), seed=8).sign()
    sizes = 2.0 ** -(7 + (torch.arange(rows)[:, None] + torch.arange(inputs) // BLOCK) % 3)
    return steps * sizes
