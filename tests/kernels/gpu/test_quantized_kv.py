"""8-bit KV in the Triton kernels: against the reference, in other shapes, and in the check at start-up."""

from dataclasses import replace

import pytest
import torch
import triton
import triton.language as tl

from baton.errors import SetupError
from baton.gpu_check.engines import TINY, load, settings_for
from baton.kernels.gpu import attention, self_check
from baton.kernels.gpu.backend import TritonKernels
from baton.kernels.gpu.ops import rope
from baton.kernels.gpu.quantized_kv import scale_for, to_levels
from baton.kv_cache.layout import QUANTIZED_KV_DTYPES
from tests.kernels import quantized_kv_cases as cases
from tests.kernels.gpu.devices import CheckedKernels
from tests.kernels.gpu.test_model import LIMITS
from tests.support.encoder_shapes import TINY_T5
from tests.support.families import keys_of


def slow(*cases):
    return [pytest.param(*case, marks=pytest.mark.slow) for case in cases]


@pytest.mark.parametrize("dtype", QUANTIZED_KV_DTYPES)
def test_hard_vectors_get_the_defined_codes(device, dtype):
    cases.assert_hard_vectors_get_the_defined_codes(TritonKernels(device, "float32"), dtype)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("window, sinks and bias", "int8"),
        ("latent", "fp8"),
        *slow(("latent", "int8"), ("narrow", "fp8"), ("grouped", "int8"), ("widest", "fp8")),
    ],
)
def test_attention_is_like_the_reference_and_the_same_in_any_shape(device, name, dtype):
    kernels, case, edge = TritonKernels(device, "bfloat16"), cases.CASES[name], attention.SPLIT_KEYS
    whole = cases.assert_like_the_reference(kernels, case, dtype, 0.03)
    assert torch.equal(cases.in_chunks(kernels, case, dtype, 16, [1, edge - 3, edge + 2, cases.ROWS - 1]), whole)


def model(device, folder, shape, dtype):
    settings = replace(settings_for(folder, shape, "bfloat16", **LIMITS | {"num_blocks": 40}), kv_dtype=dtype)
    return load(settings, CheckedKernels(device, "bfloat16", (2,)), device.place)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        (TINY, "fp8"),
        *slow(
            (TINY_T5, "int8"),
            (keys_of("qwen3_5"), "fp8"),
            (keys_of("deepseek_v3"), "int8"),
            (keys_of("gemma4"), "int8"),
        ),
    ],
)
def test_the_start_up_check_passes_and_drops_no_tile(device, tmp_path, shape, dtype):
    runner = model(device, tmp_path, shape, dtype).runner
    runner.warm_up(shape["vocab_size"])
    assert not runner.forward.tiles.dropped


@triton.jit
def _rounded_down_too_far(largest, KV: tl.constexpr):
    return scale_for(largest * 0.5, KV)


@triton.jit
def _halved(codes, KV: tl.constexpr):
    return to_levels(codes, KV) * 0.5


@pytest.mark.parametrize(
    ("module", "name", "wrong", "what"),
    [(rope, "scale_for", _rounded_down_too_far, "the KV cache"), (attention, "to_levels", _halved, "attend")],
    ids=["store", "load"],
)
def test_the_start_up_check_refuses_wrong_kv(device, tmp_path, monkeypatch, module, name, wrong, what):
    if device.place.type != "cpu":
        pytest.skip("a card keeps the kernels that it has compiled")
    monkeypatch.setattr(module, name, wrong)
    runner = model(device, tmp_path, TINY, "int8")
    with pytest.raises(SetupError, match=f"{what} disagrees with the reference"):
        self_check.check_operations(runner.forward, runner.kernels)
