import numpy as np
import pytest
import torch

from baton.kernels.gpu import draws as drawing
from baton.kernels.interface import Penalties, SampleSpec
from baton.kernels.noise import noise_key
from baton.kernels.reference.backend import ReferenceKernels
from tests.kernels.gpu.devices import CheckedKernels
from tests.kernels.test_sampling import assert_equal_to_the_reference, mask
from tests.support.tiny_model import noise


@pytest.fixture
def kernels(device):
    return CheckedKernels(device, "float32")


@pytest.mark.parametrize("count", [12, pytest.param(40, marks=pytest.mark.slow)])
def test_tokens_and_logprobs_equal_the_reference(kernels, count, monkeypatch):
    monkeypatch.setattr(drawing, "_CHUNK", 512)  # three chunks
    assert_equal_to_the_reference(kernels, count, alone=[3])


@pytest.mark.parametrize(
    ("logits", "options", "possible"),
    [
        ([0.0, 1.0, 1.0, 1.0], {"temperature": 0}, {1}),
        ([1.0] * 4, {"top_p": 0.5}, {0, 1}),
        ([0.0, 1.0, 3.0, 2.0], {"temperature": 5e-324, "top_p": 0.9, "allowed": mask([0, 3], 4)}, {3}),
        ([0.0, 9.0, 3.0, 2.0], {"temperature": 1e308, "allowed": mask([0, 3], 4)}, {0, 3}),
        ([1.0, 2.0, 3.0, 4.0], {"allowed": mask([], 4)}, {None}),
        ([float("nan")] * 4, {"temperature": 0}, {None}),
        ([0.0, float("inf"), 0.0, 0.0], {}, {None}),
        ([-0.0, 0.0, -1.0, float("nan")], {"temperature": 0}, {0}),
    ],
)
def test_ties_and_extremes(kernels, logits, options, possible):
    count = 1 if len(possible) == 1 else 5
    draws = [SampleSpec(0, **{"temperature": 1.0, **options}, noise_key=noise_key(seed, 0, 0)) for seed in range(count)]
    row = kernels.place(torch.tensor([[*logits, 99.0]]))  # the last is padding
    assert {drawn.token for drawn in kernels.sample(row, draws, 4)} == possible


def test_penalties_have_the_bits_of_the_cpu(kernels):
    logits, ids = noise(3, 2000) * 9, np.arange(2000)
    logits[:, 5], logits[:, 6] = -0.0, -torch.inf
    amounts, none = noise(2000, seed=1).numpy(), ids[:0]
    by_row = {
        0: Penalties(ids[::2], np.float32(1.3), ids[:700], amounts[:700], np.float32(-0.2), ids[9::7], amounts[9::7]),
        2: Penalties(none, np.float32(1), none, amounts[:0], np.float32(0), ids[1:2], amounts[:1]),
    }
    ours = kernels.place(logits.clone())
    kernels.penalize(ours, by_row)
    kernels.penalize(ours, {1: Penalties(none, np.float32(1), none, amounts[:0], np.float32(1), none, amounts[:0])})
    ReferenceKernels().penalize(logits, by_row)
    assert torch.equal(ours.cpu().view(torch.int32), logits.view(torch.int32))
