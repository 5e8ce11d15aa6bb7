"""The Triton kernels for quantized weights, against the reference and against themselves under other tiles."""

import pytest
import torch

from baton.kernels.gpu import matmul, quantized_matmul
from baton.kernels.gpu.backend import TritonKernels
from baton.kernels.joined import JoinedMatrix
from baton.kernels.reference.backend import ReferenceKernels
from tests.kernels.gpu.devices import CheckedKernels
from tests.kernels.gpu.test_operations import rows
from tests.kernels.test_operations import program
from tests.models.quantized.files import folder_for
from tests.support.in_process import last_logits, load_executor
from tests.support.quantized_matrices import FORMATS, exact_inputs, random_weight
from tests.support.tiny_model import noise, some_tokens


def assert_close_under_every_tile(device, x, pack, activation=None, error=1e-3, tiles=slice(None)):
    def build(kernels):
        matrix = pack(kernels)
        if activation:
            return program(kernels, x, lambda ops, x: ops.activated_linear(x, matrix, activation))
        return program(kernels, x, lambda ops, x: ops.linear(x, matrix))

    run = build(TritonKernels(device, "float16"))
    whole, expected = rows(run, 0, 19), rows(build(ReferenceKernels()), 0, 19)
    assert (whole - expected).norm() < error * expected.norm()
    for tile in (every := matmul.tiles_for(torch.float16))[tiles]:
        run.tiles.dropped = set(every) - {tile}
        assert torch.equal(rows(run, 2, 17), whole[2:]), tile
    return (whole - expected).norm() / expected.norm()


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_dequantizes_to_the_stored_weights(device, name):
    kernels, weight = TritonKernels(device, "float32"), random_weight(FORMATS[name], 9, 600)
    for columns in range(600), range(300, 500):
        table = kernels.pack(weight.columns(columns))
        looked_up = rows(kernels.prepare(lambda ops, table=table: ops.embed(table, 2.0), 9, 9), 0, 9)
        assert torch.equal(looked_up, 2 * weight.dequantized()[:, columns.start : columns.stop])


@pytest.mark.parametrize(
    ("name", "inputs", "outputs", "activation"),
    [("q4_k", 600, 70, None), ("q5_0", 75, 37, "silu"), ("nvfp4", 1152, 17, None), ("fp8", 288, 20, "gelu_tanh")],
)
def test_products_under_every_tile(device, name, inputs, outputs, activation):
    device.has_fp8, height = False, outputs * (2 if activation else 1)
    weight, bias = random_weight(FORMATS[name], height, inputs), noise(height, seed=2)
    x = exact_inputs(19, inputs).half()
    assert_close_under_every_tile(device, x, lambda kernels: kernels.pack(weight, bias), activation)


@pytest.mark.parametrize(("inputs", "activation"), [(288, "silu"), (2048, None)])
def test_fp8_tensor_cores_round_the_inputs_to_their_own_format(device, inputs, activation):
    if device.place.type == "cpu":
        device.has_fp8 = True
    weight = random_weight(FORMATS["fp8"], 34, inputs)
    if not quantized_matmul.uses_fp8_cores(device, TritonKernels(device, "float16").pack(weight), torch.float16):
        pytest.skip("this card has none")
    x = noise(19, inputs).half()
    assert assert_close_under_every_tile(device, x, lambda kernels: kernels.pack(weight), activation, 0.05) > 0.01


def test_columns_that_are_stored_in_another_order(device):
    weight = random_weight(FORMATS["awq"], 33, 384, order=noise(384, seed=5).argsort().int())
    assert_close_under_every_tile(device, noise(19, 384).half(), lambda kernels: kernels.pack(weight), tiles=slice(1))


@pytest.mark.parametrize("activation", [None, "silu"])
def test_projections_of_different_formats_as_one(device, activation):
    weights = [random_weight(FORMATS["q6_k"], 37, 256), noise(37, 256).half() / 16]

    def pack(kernels):
        return JoinedMatrix.of([kernels.pack(weight) for weight in weights])

    assert_close_under_every_tile(device, noise(19, 256).half(), pack, activation, tiles=slice(1))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "error"), [("gguf", 0.03), ("gptq", 0.01), ("fp8_block", 0.15)])
def test_a_model_passes_its_start_up_check_and_is_close_to_the_reference(device, tmp_path, monkeypatch, name, error):
    if device.place.type == "cpu":  # the interpreter would take minutes to try every tile
        device.has_fp8, tiles_for = True, matmul.tiles_for
        monkeypatch.setattr(matmul, "tiles_for", lambda dtype: tiles_for(dtype)[:2])
    folder, tokens = folder_for(name, tmp_path), some_tokens(20)
    kernels = CheckedKernels(device, "float16" if name == "gptq" else "bfloat16")
    runner = load_executor(folder, kernels, max_seq_len=20, max_num_tokens=20, max_batch_size=4)
    runner.warm_up()
    whole, expected = last_logits(runner, tokens).cpu(), last_logits(load_executor(folder, ReferenceKernels()), tokens)
    assert (whole - expected).norm() < error * expected.norm()
    assert torch.equal(last_logits(runner, tokens, chunk=19).cpu(), whole)
