"""The interface of a grammar back end."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from baton.protocol.request import GrammarSpec


class GrammarError(Exception):
    """The grammar cannot be compiled or followed."""


class Matcher(Protocol):
    """Where one sequence stands in a grammar. It never travels: each worker builds its own from the tokens."""

    def allowed(self) -> np.ndarray:
        """int32 words, with bit i set where token i may come next. Valid until `advance`."""

    def advance(self, token: int) -> None: ...

    def fork(self) -> "Matcher":
        """A copy that moves on by itself."""

    def has_ended(self) -> bool:
        """No more text can follow."""


class Grammar(Protocol):
    def matcher(self, generated: Sequence[int]) -> Matcher:
        """A new matcher, advanced over the tokens so far: one after a handoff, many after a failover."""


class GrammarBackend(Protocol):
    def compile(self, spec: GrammarSpec) -> Grammar:
        """May take seconds, with the GIL released."""
