"""Row-major weights beside a `weight_scale`, as FP8, compressed-tensors and ModelOpt checkpoints have them."""

import numpy as np
import torch
import torch.nn.functional as F

from baton.kernels.interface import DTYPES, format_of
from baton.kernels.quantized import BLOCK, WHOLE_ROW, QuantFormat, QuantizedWeight
from baton.models.weights.gguf_types import MXFP4, mx_scales
from baton.models.weights.stored_module import StoredModule, unpack_fields

_FP8 = torch.float8_e4m3fn
_NVFP4 = QuantFormat(4, "fp4", WHOLE_ROW, "float32", group=16, subscale="fp8")


def unpack(module: StoredModule) -> QuantizedWeight | None:
    if not (keys := module.tensors.keys()) or (
        keys == {"weight"} and module.tensors["weight"].dtype in DTYPES.values()
    ):
        return None
    key = "weight_packed" if "weight_packed" in keys else "weight"
    return _BY_DTYPE[module.get(key, _BY_DTYPE).dtype](module, key)


def _scales(module: StoredModule, key: str) -> tuple[torch.Tensor, int]:
    """Returns the scales of a tensor, of its channels, groups or blocks as [outputs, spans], and the span."""
    stored = module.get(key)
    if stored.dim() < 2:
        stored = stored.reshape(-1, 1)
    grid = stored.reshape(len(stored), -1)  # ModelOpt's blocks are [rows, 1, columns, 1]
    height = module.span_of(key, len(grid), module.outputs, least=1)
    return grid[torch.arange(module.outputs) // height], module.span_of(key, grid.shape[1], module.inputs)


def _fp8(module: StoredModule, key: str) -> QuantizedWeight:
    scale_key = "weight_scale_inv" if "weight_scale_inv" in module.tensors else "weight_scale"  # both multiply
    module.only_has(key, scale_key)
    codes = module.get(key, [_FP8], (module.outputs, module.inputs)).view(torch.uint8).numpy()
    scales, span = _scales(module, scale_key)
    form = QuantFormat(8, "fp8", span, format_of(scales))
    return module.weight(form, lambda first, end: codes[first:end], lambda first, end: scales[first:end])


def _int8(module: StoredModule, key: str) -> QuantizedWeight:
    module.only_has(key, "weight_scale", "weight_zero_point", "weight_g_idx")
    codes = module.get(key, [torch.int8], (module.outputs, module.inputs)).view(torch.uint8).numpy()
    (scales, span), zeros = _scales(module, "weight_scale"), None
    if "weight_zero_point" in module.tensors:
        zeros = _signed_zeros(module, scales, 8)
    return module.integers(8, span, lambda first, end: codes[first:end] ^ 128, scales, zeros, "weight_g_idx")


def _packed_integers(module: StoredModule, key: str) -> QuantizedWeight:
    module.only_has(key, "weight_scale", "weight_zero_point", "weight_g_idx", "weight_shape")
    words = module.tensors[key].numel() // module.outputs
    packed, bits = module.get(key, [torch.int32], (module.outputs, words)), module.bits_of(key, words)
    (scales, span), zeros = _scales(module, "weight_scale"), None
    if (stored := module.tensors.get("weight_zero_point")) is not None and stored.dtype == torch.int32:
        shape = -(-module.outputs * bits // 32), scales.shape[1]
        zeros = unpack_fields(module.get("weight_zero_point", [torch.int32], shape).T, bits, module.outputs).T
    elif stored is not None:
        zeros = _signed_zeros(module, scales, bits)

    def codes(first: int, end: int) -> np.ndarray:
        return unpack_fields(packed[first:end], bits, module.inputs)

    return module.integers(bits, span, codes, scales, zeros, "weight_g_idx")


def _signed_zeros(module: StoredModule, scales: torch.Tensor, bits: int) -> np.ndarray:
    is_single = module.tensors["weight_zero_point"].numel() == 1
    stored = module.get("weight_zero_point", [torch.int8], () if is_single else tuple(scales.shape))
    return stored.expand(scales.shape).short().numpy() + (1 << bits - 1)


def _fp4(module: StoredModule, key: str) -> QuantizedWeight:
    outputs, inputs = module.outputs, module.inputs
    packed = module.get(key, [torch.uint8], (outputs, inputs // 2))

    def codes(first: int, end: int) -> np.ndarray:
        return unpack_fields(packed[first:end], 4, inputs)

    if module.get("weight_scale", [torch.uint8, _FP8]).dtype == torch.uint8:
        module.only_has(key, "weight_scale")
        exponents = module.get("weight_scale", [torch.uint8], (outputs, -(-inputs // BLOCK))).numpy()
        return module.weight(MXFP4, codes, lambda first, end: mx_scales(exponents[first:end]))
    divides = "weight_global_scale" in module.tensors  # ModelOpt's own multiplies
    module.only_has(key, "weight_scale", scale_key := "weight_global_scale" if divides else "weight_scale_2")
    if (scale := module.get(scale_key).float().flatten()).numel() != 1:
        raise module.error(scale_key, "should be one number")
    scale = 0.5 / scale if divides else 0.5 * scale  # the levels are doubled
    subscales = module.get("weight_scale", [_FP8], (outputs, inputs // 16)).view(torch.uint8)
    subscales = F.pad(subscales, (0, inputs // 16 % 2)) if inputs % BLOCK else subscales
    return module.weight(_NVFP4, codes, lambda first, end: scale.expand(end - first), subscales)


_BY_DTYPE = {_FP8: _fp8, torch.int8: _int8, torch.int32: _packed_integers, torch.uint8: _fp4}
