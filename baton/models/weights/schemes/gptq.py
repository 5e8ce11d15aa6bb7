"""GPTQ's layout: words run down each output's inputs, and `g_idx` gives each input its group."""

import numpy as np
import torch

from baton.kernels.quantized import QuantizedWeight
from baton.models.weights.stored_module import StoredModule, unpack_fields


def unpack(module: StoredModule) -> QuantizedWeight | None:
    if "qweight" not in module.tensors:
        return None
    module.only_has("qweight", "qzeros", "scales", "g_idx")
    outputs = module.outputs
    words, groups = (
        module.tensors[key].numel() // outputs if key in module.tensors else 0 for key in ("qweight", "scales")
    )
    packed, scales = (
        module.get("qweight", [torch.int32], (words, outputs)),
        module.get("scales", shape=(groups, outputs)),
    )
    bits = module.bits_of("qweight", words)
    zeros = unpack_fields(module.get("qzeros", [torch.int32], (groups, -(-outputs * bits // 32))), bits, outputs)
    zeros = zeros + module.quantization.zero_offset & (1 << bits) - 1

    def codes(first: int, end: int) -> np.ndarray:
        return unpack_fields(packed[:, first:end].T, bits, module.inputs)

    return module.integers(bits, module.span_of("scales", groups, module.inputs), codes, scales.T, zeros.T, "g_idx")
