"""The interface of a grammar back end.

Every grammar is a tree in xgrammar's structural-tag format, built with `tree.py`. A back end compiles the tree.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from baton.grammars.tree import Node

MAX_WHITESPACE_RUN = 32  # between JSON tokens; unbounded, a model that favours newlines never closes its object
UNSPELLABLE = "no text that the model's tokens can spell satisfies the grammar"


class GrammarError(Exception):
    """A grammar cannot be compiled or followed. `tool` names the tool whose schema is at fault, if there is one."""

    def __init__(self, message: str, tool: str | None = None) -> None:
        super().__init__(message)
        self.tool = tool


class Matcher(Protocol):
    """One sequence's position in a grammar. Matchers are never sent: each worker rebuilds one from the tokens."""

    def allowed(self) -> np.ndarray:
        """Return an int32 bitmask with bit i set if token i may come next as text. The caller adds stop tokens."""

    def advance(self, token: int) -> None: ...

    def is_complete(self) -> bool:
        """Return whether the text so far is a whole sentence of the grammar."""

    def forced_text(self) -> str:
        """Return text that every continuation starts with. Call this on a fork: a back end may advance to find it."""

    def fork(self) -> "Matcher":
        """Return an independent copy of this matcher."""


@dataclass(frozen=True)
class Grammar:
    """A compiled grammar, which all the sequences that use it share."""

    start: Matcher  # only ever forked, never advanced

    def matcher(self, generated: Sequence[int]) -> Matcher:
        """Return a new matcher, advanced over the tokens so far: one after a handoff, many after a failover."""
        matcher = self.start.fork()
        for token in generated:
            matcher.advance(token)
        return matcher


class GrammarBackend(Protocol):
    """A grammar library, built from each token's bytes. A token with no bytes is never allowed."""

    def compile(self, tree: Node) -> Matcher:
        """Return a matcher at the grammar's start. Compiling may take seconds, with the GIL released.

        Raise GrammarError for anything that would not be enforced in full, unless its schema node has `lenient` set.
        """


def whole_characters(data: bytes) -> str:
    """Decode UTF-8 up to its first incomplete character."""
    return data.decode(errors="replace").partition("\ufffd")[0]


def is_allowed(mask: np.ndarray, token: int) -> bool:
    return bool(mask[token // 32] >> token % 32 & 1)


def as_bitmask(flags: Sequence[bool] | np.ndarray) -> np.ndarray:
    padded = np.zeros(len(flags) + -len(flags) % 32, bool)
    padded[: len(flags)] = flags
    return np.packbits(padded, bitorder="little").view(np.int32)
