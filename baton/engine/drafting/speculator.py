"""Grows a step's drafts a token at a time, for as long as the next is likely to save more than it costs."""

from collections.abc import Callable, Hashable
from weakref import WeakSet

from baton.engine.constraints import Constraints
from baton.engine.drafting.interface import Draft, Drafter, Guess
from baton.engine.drafting.payoff import AcceptanceRates, PassTimes, SpeedupEstimate
from baton.engine.sampling_batch import CachedRequestState, CachedSequence, RunningChunk
from baton.grammars.interface import GrammarError, is_allowed

_ANY, _FORCED, _LAST_FORCED = "any", "forced", "last forced"
_PRIORS = {_ANY: 0.7, _FORCED: 0.95, _LAST_FORCED: 0.6}  # the last may merge with the text that follows it
_MOST_FORCED_CHARS = 256
_COSTLY_FORCED_CHARS = 2048  # finding this many takes milliseconds, which would hold up every step


class Speculator:
    def __init__(
        self, drafter: Drafter, constraints: Constraints, encode: Callable[[str], list[int]], num_tokens: int
    ) -> None:
        self.drafter = drafter
        self.times: PassTimes | None = None  # the target's; without them, every draft is as long as it may be
        self.attention_share = 0.0  # the share of a row's arithmetic that each attended token adds
        self._constraints = constraints
        self._encode = encode
        self._num_tokens = num_tokens
        self._rates = AcceptanceRates()
        self._forcing_too_much: WeakSet[CachedRequestState] = WeakSet()

    def draft(self, chunks: list[RunningChunk]) -> list[Draft]:
        """Fills each chunk's `draft`."""
        if not (draftable := [chunk for chunk in chunks if chunk.planned.room]):
            return []
        estimate = self._estimate(chunks, draftable)
        if estimate and not estimate.worth([_PRIORS[_FORCED]] * len(draftable)):
            return []
        growing = drafts = [draft for chunk in draftable if (draft := self._begin(chunk))]
        while growing:
            guessed, seconds = self._guess(growing, estimate)
            for draft in guessed:
                draft.chance *= self._rate_of(draft, draft.guesses[-1].kind, draft.guesses[-1].prior)
            if estimate:
                guessed.sort(key=lambda draft: -draft.chance)
                del guessed[estimate.worth([draft.chance for draft in guessed]) :]
                estimate.add([draft.chance for draft in guessed], seconds)
            growing = [draft for draft in guessed if self._extend(draft)]
        return drafts

    def learn(self, drafts: list[Draft]) -> None:
        """Updates the acceptance rates from each guess that followed accepted tokens, even if it was not verified."""
        for draft in drafts:
            drawn = draft.chunk.sequence.tokens[draft.chunk.end :]
            for guess, token in zip(draft.guesses, drawn, strict=False):
                for kind in (guess.kind,) if guess.kind in _PRIORS else (guess.kind, _ANY):
                    self._rates.note(_rate_key(draft, kind), guess.token == token)
        for kind in {_rate_key(draft, _ANY) for draft in drafts if not draft.guesses}:
            self._rates.fade(kind)

    def _estimate(self, chunks: list[RunningChunk], draftable: list[RunningChunk]) -> SpeedupEstimate | None:
        if not self.times:
            return None
        context = sum(chunk.end for chunk in draftable) / len(draftable)
        rows = sum(chunk.end - chunk.start for chunk in chunks)
        decodes = sum(chunk.planned.is_decode for chunk in chunks)
        return SpeedupEstimate(self.times, rows, decodes, self.times.seconds_a_row * self.attention_share * context)

    def _begin(self, chunk: RunningChunk) -> Draft | None:
        sequence = chunk.sequence
        try:
            self._constraints.allowed(chunk.req_state, sequence)  # after a handoff, this builds its matcher
        except GrammarError:  # the sampler will report it
            return None
        matcher = sequence.matcher.fork() if sequence.matcher else None
        return Draft(chunk, CachedSequence(sequence.choice, list(sequence.tokens), matcher))

    def _guess(self, drafts: list[Draft], estimate: SpeedupEstimate | None) -> tuple[list[Draft], float]:
        """Returns the drafts that got a new guess, and an estimate of the seconds that the guessing took."""
        guessed, asked = [], []
        for draft in drafts:
            draft.forced = draft.forced or self._forced_tokens(draft)
            if draft.forced and self._may_follow(draft, token := draft.forced.pop(0)):
                kind = _FORCED if draft.forced else _LAST_FORCED
                draft.guesses.append(Guess(token, kind, _PRIORS[kind]))
                guessed.append(draft)
            else:
                draft.forced = []
                asked.append(draft)
        seconds = self.drafter.seconds_for(asked) if estimate and asked else 0.0
        if estimate and seconds:
            asked.sort(key=self._chance_after_next, reverse=True)
            chances = [self._chance_after_next(draft) for draft in asked]
            del asked[estimate.worth(chances, lambda count: self.drafter.seconds_for(asked[:count])) :]
            seconds = self.drafter.seconds_for(asked) if asked else 0.0
        for draft, guess in zip(asked, self.drafter.guess(asked) if asked else (), strict=True):
            if guess and self._may_follow(draft, guess.token):
                draft.guesses.append(guess)
                guessed.append(draft)
        return guessed, seconds

    def _forced_tokens(self, draft: Draft) -> list[int]:
        req_state, matcher = draft.chunk.req_state, draft.extended.matcher
        if not matcher or req_state in self._forcing_too_much or not (text := matcher.forced_text()):
            return []
        if len(text) > _COSTLY_FORCED_CHARS:
            self._forcing_too_much.add(req_state)
        return self._encode(text[:_MOST_FORCED_CHARS])

    def _may_follow(self, draft: Draft, token: int) -> bool:
        """Returns whether the token may be drafted: the grammar allows it, and it does not end the answer."""
        req_state = draft.chunk.req_state
        try:
            if token >= self._num_tokens or self._constraints.is_stop_token(req_state, draft.extended, token):
                return False
            allowed = self._constraints.allowed(req_state, draft.extended)
        except GrammarError:
            return False
        return allowed is None or is_allowed(allowed, token)

    def _extend(self, draft: Draft) -> bool:
        """Adds the last guess to the draft, and returns whether the draft can grow further."""
        token, extended = draft.guesses[-1].token, draft.extended
        draft.chunk.draft.append(token)
        extended.tokens.append(token)
        if len(draft.chunk.draft) == draft.chunk.planned.room:
            return False
        try:
            if extended.matcher:
                extended.matcher.advance(token)
                return bool(extended.matcher.allowed().any())
        except GrammarError:
            return False
        return True

    def _chance_after_next(self, draft: Draft) -> float:
        return draft.chance * self._rate_of(draft, _ANY, _PRIORS[_ANY])

    def _rate_of(self, draft: Draft, kind: Hashable, prior: float) -> float:
        return self._rates.of(_rate_key(draft, kind), prior)


def _rate_key(draft: Draft, kind: Hashable) -> Hashable:
    """Returns the key of an acceptance rate. Sampled and guided requests have rates of their own."""
    req_state = draft.chunk.req_state
    return kind, req_state.request.params.temperature > 0, req_state.grammar is not None
