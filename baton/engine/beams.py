"""Beam search, with the rules of `transformers` when `early_stopping` is false. No KV is touched here."""

from dataclasses import dataclass, replace
from decimal import Context, Decimal

from baton.protocol.request import BeamStep, Sampling, Token


@dataclass(frozen=True, slots=True, eq=False)
class Beam:
    score: float = 0.0  # the sum of its log-probabilities
    token: Token | None = None
    before: "Beam | None" = None


class BeamSearch:
    def __init__(self, params: Sampling) -> None:
        self._params = params
        self._running = [Beam()]
        self._finished: list[tuple[float, Beam]] = []  # best first, by score over a power of length
        self._steps: dict[int, BeamStep] = {}
        self._length = 0

    def forget_steps(self) -> None:
        self._steps.clear()

    def add(self, beam: int, step: BeamStep) -> list[tuple[int, int]] | None:
        """Returns None until every beam has had its step, and then each new beam's (parent, token); none at the end."""
        self._steps[beam] = step
        if len(self._steps) < len(self._running):
            return None
        options = [
            (parent, Beam(path.score + gain, token, path), token)
            for parent, path in enumerate(self._running)
            for token, gain in self._steps.pop(parent).options
        ]
        options.sort(key=lambda option: -option[1].score)  # ties keep the order of beams, then of options
        width = self._params.beam_width
        self._length += 1
        # In software, since the last bit of a library's `pow` differs between machines.
        divisor = float(Context(prec=30).power(self._length, Decimal(self._params.length_penalty)))
        self._finished += [(path.score / divisor, path) for _, path, token in options[:width] if token.finish_reason]
        self._finished = sorted(self._finished, key=lambda entry: -entry[0])[:width]
        going_on = [option for option in options if not option[2].finish_reason][:width]
        self._running = [path for _, path, _ in going_on]
        if going_on and len(self._finished) == width and self._running[0].score / divisor <= self._finished[-1][0]:
            return []
        return [(parent, token.id) for parent, _, token in going_on]

    def best(self) -> list[list[Token]]:
        """Returns up to `n` answers, best first, each token with its choice."""
        answers = []
        for choice, (_, path) in enumerate(self._finished[: self._params.n]):
            tokens = []
            while path.token and path.before:
                tokens.append(replace(path.token, choice=choice))
                path = path.before
            answers.append(tokens[::-1])
        return answers
