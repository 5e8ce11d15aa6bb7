from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import llguidance
import numpy as np

from baton.grammars.interface import UNSPELLABLE, GrammarError, as_bitmask, whole_characters
from baton.grammars.lark import to_llguidance
from baton.grammars.tree import Node

_SPECIAL = b"\xff"  # llguidance's mark of a token that is not text
_MAX_ALTERNATIVES = 8192  # at one point of a grammar: the most tools, in each of Llama's spellings


class _Vocabulary:
    """The tokenizer object that llguidance reads. llguidance requires an end token, so one is appended."""

    bos_token_id = None

    def __init__(self, token_bytes: Sequence[bytes]) -> None:
        self.eos_token_id = len(token_bytes)
        self.tokens = [token or _SPECIAL + b"<%d>" % index for index, token in enumerate([*token_bytes, b""])]
        self._single_bytes = {token[0]: index for index, token in enumerate(token_bytes) if len(token) == 1}

    def __call__(self, text: bytes) -> list[int]:
        return [self._single_bytes[byte] for byte in text if byte in self._single_bytes]


class LLGuidanceBackend:
    def __init__(self, token_bytes: Sequence[bytes]) -> None:
        self._tokenizer = llguidance.LLTokenizer(llguidance.TokenizerWrapper(_Vocabulary(token_bytes)))
        self._text_tokens = as_bitmask([*map(bool, token_bytes), False])
        self._limits = llguidance.LLParserLimits(max_items_in_row=_MAX_ALTERNATIVES, verbose_errors=False)

    def compile(self, tree: Node) -> "LLGuidanceMatcher":
        matcher = llguidance.LLMatcher(self._tokenizer, to_llguidance(tree), log_level=0, limits=self._limits)
        start = LLGuidanceMatcher(matcher, self._text_tokens)
        start.allowed()  # some faults show only in the first mask
        return start


@dataclass(eq=False)
class LLGuidanceMatcher:
    _matcher: Any
    _text_tokens: np.ndarray
    _mask: np.ndarray | None = None

    def allowed(self) -> np.ndarray:
        if self._mask is None:
            mask = np.empty_like(self._text_tokens)
            self._matcher.unsafe_compute_mask_ptr(mask.ctypes.data, mask.nbytes)
            self._raise_if_failed()
            self._mask = mask & self._text_tokens
        return self._mask

    def advance(self, token: int) -> None:
        self._mask = None
        if not self._matcher.consume_token(token):
            self._raise_if_failed()

    def is_complete(self) -> bool:
        return self._matcher.is_accepting()

    def forced_text(self) -> str:
        return whole_characters(self._matcher.compute_ff_bytes())

    def fork(self) -> "LLGuidanceMatcher":
        return LLGuidanceMatcher(self._matcher.deep_copy(), self._text_tokens, self._mask)

    def _raise_if_failed(self) -> None:
        if self._matcher.is_error():
            message = " ".join(self._matcher.get_error().split()).partition(" Enable 'coerce_one_of'")[0]
            is_stuck = message.startswith("NoExtension")
            raise GrammarError(UNSPELLABLE if is_stuck else message[:300])
