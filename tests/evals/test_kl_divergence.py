import pytest

from baton.evals.accuracy.kl_divergence import at_one_place
from tests.support.tiny_model import noise


def likeliest(logprobs, count):
    return {str(token): float(logprobs[token]) for token in logprobs.topk(count).indices.tolist()}


def test_it_is_exact_with_every_token_and_a_lower_bound_with_fewer():
    p, q = ((6 * noise(50) + noise(50, seed=seed)).double().log_softmax(0) for seed in (1, 2))
    exact = float((p.exp() * (p - q)).sum())
    few, more, every = (at_one_place(likeliest(p, count), likeliest(q, count)) for count in (3, 20, 50))
    assert 0 < few < more < every == pytest.approx(exact)
    assert at_one_place(likeliest(p, 20), likeliest(p, 20)) == 0
