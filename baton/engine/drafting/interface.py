"""The interface of a drafter. Only the model's thread calls one."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

import torch

from baton.engine.chunk import ScheduledChunk
from baton.engine.request_state import RequestState, Sequence
from baton.kernels.interface import KVCache, SampleResult
from baton.runner.model_runner import Copies

# Draws from a row of logits for each line, as the real draw would.
DrawLike = Callable[[list[tuple[RequestState, Sequence]], torch.Tensor], list[SampleResult]]
_CONFIDENCE_LEVELS = 6


@dataclass(frozen=True, slots=True)
class Guess:
    token: int
    kind: Hashable  # guesses of a kind are right about equally often
    prior: float  # how often, until that has been seen

    @classmethod
    def of(cls, drawn: SampleResult) -> "Guess | None":
        if drawn.token is None or drawn.logprob is None or not drawn.logprob <= 0:
            return None
        level = min(_CONFIDENCE_LEVELS - 1, int(_CONFIDENCE_LEVELS * math.exp(drawn.logprob)))
        return cls(drawn.token, level, (level + 1.5) / (_CONFIDENCE_LEVELS + 1))


@dataclass(eq=False)
class Draft:
    """A chunk's draft while it grows."""

    chunk: ScheduledChunk
    line: Sequence  # a copy of the chunk's sequence that has the draft too. Dropping it rolls its matcher back
    guesses: list[Guess] = field(default_factory=list)  # the draft's, and perhaps one more that was not worth a row
    forced: list[int] = field(default_factory=list)  # tokens of text that the grammar leaves no choice about
    chance: float = 1.0  # that all of it is accepted


class Drafter:
    """What one that has no model need not do is left empty."""

    # KV in blocks that have the numbers of the target's first group. It is copied and handed over with those.
    cache: KVCache | None = None
    identity = ""  # of the weights that made it

    def guess(self, drafts: list[Draft]) -> list[Guess | None]:
        """The next token of each line."""
        raise NotImplementedError

    def seconds_for(self, drafts: list[Draft]) -> float:
        """What `guess` would take."""
        return 0.0

    def warm_up(self, measures: bool) -> None:
        """`measures`: `seconds_for` will be asked."""

    def begin_step(self, copies: Copies) -> None:
        """Before any guess."""

    def follow(self, chunks: list[ScheduledChunk]) -> None:
        """The target has just computed these, and drawn its tokens."""
