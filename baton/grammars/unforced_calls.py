"""Keeps a response format from forcing a tool call.

A reply that may be a call or JSON leaves a model that wants prose with two unlikely tokens. The call often wins, in
every turn, and the agent never ends. So a call may begin only with a token that the model would draw with no mask.
"""

from dataclasses import dataclass

import numpy as np

from baton.grammars.interface import Matcher, is_allowed


@dataclass(eq=False)
class UnforcedCallMatcher:
    whole: Matcher
    answer: Matcher | None  # the same grammar without its calls; None once a call has begun

    def without_calls(self) -> np.ndarray | None:
        """Returns the mask to draw from if the model's free choice is not allowed, or None if no call can begin."""
        if self.answer is None or np.array_equal(mask := self.answer.allowed(), self.whole.allowed()):
            return None
        return mask

    def allowed(self) -> np.ndarray:
        return self.whole.allowed()

    def advance(self, token: int) -> None:
        self.whole.advance(token)
        if self.answer and is_allowed(self.answer.allowed(), token):
            self.answer.advance(token)
        else:
            self.answer = None

    def is_complete(self) -> bool:
        return self.whole.is_complete()

    def forced_text(self) -> str:
        return self.whole.forced_text()

    def fork(self) -> "UnforcedCallMatcher":
        return UnforcedCallMatcher(self.whole.fork(), self.answer.fork() if self.answer else None)
