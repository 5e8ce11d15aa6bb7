"""Reads GGUF's block types into the in-memory format. No weight changes, and none is widened."""

from collections.abc import Callable

import numpy as np
import torch

from baton.kernels.quantized import QuantFormat, QuantRows

Fields = tuple[np.ndarray, torch.Tensor, np.ndarray | None]  # of each block: its codes, scales and subscales
MXFP4 = QuantFormat(4, "fp4", scale="bfloat16")
_SUPER_BLOCK = 256


def _fields(stored: np.ndarray, bits: int, run: int) -> np.ndarray:
    """Splits bytes into fields. Each `run` of bytes holds that many fields in its low bits, then the next ones."""
    runs = torch.from_numpy(stored).unflatten(1, (-1, 1, run))
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8)[:, None]
    return (runs >> shifts & (1 << bits) - 1).flatten(1).numpy()


def _halves(stored: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(stored.copy().view(np.float16))


def _scale_and_minimum(stored: np.ndarray) -> torch.Tensor:
    return _halves(stored) * torch.tensor([1, -1], dtype=torch.float16)  # the K types subtract theirs


def mx_scales(exponents: np.ndarray) -> torch.Tensor:
    """Returns the scales of MXFP4's doubled levels. The largest exponent stands for NaN."""
    return torch.from_numpy(np.where(exponents == 255, np.nan, np.ldexp(1.0, exponents.astype(np.int32) - 128)))


def _q4(blocks: np.ndarray) -> Fields:
    return _fields(blocks[:, -16:], 4, 16), _halves(blocks[:, :-16]), None


def _q5(blocks: np.ndarray) -> Fields:
    high = np.unpackbits(blocks[:, -20:-16], 1, bitorder="little")
    return _fields(blocks[:, -16:], 4, 16) | high << 4, _halves(blocks[:, :-20]), None


def _q8(blocks: np.ndarray) -> Fields:
    return blocks[:, 2:] ^ 128, _halves(blocks[:, :2]), None


def _mxfp4(blocks: np.ndarray) -> Fields:
    return _fields(blocks[:, 1:], 4, 16), mx_scales(blocks[:, :1]), None


def _q2_k(blocks: np.ndarray) -> Fields:
    return _fields(blocks[:, 16:80], 2, 32), _scale_and_minimum(blocks[:, 80:]), blocks[:, :16]


def _q3_k(blocks: np.ndarray) -> Fields:
    codes = _fields(blocks[:, 32:96], 2, 32) | _fields(blocks[:, :32], 1, 32) << 2
    subscales = _fields(blocks[:, 96:104], 4, 8) | _fields(blocks[:, 104:108], 2, 4) << 4
    return codes, _halves(blocks[:, 108:]), subscales - 32


def _q4_k(blocks: np.ndarray) -> Fields:
    first_four = blocks[:, 4:12]  # six bits of four scales and four minimums; their top bits belong to the last four
    last_four = _fields(blocks[:, 12:16], 4, 4) | first_four >> 6 << 4
    subscales = np.stack([first_four & 63, last_four], 1).reshape(-1, 2, 2, 4).swapaxes(2, 3)
    return _fields(blocks[:, -128:], 4, 32), _scale_and_minimum(blocks[:, :4]), subscales


def _q5_k(blocks: np.ndarray) -> Fields:
    codes, scales, subscales = _q4_k(blocks)
    return codes | _fields(blocks[:, 16:48], 1, 32) << 4, scales, subscales


def _q6_k(blocks: np.ndarray) -> Fields:
    codes = _fields(blocks[:, :128], 4, 64) | _fields(blocks[:, 128:192], 2, 32) << 4
    return codes, _halves(blocks[:, 208:]), blocks[:, 192:208]


def _iq4_xs(blocks: np.ndarray) -> Fields:
    subscales = _fields(blocks[:, 4:8], 4, 1) | _fields(blocks[:, 2:4], 2, 1) << 4
    return _fields(blocks[:, 8:], 4, 16), _halves(blocks[:, :2]), subscales - 32


# A type's block is one span of its format.
TYPES: dict[str, tuple[QuantFormat, Callable[[np.ndarray], Fields]]] = {
    "Q8_0": (QuantFormat(8), _q8),
    "Q4_0": (QuantFormat(4), _q4),
    "Q4_1": (QuantFormat(4, minimum="added"), _q4),
    "Q5_0": (QuantFormat(5), _q5),
    "Q5_1": (QuantFormat(5, minimum="added"), _q5),
    "Q2_K": (QuantFormat(2, span=_SUPER_BLOCK, minimum="added", group=16, subscale="nibbles"), _q2_k),
    "Q3_K": (QuantFormat(3, span=_SUPER_BLOCK, group=16, subscale="int8"), _q3_k),
    "Q4_K": (QuantFormat(4, span=_SUPER_BLOCK, minimum="added", subscale="int8"), _q4_k),
    "Q5_K": (QuantFormat(5, span=_SUPER_BLOCK, minimum="added", subscale="int8"), _q5_k),
    "Q6_K": (QuantFormat(6, span=_SUPER_BLOCK, group=16, subscale="int8"), _q6_k),
    "IQ4_NL": (QuantFormat(4, "iq4"), _q4),
    "IQ4_XS": (QuantFormat(4, "iq4", _SUPER_BLOCK, subscale="int8"), _iq4_xs),
    "MXFP4": (MXFP4, _mxfp4),
}


def read_rows(kind: str, stored: np.ndarray, inputs: int) -> QuantRows:
    """Converts rows of a type's bytes, each of which holds `inputs` weights."""
    form, split = TYPES[kind]
    codes, scales, subscales = split(stored.reshape(len(stored) * inputs // form.span, -1))
    return QuantRows.of(form, codes.reshape(len(stored), inputs), scales, subscales)
