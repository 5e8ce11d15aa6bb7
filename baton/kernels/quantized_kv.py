"""Defines 8-bit KV in plain torch. Every back end stores these codes and scales for the same vector.

A vector's scale is its largest magnitude over the format's largest level, rounded up to bf16. Each element is divided
by that scale and rounded to the nearest level, ties to even. `KVLayout` says where a block keeps both.
"""

import torch

LARGEST_LEVELS = {"int8": 127.0, "fp8": 448.0}  # fp8 is E4M3
LEAST_SCALE = 2.0**-100  # that of a zero vector. Any level times it is still a normal fp32
_CODE_DTYPES = {"int8": torch.int8, "fp8": torch.float8_e4m3fn}


def quantize(vectors: torch.Tensor, dtype: str) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the codes of fp32 vectors, as bytes, and a scale for each.

    A vector that is not finite gets an infinite scale and codes of zero, so all of it reads back as NaN.
    """
    largest = vectors.abs().amax(-1).nan_to_num(torch.inf, torch.inf)
    least = (largest * (1 / LARGEST_LEVELS[dtype])).clamp(min=LEAST_SCALE)
    scales = ((least.view(torch.int32) + 0xFFFF) & -0x10000).view(torch.float32)
    levels = (vectors / scales[..., None]).nan_to_num(0.0)
    codes = (levels.round() if dtype == "int8" else levels).to(_CODE_DTYPES[dtype])
    return codes.view(torch.uint8), scales.bfloat16()


def dequantize(codes: torch.Tensor, scales: torch.Tensor, dtype: str) -> torch.Tensor:
    """Returns fp32 vectors. The product of a level and a scale is exact."""
    return codes.view(_CODE_DTYPES[dtype]).float() * scales.float()[..., None]
