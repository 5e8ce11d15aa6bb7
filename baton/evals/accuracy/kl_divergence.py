"""How far a quantized model's next-token distributions lie from its original's."""

import math
from dataclasses import dataclass

from baton.errors import SetupError
from baton.evals.accuracy.journal import SampleRecord

_LEAST_REST = 1e-6  # a smaller remainder is lost in the rounding of fp32 log-probabilities


@dataclass(frozen=True)
class KlDivergence:
    mean: float  # in nats
    p99: float
    same_top: float  # the percentage of places where the likeliest token is the same
    tokens: int


def kl_divergence(original: list[SampleRecord], quantized: list[SampleRecord]) -> KlDivergence | None:
    """Returns KL(original || quantized) over the places whose likeliest tokens both have kept, if there are any."""
    places = []
    for one, other in zip(original, quantized, strict=True):
        if one.replies and other.replies and (first := one.replies[-1]).likeliest:
            second, count = other.replies[-1], min(len(first.likeliest), len(other.replies[-1].likeliest))
            if first.tokens[: count + 1] != second.tokens[: count + 1]:
                raise SetupError("the two models cut a text into different tokens, so one is not the other's original")
            places += [pair for pair in zip(first.likeliest, second.likeliest, strict=False) if all(pair)]
    if not places:
        return None
    each = sorted(at_one_place(*pair) for pair in places)
    same = sum(max(p, key=p.__getitem__) == max(q, key=q.__getitem__) for p, q in places)
    return KlDivergence(sum(each) / len(each), each[len(each) * 99 // 100], 100 * same / len(each), len(each))


def at_one_place(p: dict[str, float], q: dict[str, float]) -> float:
    """Returns a lower bound: the tokens that are not in both lists of log-probabilities count as one."""
    shared = [token for token in p if token in q]
    rest_p, rest_q = (max(_LEAST_REST, 1 - sum(math.exp(each[token]) for token in shared)) for each in (p, q))
    return max(
        0.0, sum(math.exp(p[token]) * (p[token] - q[token]) for token in shared) + rest_p * math.log(rest_p / rest_q)
    )
