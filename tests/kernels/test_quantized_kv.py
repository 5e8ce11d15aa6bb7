"""8-bit KV: its definition, and the CPU's kernels against the reference and against themselves in other shapes."""

import pytest
import torch

from baton.kernels.cpu.backend import CpuKernels
from baton.kernels.quantized_kv import dequantize, quantize
from baton.kv_cache.layout import QUANTIZED_KV_DTYPES
from tests.kernels import quantized_kv_cases as cases
from tests.support.tiny_model import noise

pytestmark = pytest.mark.parametrize("dtype", QUANTIZED_KV_DTYPES)


def test_a_vector_of_any_size_comes_back_within_half_a_step(dtype):
    vectors = noise(70, 64) * torch.logspace(-25, 38, 70)[:, None]
    codes, scales = quantize(vectors, dtype)
    step = vectors.abs().amax(1, True) / 126 if dtype == "int8" else vectors.abs() / 8 + scales[:, None] / 512
    assert ((dequantize(codes, scales, dtype) - vectors).abs() <= step / 2).all()


def test_zeros_stay_zeros_and_what_is_not_finite_stays_so(dtype):
    vectors = torch.tensor([[0.0, 0.0], [1.0, torch.inf], [torch.nan, 1.0]])
    back = dequantize(*quantize(vectors, dtype), dtype)
    assert back[0].tolist() == [0, 0] and back[1:].isnan().all()


def test_hard_vectors_get_the_defined_codes(dtype):
    cases.assert_hard_vectors_get_the_defined_codes(CpuKernels(1), dtype)


@pytest.mark.parametrize("name", cases.CASES)
def test_attention_is_like_the_reference_and_the_same_in_any_shape(dtype, name):
    case = cases.CASES[name]
    whole = cases.assert_like_the_reference(CpuKernels(1), case, dtype, 2e-5)
    for chunk, tokens_per_block, threads in [
        (1, 16, 1),
        (1, 32, 1),
        (1, 128, 2),
        (2, 32, 1),
        (45, 64, 2),
        (127, 16, 2),
    ]:
        ends = range(chunk, cases.ROWS, chunk)
        assert torch.equal(cases.in_chunks(CpuKernels(threads), case, dtype, tokens_per_block, ends), whole), chunk
