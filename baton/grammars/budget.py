"""Closes a reply's reasoning once it has used its budget of tokens."""

import codecs
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from baton.grammars.interface import Matcher, as_bitmask, is_allowed
from baton.protocol.request import ThinkingBudget


class Spellings:
    """A vocabulary, indexed for writing a given text."""

    def __init__(self, token_bytes: Sequence[bytes]) -> None:
        self.token_bytes = token_bytes
        self._ids = {text: token for token, text in enumerate(token_bytes)}
        self.rest_of_character = as_bitmask([*(all(0x80 <= b < 0xC0 for b in text) for text in token_bytes), False])

    def starts_of(self, text: bytes) -> list[int]:
        """Returns the tokens that `text` begins with, longest first."""
        return [self._ids[text[:end]] for end in range(len(text), 0, -1) if text[:end] in self._ids]


@dataclass(eq=False)
class BudgetedMatcher:
    """Follows a grammar, and forces the reasoning's end mark. It reads text, so any spelling of a mark counts."""

    inner: Matcher
    budget: ThinkingBudget
    spellings: Spellings
    tokens: int = 0
    has_begun: bool = False
    is_over: bool = False  # the reasoning has ended, or the reply began without any
    tail: bytes = b""  # the last text, as far as it may be part of a mark

    @property
    def _is_closing(self) -> bool:
        return (self.has_begun or not self.budget.begin) and not self.is_over and self.tokens >= self.budget.tokens

    def allowed(self) -> np.ndarray:
        mask = self.inner.allowed()
        if not self._is_closing:
            return mask
        (decoder := codecs.getincrementaldecoder("utf-8")("ignore")).decode(self.tail)
        if decoder.getstate()[0] and (finishing := mask & self.spellings.rest_of_character).any():
            return finishing
        end = self.budget.end.encode()
        written = next(length for length in reversed(range(len(end))) if self.tail.endswith(end[:length]))
        for token in self.spellings.starts_of(end[written:]):
            if is_allowed(mask, token):
                only = np.zeros(len(mask), np.uint32)
                only[token // 32] = 1 << token % 32
                return only.view(np.int32)
        return mask

    def advance(self, token: int) -> None:
        self.inner.advance(token)
        self.tokens += 1
        if self.is_over:
            return
        self.tail += self.spellings.token_bytes[token]
        if not self.has_begun:
            text, begin = self.tail.lstrip(), self.budget.begin.encode()
            self.has_begun = text.startswith(begin)
            self.is_over = not (self.has_begun or begin.startswith(text))
            self.tail = text.removeprefix(begin)
        if self.has_begun:
            end = self.budget.end.encode()
            self.is_over, self.tail = end in self.tail, self.tail[-len(end) :]

    def is_complete(self) -> bool:
        return not self._is_closing and self.inner.is_complete()

    def forced_text(self) -> str:
        return self.inner.forced_text()

    def fork(self) -> "BudgetedMatcher":
        return replace(self, inner=self.inner.fork())
