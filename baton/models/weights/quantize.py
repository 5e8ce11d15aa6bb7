"""Quantizes a dense matrix as it loads, for the `quantization` key. Each row is rounded alone, with no calibration."""

import numpy as np
import torch
import torch.nn.functional as F

from baton.kernels.quantized import BLOCK, WHOLE_ROW, QuantFormat, QuantizedWeight, QuantRows
from baton.models.weights import gguf_types

_FP8 = QuantFormat(8, "fp8", WHOLE_ROW, "float32")
_FP8_RANGE = torch.finfo(torch.float8_e4m3fn)


def quantize(weight: torch.Tensor, method: str, is_table: bool) -> QuantizedWeight:
    """An embedding or an LM head (`is_table`) keeps 8 bits, since a model loses most by rounding those."""
    kind = "Q8_0" if is_table else method.upper()

    def as_fp8(first: int, end: int) -> QuantRows:
        rows = weight[first:end].float()
        scales = (rows.abs().amax(1, keepdim=True) / _FP8_RANGE.max).clamp(min=torch.finfo().tiny)
        codes = (rows / scales).clamp(_FP8_RANGE.min, _FP8_RANGE.max).to(torch.float8_e4m3fn)
        return QuantRows.of(_FP8, codes.view(torch.uint8).numpy(), scales, None)

    def as_blocks(first: int, end: int) -> QuantRows:
        import gguf  # the check of a GPU loads models where only torch, Triton and NumPy are installed

        rows = F.pad(weight[first:end].float(), (0, -weight.shape[1] % BLOCK)).numpy()
        with np.errstate(all="ignore"):  # a scale that is not finite is refused by name later
            return gguf_types.read_rows(kind, gguf.quantize(rows, gguf.GGMLQuantizationType[kind]), rows.shape[1])

    outputs, inputs = weight.shape
    if method == "fp8":
        return QuantizedWeight(_FP8, outputs, inputs, as_fp8)
    return QuantizedWeight(gguf_types.TYPES[kind][0], outputs, inputs, as_blocks)
