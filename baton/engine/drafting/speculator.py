"""Grows a step's drafts a token at a time, for as long as the next is likely to save more than it costs."""

from collections.abc import Callable, Hashable
from weakref import WeakSet

from baton.engine.chunk import ScheduledChunk
from baton.engine.constraints import Constraints
from baton.engine.drafting.interface import Draft, Drafter, Guess
from baton.engine.drafting.payoff import AcceptanceRates, PassTimes, SpeedupEstimate
from baton.engine.request_state import RequestState, Sequence
from baton.grammars.interface import GrammarError

_ANY, _FORCED, _LAST_FORCED = "any", "forced", "last forced"
_PRIORS = {_ANY: 0.7, _FORCED: 0.95, _LAST_FORCED: 0.6}  # the last may merge with the text that follows it
_MOST_FORCED_CHARS = 256
_COSTLY_FORCED_CHARS = 2048  # finding so many takes milliseconds, for which the whole batch would wait in every step


class Speculator:
    def __init__(
        self, drafter: Drafter, constraints: Constraints, encode: Callable[[str], list[int]], num_tokens: int
    ) -> None:
        self.drafter = drafter
        self.times: PassTimes | None = None  # of the target. Without them, drafts fill their room
        self.attention_share = 0.0  # of a row's arithmetic, for each token that it attends to
        self._constraints = constraints
        self._encode = encode
        self._num_tokens = num_tokens
        self._odds = AcceptanceRates()
        self._forcing_too_much: WeakSet[RequestState] = WeakSet()

    def draft(self, chunks: list[ScheduledChunk]) -> list[Draft]:
        """Fills each chunk's `draft`."""
        if not (roomy := [chunk for chunk in chunks if chunk.room]):
            return []
        ledger = self._ledger(chunks, roomy)
        if ledger and not ledger.worth([_PRIORS[_FORCED]] * len(roomy)):
            return []
        growing = drafts = [draft for chunk in roomy if (draft := self._begin(chunk))]
        while growing:
            guessed, seconds = self._guess(growing, ledger)
            for draft in guessed:
                draft.chance *= self._odds_of(draft, draft.guesses[-1].kind, draft.guesses[-1].prior)
            if ledger:
                guessed.sort(key=lambda draft: -draft.chance)
                del guessed[ledger.worth([draft.chance for draft in guessed]) :]
                ledger.add([draft.chance for draft in guessed], seconds)
            growing = [draft for draft in guessed if self._extend(draft)]
        return drafts

    def learn(self, drafts: list[Draft]) -> None:
        """From the guesses that came after real tokens alone, whether or not they were given a row."""
        for draft in drafts:
            drawn = draft.chunk.sequence.seen[draft.chunk.end :]
            for guess, token in zip(draft.guesses, drawn, strict=False):
                for kind in (guess.kind,) if guess.kind in _PRIORS else (guess.kind, _ANY):
                    self._odds.note(_in_setting(draft, kind), guess.token == token)
        for kind in {_in_setting(draft, _ANY) for draft in drafts if not draft.guesses}:
            self._odds.fade(kind)

    def _ledger(self, chunks: list[ScheduledChunk], roomy: list[ScheduledChunk]) -> SpeedupEstimate | None:
        if not self.times:
            return None
        context = sum(chunk.end for chunk in roomy) / len(roomy)
        rows, decodes = sum(chunk.end - chunk.start for chunk in chunks), sum(chunk.is_decode for chunk in chunks)
        return SpeedupEstimate(self.times, rows, decodes, self.times.seconds_a_row * self.attention_share * context)

    def _begin(self, chunk: ScheduledChunk) -> Draft | None:
        sequence = chunk.sequence
        try:
            self._constraints.allowed(chunk.req_state, sequence)  # after a handoff, this builds its matcher
        except GrammarError:  # the real draw will report it
            return None
        matcher = sequence.matcher.fork() if sequence.matcher else None
        return Draft(chunk, Sequence([], sequence.choice, seen=list(sequence.seen), matcher=matcher))

    def _guess(self, drafts: list[Draft], ledger: SpeedupEstimate | None) -> tuple[list[Draft], float]:
        """Returns those that have a new guess, and the seconds that it is reckoned to have taken."""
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
        seconds = self.drafter.seconds_for(asked) if ledger and asked else 0.0
        if ledger and seconds:
            asked.sort(key=self._outlook, reverse=True)
            chances = [self._outlook(draft) for draft in asked]
            del asked[ledger.worth(chances, lambda count: self.drafter.seconds_for(asked[:count])) :]
            seconds = self.drafter.seconds_for(asked) if asked else 0.0
        for draft, guess in zip(asked, self.drafter.guess(asked) if asked else (), strict=True):
            if guess and self._may_follow(draft, guess.token):
                draft.guesses.append(guess)
                guessed.append(draft)
        return guessed, seconds

    def _forced_tokens(self, draft: Draft) -> list[int]:
        req_state, matcher = draft.chunk.req_state, draft.line.matcher
        if not matcher or req_state in self._forcing_too_much or not (text := matcher.forced_text()):
            return []
        if len(text) > _COSTLY_FORCED_CHARS:
            self._forcing_too_much.add(req_state)
        return self._encode(text[:_MOST_FORCED_CHARS])

    def _may_follow(self, draft: Draft, token: int) -> bool:
        """A token that ends the answer needs no row after it."""
        req_state = draft.chunk.req_state
        try:
            if token >= self._num_tokens or self._constraints.is_stop_token(req_state, draft.line, token):
                return False
            allowed = self._constraints.allowed(req_state, draft.line)
        except GrammarError:
            return False
        return allowed is None or bool(allowed[token // 32] >> token % 32 & 1)

    def _extend(self, draft: Draft) -> bool:
        """Returns whether it can grow further."""
        token, line = draft.guesses[-1].token, draft.line
        draft.chunk.draft.append(token)
        line.seen.append(token)
        if len(draft.chunk.draft) == draft.chunk.room:
            return False
        try:
            if line.matcher:
                line.matcher.advance(token)
                return bool(line.matcher.allowed().any())
        except GrammarError:
            return False
        return True

    def _outlook(self, draft: Draft) -> float:
        return draft.chance * self._odds_of(draft, _ANY, _PRIORS[_ANY])

    def _odds_of(self, draft: Draft, kind: Hashable, prior: float) -> float:
        return self._odds.of(_in_setting(draft, kind), prior)


def _in_setting(draft: Draft, kind: Hashable) -> Hashable:
    """Sampled and guided requests have odds of their own."""
    req_state = draft.chunk.req_state
    return kind, req_state.request.params.temperature > 0, req_state.grammar is not None
