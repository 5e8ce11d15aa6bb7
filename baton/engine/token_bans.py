import numpy as np

from baton.grammars.interface import as_bitmask
from baton.protocol.request import Sampling


class TokenBans:
    """A request's `allowed_token_ids` and `bad_words`, indexed so that a step does not read the whole lists."""

    def __init__(self, params: Sampling, num_tokens: int) -> None:
        flags = np.full(num_tokens, not params.allowed_token_ids)
        flags[[token for token in params.allowed_token_ids if token < num_tokens]] = True
        self._banned_after: dict[tuple[int, ...], list[int]] = {}
        for word in params.bad_words:
            self._banned_after.setdefault(word[:-1], []).append(word[-1])
        flags[self._banned_after.pop((), [])] = False
        self._always = as_bitmask(flags)
        self._lengths = {len(start) for start in self._banned_after}

    def allowed(self, tokens: list[int], prompt_tokens: int) -> np.ndarray:
        """Returns the bitmask of the tokens that may follow. A bad word counts only within the output."""
        starts = [tuple(tokens[-length:]) for length in self._lengths if length <= len(tokens) - prompt_tokens]
        if not (banned := [token for start in starts for token in self._banned_after.get(start, ())]):
            return self._always
        mask = self._always.copy()
        for token in banned:
            mask.view(np.uint8)[token // 8] &= 0xFF ^ 1 << token % 8
        return mask
