"""The interface of a drafter, which proposes tokens for the target to verify. Only the model thread calls it."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

import torch

from baton.engine.sampling_batch import CachedRequestState, CachedSequence, RunningChunk
from baton.kernels.interface import KVCache, SampleResult
from baton.runner.model_runner import Copies

# Samples from one row of logits for each sequence, with the settings and noise that the target will use.
SampleFunction = Callable[[list[tuple[CachedRequestState, CachedSequence]], torch.Tensor], list[SampleResult]]
_CONFIDENCE_LEVELS = 6


@dataclass(frozen=True, slots=True)
class Guess:
    token: int
    kind: Hashable  # guesses of one kind share an acceptance rate
    prior: float  # the acceptance rate to assume until one is measured


@dataclass(eq=False)
class Draft:
    """The draft tokens of one scheduled chunk, while they are being proposed."""

    chunk: RunningChunk
    extended: CachedSequence  # a copy of the chunk's sequence and matcher, with the draft tokens added
    guesses: list[Guess] = field(default_factory=list)  # one for each draft token, and perhaps a last that was cut
    forced: list[int] = field(default_factory=list)  # tokens of text that the grammar leaves no choice about
    chance: float = 1.0  # the probability that every draft token is accepted


class Drafter:
    """Proposes draft tokens. A drafter with no model of its own needs only `guess`."""

    # KV in blocks that have the numbers of the target's first group. It is copied and handed over with those.
    cache: KVCache | None = None
    identity = ""  # a hash of the weights that computed `cache`

    def guess(self, drafts: list[Draft]) -> list[Guess | None]:
        """Returns a guess at the next token of each draft, or None where there is none."""
        raise NotImplementedError

    def seconds_for(self, drafts: list[Draft]) -> float:
        """Returns an estimate of the time that `guess` would take."""
        return 0.0

    def warm_up(self, measures: bool) -> None:
        """Gives each of its passes to `Kernels.warm_up` and, if `measures`, times them for `seconds_for`."""

    def begin_step(self, copies: Copies) -> None:
        """Begins a step, in which the target copies these blocks."""

    def follow(self, chunks: list[RunningChunk]) -> None:
        """Catches up with the chunks that the target has just computed and sampled."""


def sample_guesses(sample: SampleFunction, drafts: list[Draft], logits: torch.Tensor) -> dict[Draft, Guess]:
    """Samples a guess for each draft from its row of a model's logits. A guess's kind is the model's confidence."""
    guesses, results = {}, sample([(draft.chunk.req_state, draft.extended) for draft in drafts], logits)
    for draft, result in zip(drafts, results, strict=True):
        if result.token is not None and result.logprob is not None and result.logprob <= 0:
            level = min(_CONFIDENCE_LEVELS - 1, int(_CONFIDENCE_LEVELS * math.exp(result.logprob)))
            guesses[draft] = Guess(result.token, level, (level + 1.5) / (_CONFIDENCE_LEVELS + 1))
    return guesses
