"""BERT and T5 on the Triton back end."""

import pytest
import torch

from baton.gpu_check.engines import Driven, load, settings_for
from baton.kernels.noise import some_tokens
from baton.kernels.reference.backend import ReferenceKernels
from baton.protocol.request import PoolingParams, Request, Sampling
from tests.kernels.gpu.devices import CheckedKernels
from tests.support.encoder_shapes import TINY_BERT, TINY_SCORER, TINY_T5

LIMITS = {"num_blocks": 16, "max_seq_len": 48, "max_batch_size": 4, "max_num_tokens": 80}


def request_for(shape, count):
    tokens, name = some_tokens(count, shape["vocab_size"], count), str(count)
    if shape is TINY_T5:
        return Request(name, [*tokens, 0], Sampling(3, ignore_eos=True, generation_logits=True), source_tokens=count)
    return Request(name, tokens, Sampling(1), source_tokens=count, encoding=PoolingParams(count // 2))


def answers(engine, requests):
    joined = {name: b"".join(token.logits for token in each) for name, each in engine.generate(requests).items()}
    return {name: torch.frombuffer(bytearray(data), dtype=torch.float32) for name, data in joined.items()}


@pytest.mark.parametrize(
    ("shape", "dtype", "tolerance", "checks_itself"),
    [
        (TINY_BERT, "bfloat16", 0.02, False),
        (TINY_T5, "float32", 1e-4, False),
        pytest.param(TINY_SCORER, "float32", 1e-4, True, marks=pytest.mark.slow),
        pytest.param(TINY_T5, "bfloat16", 0.05, True, marks=pytest.mark.slow),
    ],
)
def test_close_to_the_reference_and_the_same_in_any_batch(device, tmp_path, shape, dtype, tolerance, checks_itself):
    settings, requests = settings_for(tmp_path, shape, dtype, **LIMITS), [request_for(shape, n) for n in (3, 35)]
    runner = load(settings, CheckedKernels(device, dtype, (2,) * checks_itself), device.place)
    if checks_itself:
        runner.warm_up()
    together = answers(Driven(settings, runner), requests)
    expected = answers(Driven(settings, load(settings, ReferenceKernels(device.place), device.place)), requests)
    alone = answers(Driven(settings, runner, max_batch_size=1), requests)
    for name, ours in together.items():
        assert (ours - expected[name]).norm() < tolerance * expected[name].norm()
        assert torch.equal(ours, alone[name])
