"""Decides which tokens may come next, and which end a choice."""

import functools
from collections.abc import Collection

import numpy as np

from baton.engine.sampling_batch import CachedRequestState, CachedSequence
from baton.engine.token_bans import TokenBans
from baton.grammars.interface import as_bitmask
from baton.grammars.unforced_calls import UnforcedCallMatcher
from baton.protocol.request import Token


class Constraints:
    """Applies grammars, banned tokens, stop tokens and `min_tokens`. A grammar overrules the last two."""

    def __init__(self, num_tokens: int, stop_tokens: Collection[int]) -> None:
        self.model_stops = frozenset(stop_tokens)
        self._num_tokens = num_tokens

    def restricts(self, req_state: CachedRequestState) -> bool:
        """Says whether `allowed` can ever ban a token of this request."""
        params = req_state.request.params
        return bool(req_state.grammar or params.min_tokens or params.allowed_token_ids or params.bad_words)

    def allowed(self, req_state: CachedRequestState, sequence: CachedSequence) -> np.ndarray | None:
        """Returns the bitmask of the tokens that may come next, or None if all may.

        The call also brings the sequence's matcher up to date, so for a beam make it once for each token.
        """
        mask, params = self._allowed_by_grammar(req_state, sequence), req_state.request.params
        if not (params.allowed_token_ids or params.bad_words):
            return mask
        req_state.bans = req_state.bans or TokenBans(params, self._num_tokens)
        unbanned = req_state.bans.allowed(sequence.tokens, len(req_state.request.prompt))
        if mask is None:
            return unbanned
        both = mask[: len(unbanned)] & unbanned
        if not both.any() and sequence.matcher and sequence.matcher.is_complete():
            return _bitmask(self.model_stops, self._num_tokens)
        return both

    def fallback(
        self, req_state: CachedRequestState, sequence: CachedSequence, allowed: np.ndarray
    ) -> np.ndarray | None:
        """Returns the part of `allowed` to draw from unless a draw with no mask is allowed, or None for all of it."""
        if req_state.has_beams or not isinstance(sequence.matcher, UnforcedCallMatcher):
            return None
        if (mask := sequence.matcher.without_calls()) is None:
            return None
        return narrowed if (narrowed := allowed & mask[: len(allowed)]).any() else None

    def _allowed_by_grammar(self, req_state: CachedRequestState, sequence: CachedSequence) -> np.ndarray | None:
        prompt, params = len(req_state.request.prompt), req_state.request.params
        is_too_short = len(sequence.tokens) - prompt < params.min_tokens
        if not req_state.grammar:
            return ~_bitmask(self._stops(req_state), self._num_tokens) if is_too_short else None
        if not sequence.matcher:
            sequence.matcher = req_state.grammar.result().matcher(sequence.tokens[prompt:])
        elif req_state.has_beams:  # a beam's token was chosen after its last step
            sequence.matcher.advance(sequence.tokens[-1])
        text = sequence.matcher.allowed()
        if not sequence.matcher.is_complete():
            return text
        text = text[: -(-self._num_tokens // 32)]
        stops = _bitmask(self._stops(req_state), self._num_tokens)
        if is_too_short and (going_on := text & ~stops).any():
            return going_on
        return text | stops if text.any() else stops | _bitmask(self.model_stops, self._num_tokens)

    def is_stop_token(self, req_state: CachedRequestState, sequence: CachedSequence, token: int) -> bool:
        """Says whether a token that was just drawn is a stop token. Call it before the matcher takes the token."""
        if not sequence.matcher:
            return token in self._stops(req_state)
        is_listed = token in self.model_stops or token in req_state.request.params.stop_token_ids
        return is_listed and sequence.matcher.is_complete()

    def mark_end(self, req_state: CachedRequestState, sequence: CachedSequence, token: Token) -> None:
        """Sets the `finish_reason` of a token that ends its choice. Call it before the matcher takes the token."""
        token.is_stop_token = self.is_stop_token(req_state, sequence, token.id)
        if token.is_stop_token:
            token.finish_reason = "stop"
        elif token.index + 1 == req_state.request.params.max_tokens:
            token.finish_reason = "length"

    def _stops(self, req_state: CachedRequestState) -> frozenset[int]:
        params = req_state.request.params
        own = frozenset() if params.ignore_eos else self.model_stops
        return own.union(params.stop_token_ids) if params.stop_token_ids else own


@functools.lru_cache(256)
def _bitmask(tokens: frozenset[int], size: int) -> np.ndarray:
    flags = np.zeros(size, bool)
    flags[[token for token in tokens if token < size]] = True
    return as_bitmask(flags)
