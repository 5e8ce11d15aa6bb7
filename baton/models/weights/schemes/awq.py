"""AutoAWQ's GEMM layout: each word holds eight outputs of one input, the even outputs first."""

import numpy as np
import torch

from baton.kernels.quantized import QuantizedWeight
from baton.models.weights.stored_module import StoredModule, unpack_fields


def unpack(module: StoredModule) -> QuantizedWeight | None:
    if "qweight" not in module.tensors:
        return None
    module.only_has("qweight", "qzeros", "scales")
    words, groups = module.outputs // 8, module.get("scales").numel() // module.outputs
    packed = module.get("qweight", [torch.int32], (module.inputs, words))
    scales = module.get("scales", shape=(groups, 8 * words))
    zeros = _by_output(module.get("qzeros", [torch.int32], (groups, words)))

    def codes(first: int, end: int) -> np.ndarray:
        return _by_output(packed[:, first // 8 : -(-end // 8)])[first % 8 :][: end - first]

    return module.integers(4, module.span_of("scales", groups, module.inputs), codes, scales.T, zeros)


def _by_output(packed: torch.Tensor) -> np.ndarray:
    fields = unpack_fields(packed, 4, 8 * packed.shape[1])
    return fields.reshape(len(packed), -1, 2, 4).transpose(1, 3, 2, 0).reshape(-1, len(packed))
