"""JSON schemas enforced by xgrammar."""

import re
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import xgrammar

from baton.engine.grammar import GrammarError
from baton.errors import first_line
from baton.protocol.request import GrammarSpec

MAX_WHITESPACE_RUN = 16  # between JSON tokens; unbounded, a model that favours newlines never closes its object
_CACHE_BYTES = 256 << 20
# xgrammar admits these inside a string that has a length limit. No JSON needs them raw, so it never sees such tokens.
_CONTROL_BYTE = re.compile(rb"[\x00-\x09\x0b\x0c\x0e-\x1f]")


class XGrammarBackend:
    def __init__(self, token_bytes: Sequence[bytes], stop_tokens: Collection[int], threads: int) -> None:
        usable = [b"" if _CONTROL_BYTE.search(token) else token for token in token_bytes]
        vocabulary = xgrammar.TokenizerInfo(usable, stop_token_ids=sorted(stop_tokens) or None)
        self._compiler = xgrammar.GrammarCompiler(vocabulary, max_threads=threads, cache_limit_bytes=_CACHE_BYTES)
        is_text = np.zeros(len(token_bytes) + -len(token_bytes) % 32, bool)
        is_text[: len(token_bytes)] = True
        is_text[list(stop_tokens)] = False
        self._text_tokens = np.packbits(is_text, bitorder="little").view(np.int32)

    def compile(self, spec: GrammarSpec) -> "XGrammar":
        try:
            compiled = self._compiler.compile_json_schema(spec.json_schema, max_whitespace_cnt=MAX_WHITESPACE_RUN)
        except Exception as error:  # its C++ exceptions arrive as several Python types
            raise GrammarError(re.sub(r"^\[[\d:]+\] \S+:\d+: (Check failed: .*?: )?", "", first_line(error))) from None
        return XGrammar(compiled, self._text_tokens)


class XGrammar:
    def __init__(self, compiled: Any, text_tokens: np.ndarray) -> None:
        self._compiled = compiled
        self._text_tokens = text_tokens

    def matcher(self, generated: Sequence[int]) -> "XGrammarMatcher":
        matcher = XGrammarMatcher(xgrammar.GrammarMatcher(self._compiled), self._text_tokens)
        for token in generated:
            matcher.advance(token)
        return matcher


class XGrammarMatcher:
    def __init__(self, matcher: Any, text_tokens: np.ndarray) -> None:
        self._matcher = matcher
        self._text_tokens = text_tokens
        self._mask = np.empty((1, len(text_tokens)), np.int32)
        self._mask_is_current = False

    def allowed(self) -> np.ndarray:
        if not self._mask_is_current:
            self._matcher.fill_next_token_bitmask(self._mask)
            self._mask_is_current = True
        return self._mask[0]

    def advance(self, token: int) -> None:
        self._mask_is_current = False
        if not self._matcher.accept_token(token):
            raise GrammarError(f"the grammar does not admit token {token}")

    def fork(self) -> "XGrammarMatcher":
        return XGrammarMatcher(self._matcher.fork(), self._text_tokens)

    def has_ended(self) -> bool:
        if self._matcher.is_terminated():
            return True
        return self._matcher.is_completed() and not (self.allowed() & self._text_tokens).any()
