"""Scores, and the two verdicts on them: exact against the baseline, and statistical against a reference."""

import math
from dataclasses import dataclass
from itertools import zip_longest
from typing import Literal

from baton.evals.accuracy.evaluator import Completion
from baton.evals.accuracy.journal import SampleRecord
from baton.evals.accuracy.kl_divergence import KlDivergence
from baton.evals.accuracy.samples import Task

_Z_TWO_SIDED, _Z_ONE_SIDED = 1.96, 1.645  # both at 95%
_SIGMA = 50  # the most that a score of 0 or 100 a sample can have
_LARGEST_EXPONENT = 700
_PERPLEXITY_UNITS = {"perplexity": "tokens", "word_perplexity": "words"}

Require = Literal["auto", "exact", "statistical"]


@dataclass(frozen=True)
class Score:
    value: float
    samples: int
    low: float | None  # of the 95% interval
    high: float | None


@dataclass(frozen=True)
class Divergence:
    sample: str
    request: int  # a sample may take several
    position: int | None  # among the reply's tokens
    expected: str
    got: str


@dataclass(frozen=True)
class Exact:
    identical: int
    first_divergence: Divergence | None
    is_required: bool


@dataclass(frozen=True)
class Statistical:
    reference: float
    threshold: float | None
    passed: bool
    weakness: str | None  # why a pass says little


@dataclass(frozen=True)
class Verdict:
    target: str
    task: str
    model: str
    samples: int
    failed: int
    first_failure: str | None
    scores: dict[str, Score]  # the first is the one that is tested
    exact: Exact | None
    statistical: Statistical | None
    is_quantized: bool = False  # its baseline is the original model, from which it is bound to differ
    kl_divergence: KlDivergence | None = None  # from the original model

    @property
    def passed(self) -> bool:
        is_different = self.exact and self.exact.is_required and self.exact.identical < self.samples
        return not (self.failed or is_different or (self.statistical and not self.statistical.passed))


def judge(
    task: Task,
    records: list[SampleRecord],
    baseline: list[SampleRecord] | None,
    reference: float | None,
    require: Require,
) -> Verdict:
    """One target's verdict on a task. The baseline has no `baseline`, and `reference` defaults to its score."""
    metric, failures = task.metrics[0], [record for record in records if record.error]
    scores = {name: found for name in task.metrics if (found := score(name, records))}
    if reference is None and baseline and (expected := score(metric, baseline)):
        reference = expected.value
    exact = None
    if baseline:
        divergences = [each for each in map(_divergence, baseline, records) if each]
        is_promised = bool(numerics_ids(baseline) & numerics_ids(records))
        is_required = require == "exact" or (require == "auto" and is_promised)
        exact = Exact(len(records) - len(divergences), next(iter(divergences), None), is_required)
    return Verdict(
        records[0].target,
        task.name,
        records[0].model,
        len(records),
        len(failures),
        f"sample {failures[0].sample}: {failures[0].error}" if failures else None,
        scores,
        exact,
        _test(task, scores[metric], reference) if reference is not None and metric in scores else None,
    )


def score(metric: str, records: list[SampleRecord]) -> Score | None:
    """A metric's score, over the samples that were answered and have its mark."""
    if unit := _PERPLEXITY_UNITS.get(metric):
        return _perplexity([(each.marks["loss"], each.marks[unit]) for each in records if each.marks])
    marks = [record.marks[metric] for record in records if metric in record.marks]
    if not (count := len(marks)):
        return None
    # Wilson's interval, which stays sound at scores near 0 and 100.
    share, z = sum(marks) / count, _Z_TWO_SIDED
    middle = (share + z * z / (2 * count)) / (1 + z * z / count)
    reach = z * math.sqrt(share * (1 - share) / count + (z / (2 * count)) ** 2) / (1 + z * z / count)
    return Score(100 * share, count, 100 * max(0.0, min(share, middle - reach)), 100 * min(1.0, middle + reach))


def _perplexity(documents: list[tuple[float, float]]) -> Score | None:
    """Perplexity from each document's loss and size. The interval is that of a ratio of sums over documents."""
    if not (count := len(documents)):
        return None
    size = sum(each for _, each in documents)
    mean = sum(loss for loss, _ in documents) / size
    if count == 1:
        return Score(_exp(mean), 1, None, None)
    error = math.sqrt(count / (count - 1) * sum((loss - mean * each) ** 2 for loss, each in documents)) / size
    return Score(_exp(mean), count, _exp(mean - _Z_TWO_SIDED * error), _exp(mean + _Z_TWO_SIDED * error))


def _exp(exponent: float) -> float:
    return math.exp(min(exponent, _LARGEST_EXPONENT))


def _test(task: Task, found: Score, reference: float) -> Statistical:
    if task.metrics[0] in _PERPLEXITY_UNITS:
        if found.high is None:
            return Statistical(reference, None, True, "cannot fail")
        threshold = reference * (found.high / found.value) ** (_Z_ONE_SIDED * math.sqrt(2) / _Z_TWO_SIDED)
        return Statistical(reference, threshold, found.value <= threshold, None)
    threshold = reference - _Z_ONE_SIDED * _SIGMA * math.sqrt(2 / found.samples)
    weakness = "cannot fail" if threshold <= 0 else "a guess would pass" if threshold <= task.chance else None
    return Statistical(reference, threshold, found.value >= threshold, weakness)


def numerics_ids(records: list[SampleRecord]) -> set[str]:
    return {reply.fingerprint for record in records for reply in record.replies if reply.fingerprint}


def _divergence(expected: SampleRecord, got: SampleRecord) -> Divergence | None:
    if expected.error or got.error:
        outcomes = ("a failure" if each.error else "an answer" for each in (expected, got))
        return Divergence(got.sample, 0, None, *outcomes)
    nothing = Completion([], [])
    for request, pair in enumerate(zip_longest(expected.replies, got.replies, fillvalue=nothing)):
        if not all(map(_has_logprobs, pair)):  # equal texts alone would prove too little
            told = ("log-probabilities" if _has_logprobs(reply) else "no log-probabilities" for reply in pair)
            return Divergence(got.sample, request, None, *told)
        with_ids = all(reply.token_ids for reply in pair)
        for position, (one, other) in enumerate(zip_longest(*(_steps(reply, with_ids) for reply in pair))):
            if one != other:
                return Divergence(got.sample, request, position, one or "the end", other or "the end")
        if pair[0].text != pair[1].text:
            return Divergence(got.sample, request, None, *(f"the text {reply.text[-60:]!r}" for reply in pair))
    if expected.marks != got.marks:  # a letter is chosen from log-probabilities that no reply keeps
        return Divergence(got.sample, 0, None, *(f"the marks {each.marks}" for each in (expected, got)))
    return None


def _has_logprobs(reply: Completion) -> bool:
    return any(logprob is not None for logprob in reply.logprobs)


def _steps(reply: Completion, with_ids: bool) -> list[str]:
    """Each token of a reply as text, with its log-probability's repr, which keeps all the bits."""
    ids = [f" (id {each})" for each in reply.token_ids] if with_ids else []
    ids = [""] * (len(reply.tokens) - len(ids)) + ids
    return [f"{token!r}{id_} at {logprob!r}" for token, id_, logprob in zip_longest(reply.tokens, ids, reply.logprobs)]
