"""Drafts by prompt lookup: finds the latest earlier match of the last tokens, and guesses what followed it."""

from weakref import WeakKeyDictionary

from baton.engine.drafting.interface import Draft, Drafter, Guess
from baton.engine.sampling_batch import CachedSequence

_LONGEST_COUNTED = 12  # tokens of a match; a longer one is no more reliable
_CODE_POINTS = 0x110000


def _as_text(tokens: list[int]) -> str:
    """Returns a character for each token, so that `str.rfind` does the searching."""
    return "".join([chr(token % _CODE_POINTS) for token in tokens])


class NGramDrafter(Drafter):
    def __init__(self, max_ngram_tokens: int) -> None:
        self._most = max_ngram_tokens
        self._texts: WeakKeyDictionary[CachedSequence, str] = WeakKeyDictionary()

    def guess(self, drafts: list[Draft]) -> list[Guess | None]:
        return [self._guess(draft) for draft in drafts]

    def _guess(self, draft: Draft) -> Guess | None:
        sequence, tokens = draft.chunk.sequence, draft.extended.tokens
        text = self._texts.get(sequence, "")
        self._texts[sequence] = text = text + _as_text(sequence.tokens[len(text) :])
        text += _as_text(draft.chunk.draft)
        # A longer match lies no later than a shorter one, so each search goes on from the last.
        after, matched = len(text) - 1, 0
        while matched < min(self._most + len(draft.chunk.draft), len(text) - 1):
            if (found := text.rfind(text[-matched - 1 :], 0, after)) < 0:
                break
            matched += 1
            after = found + matched
        if not matched:
            return None
        while matched < min(_LONGEST_COUNTED, after) and text[after - matched - 1] == text[-matched - 1]:
            matched += 1
        matched = min(matched, _LONGEST_COUNTED)
        return Guess(tokens[after], matched, matched / (matched + 2.5))
