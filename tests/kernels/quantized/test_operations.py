"""The CPU's operations on quantized weights, against the reference and against themselves in other batches."""

import pytest
import torch

from baton.kernels.cpu.backend import CpuKernels
from baton.kernels.joined import JoinedMatrix
from baton.kernels.quantized import BLOCK
from baton.kernels.reference.backend import ReferenceKernels
from tests.kernels.test_operations import ROWS, assert_close_and_invariant, program, rows
from tests.support.quantized_matrices import FORMATS, exact_inputs, random_weight
from tests.support.tiny_model import noise


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(("inputs", "outputs", "activation"), [(32, 1, None), (600, 130, None), (256, 37, "silu")])
def test_linear_plain_and_gated(name, inputs, outputs, activation):
    x, height = exact_inputs(ROWS, inputs), outputs * (2 if activation else 1)
    weight, bias = random_weight(FORMATS[name], height, inputs), noise(height, seed=2)

    def build(kernels):
        if activation:
            matrix = kernels.pack_gated(weight, bias)
            return program(kernels, x, lambda ops, x: ops.activated_linear(x, matrix, activation))
        matrix = kernels.pack(weight, bias)
        return program(kernels, x, lambda ops, x: ops.linear(x, matrix, residual=ops.linear(x, matrix)))

    assert_close_and_invariant(build, 1e-4)


def product(kernels, x, weight):
    matrix = kernels.pack(weight)
    return rows(program(kernels, x, lambda ops, x: ops.linear(x, matrix)), 0, len(x))


def test_an_outlier_coarsens_only_the_inputs_of_its_own_block():
    x, weight = noise(9, 256), random_weight(FORMATS["q4_0"], 64, 256)
    x[:, 7] = 300
    steps = x.view(9, -1, BLOCK).abs().amax(2, keepdim=True) / 127
    rounded = ((x.view(9, -1, BLOCK) / steps).round() * steps).flatten(1)
    torch.testing.assert_close(
        product(CpuKernels(1), x, weight), rounded @ weight.dequantized().T, atol=1e-4, rtol=1e-5
    )


@pytest.mark.parametrize("name", ["q8_0", "q4_k", "fp8"])
def test_a_row_that_is_not_a_number_spoils_its_own_outputs_and_no_others(name):
    x, weight = noise(7, 64), random_weight(FORMATS[name], 20, 64)
    x[0], x[1], x[2, 40], x[3, 3] = 0, 1e-44, torch.nan, torch.inf
    outputs = product(CpuKernels(1), x, weight)
    assert outputs.isfinite().any(1).tolist() == outputs.isfinite().all(1).tolist() == [1, 1, 0, 0, 1, 1, 1]
    assert outputs[:2].abs().max() < 1e-30


def test_columns_that_are_stored_in_another_order():
    x, order = exact_inputs(ROWS, 384), noise(384, seed=5).argsort().int()
    weight = random_weight(FORMATS["awq"], 33, 384, order=order)
    expected = x @ random_weight(FORMATS["awq"], 33, 384).dequantized().T
    for kernels in CpuKernels(2), ReferenceKernels():
        torch.testing.assert_close(product(kernels, x[:, order.argsort()], weight), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("activation", [None, "silu"])
def test_projections_of_different_formats_as_one(activation):
    x, weights = exact_inputs(ROWS, 256), [random_weight(FORMATS["q4_k"], 37, 256), noise(37, 256).half() / 16]

    def build(kernels):
        matrix = JoinedMatrix.of([kernels.pack(weight) for weight in weights])
        if activation:
            return program(kernels, x, lambda ops, x: ops.activated_linear(x, matrix, activation))
        return program(kernels, x, lambda ops, x: ops.linear(x, matrix))

    assert_close_and_invariant(build, 2e-3)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("columns", [range(600), range(300, 500)], ids=["whole", "a rank's columns"])
def test_an_embedding_is_the_stored_row(name, columns):
    kernels, weight = CpuKernels(1), random_weight(FORMATS[name], 70, 600)
    table = kernels.pack(weight.columns(columns))
    looked_up = rows(kernels.prepare(lambda ops: ops.embed(table, 2.0), 70, 70), 0, 70)
    assert torch.equal(looked_up, 2 * weight.dequantized()[:, columns.start : columns.stop])
