"""The interface of a grammar back end.

Every grammar is a tree in xgrammar's structural-tag format, built with `tree.py`. A back end translates the tree.
"""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from baton.grammars.tree import Node

MAX_WHITESPACE_RUN = 32  # between JSON tokens; unbounded, a model that favours newlines never closes its object
UNSPELLABLE = "no text that the model's tokens can spell satisfies it"


class GrammarError(Exception):
    """The grammar cannot be compiled or followed. `tool` names the one whose schema is at fault, if any."""

    def __init__(self, message: str, tool: str | None = None) -> None:
        super().__init__(message)
        self.tool = tool


class Matcher(Protocol):
    """Where one sequence stands in a grammar. It never travels: each worker builds its own from the tokens."""

    def allowed(self) -> np.ndarray:
        """int32 words, with bit i set where token i may come next as text. Stop tokens are the caller's matter."""

    def advance(self, token: int) -> None: ...

    def is_complete(self) -> bool:
        """The text so far is a whole sentence of the grammar."""

    def forced_text(self) -> str:
        """What every way on begins with, or the start of that. Ask a fork: a back end may move ahead to find it."""

    def fork(self) -> "Matcher":
        """A copy that moves on by itself."""


class Grammar(Protocol):
    def matcher(self, generated: Sequence[int]) -> Matcher:
        """A new matcher, advanced over the tokens so far: one after a handoff, many after a failover."""


class GrammarBackend(Protocol):
    def compile(self, tree: Node) -> Grammar:
        """Refuses what it would not enforce in full, but in a schema's node that has `lenient` set.

        It may take seconds, with the GIL released.
        """


def as_bitmask(flags: Sequence[bool] | np.ndarray) -> np.ndarray:
    padded = np.zeros(len(flags) + -len(flags) % 32, bool)
    padded[: len(flags)] = flags
    return np.packbits(padded, bitorder="little").view(np.int32)
