import random

import numpy as np
import pytest
import torch

from baton.kernels.cpu.backend import CpuKernels
from baton.kernels.interface import SampleSpec
from baton.kernels.noise import noise_key
from baton.kernels.reference.backend import ReferenceKernels
from tests.support.tiny_model import noise


@pytest.fixture(scope="module")
def kernels():
    return CpuKernels(2)


def mask(allowed, size):
    bits = np.zeros(size + -size % 32, bool)
    bits[list(allowed)] = True
    return np.packbits(bits, bitorder="little").view(np.int32)


def draw_many(kernels, logits, count=2000, num_tokens=None, temperature=1.0, top_k=0, top_p=1.0, allowed=None):
    draws = [SampleSpec(0, temperature, top_k, top_p, noise_key(seed, 0, 0), None, allowed) for seed in range(count)]
    rows = torch.as_tensor(logits, dtype=torch.float32)[None]
    return [drawn.token for drawn in kernels.sample(rows, draws, num_tokens or len(logits))]


def assert_equal_to_the_reference(kernels, count, alone):
    """Draws from `count` rows with random parameters. The rows in `alone` must give the same by themselves."""
    rng, logits = random.Random(count), noise(count, 1203) * 8
    logits[::3] = logits[::3].round()  # many ties
    logits = kernels.place(logits)
    processed = kernels.copy_rows(logits, range(count)).add_(kernels.place(noise(count, 1203, seed=1)))
    processed[:, ::7] = -torch.inf
    draws = [
        SampleSpec(
            row,
            rng.choice([0, 0.3, 1, 5]),
            rng.choice([0, 1, 7, 400, 5000]),
            rng.choice([1, 1, 0, 0.31, 0.93]),
            rng.getrandbits(64),
            rng.choice([None, 0, 5]),
            rng.choice([None, mask(rng.sample(range(1190), rng.choice([1, 300])), 1190)]),
            rng.choice([None, processed[row]]),
            min_p=rng.choice([0, 0, 0.05, 1]),
            lists_candidates=rng.random() < 0.3,
        )
        if row % 10
        else SampleSpec(row, logprobs=2, given=rng.randrange(1203))
        for row in range(len(logits))
    ]
    together = kernels.sample(logits, draws, 1190)
    for ours, theirs in zip(together, ReferenceKernels().sample(logits, draws, 1190), strict=True):
        assert ours.token == theirs.token
        assert ours.logprob == pytest.approx(theirs.logprob, abs=1e-5)
        assert [token for token, _ in ours.top_logprobs] == [token for token, _ in theirs.top_logprobs]
        assert dict(ours.top_logprobs) == pytest.approx(dict(theirs.top_logprobs), abs=1e-5)
    for row in alone:
        assert kernels.sample(logits, [draws[row]], 1190) == [together[row]]


def test_tokens_and_logprobs_equal_the_reference(kernels):
    assert_equal_to_the_reference(kernels, 300, alone=range(300))


def test_tokens_come_with_their_probabilities(kernels):
    logits, count = noise(20) * 2, 40000
    seen = np.bincount(draw_many(kernels, logits, count, temperature=0.7), minlength=20)
    expected = torch.softmax(logits / 0.7, 0).numpy() * count
    assert ((seen - expected) ** 2 / expected).sum() < 43.8  # chi-squared with 19 degrees of freedom, p = 0.001


def test_ties_go_to_the_lower_id(kernels):
    flat = [0.0, 1.0, 1.0, 1.0, 1.0]
    assert set(draw_many(kernels, flat, temperature=0)) == {1}
    assert set(draw_many(kernels, flat, top_k=2)) == {1, 2}
    assert set(draw_many(kernels, [1.0] * 4, top_p=0.5)) == {0, 1}
    assert set(draw_many(kernels, [-0.0, 0.0], top_k=1)) == {0}


def test_top_p_applies_to_what_top_k_left(kernels):
    logits = np.log([0.4, 0.3, 0.2, 0.1])
    assert set(draw_many(kernels, logits, top_p=0.55)) == {0, 1}
    assert set(draw_many(kernels, logits, top_k=2, top_p=0.55)) == {0}


def test_padding_is_never_drawn(kernels):
    for temperature in (0, 1):
        assert set(draw_many(kernels, [0.0, 0.0, 99.0], num_tokens=2, temperature=temperature)) <= {0, 1}


def test_extreme_temperatures_keep_to_the_mask(kernels):
    logits, allowed = [1.0, 9.0, 3.0, 2.0], mask([0, 2, 3], 4)
    assert set(draw_many(kernels, logits, temperature=5e-324, top_p=0.9, allowed=allowed)) == {2}
    assert set(draw_many(kernels, logits, temperature=1e308, allowed=allowed)) == {0, 2, 3}
    assert set(draw_many(kernels, logits, temperature=1e308, top_k=2, allowed=allowed)) == {2, 3}


def test_nothing_is_drawn_from_nothing(kernels):
    assert draw_many(kernels, [1.0, 2.0], 1, allowed=mask([], 2)) == [None]
    assert draw_many(kernels, [float("nan")] * 40, 1, temperature=0) == [None]
    assert draw_many(kernels, [0.0, float("inf")], 1) == [None]


def test_every_part_of_the_key_changes_the_noise():
    keys = [noise_key(seed, choice, position) for seed in (-1, 0, 1, 2) for choice in range(4) for position in range(4)]
    assert len(set(keys)) == len(keys)
