"""Remembers the tokens of a chat's turns, so that a growing conversation is tokenized only where it is new.

`tokenizers` first divides a text at its added tokens, and then tokenizes each part alone. So a text that is cut just
before such a token gives the same tokens in pieces as it does whole.
"""

import re
import sys
import threading
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from typing import Any

from baton.text.detokenizer import longest_first
from baton.text.tokenizer import Tokenizer

MAX_CACHED_BYTES = 64 << 20
_ENTRY_BYTES = 320  # of Python's objects


class TurnCache:
    """Any thread may call it."""

    def __init__(self, tokenizer: Tokenizer, templates: Iterable[str]) -> None:
        self._tokenizer = tokenizer
        stops = [tokenizer.spelling(token).decode(errors="replace") for token in tokenizer.stop_tokens]
        cuts = _safe_cuts(tokenizer.added_tokens, "".join(templates), stops)
        self._cut = longest_first(cuts) if cuts else None
        self._tokens: OrderedDict[tuple[str, str], array[int]] = OrderedDict()
        self._bytes = 0
        self._lock = threading.Lock()

    def encode(self, text: str, salt: str, most: int) -> list[int]:
        """Returns what `Tokenizer.encode` does with no special tokens added. Only equal salts share entries."""
        tokens = array("I")
        for piece in self._pieces(text):
            key = salt, piece
            with self._lock:
                if (own := self._tokens.get(key)) is not None:
                    self._tokens.move_to_end(key)
            if own is None:
                own = array("I", self._tokenizer.encode(piece, False, most))
                if len(own) <= most:  # or it may be incomplete
                    self._add(key, own)
            tokens += own
            if len(tokens) > most:
                break
        return tokens.tolist()

    def _pieces(self, text: str) -> Iterator[str]:
        start = 0
        for found in self._cut.finditer(text, 1) if self._cut else ():
            yield text[start : found.start()]
            start = found.start()
        yield text[start:]

    def _add(self, key: tuple[str, str], tokens: "array[int]") -> None:
        with self._lock:
            if key not in self._tokens:
                self._tokens[key] = tokens
                self._bytes += _size(key, tokens)
            while self._bytes > MAX_CACHED_BYTES:
                self._bytes -= _size(*self._tokens.popitem(last=False))


def _size(key: tuple[str, str], tokens: "array[int]") -> int:
    return _ENTRY_BYTES + sum(map(sys.getsizeof, key)) + tokens.itemsize * len(tokens)


def _safe_cuts(added: list[Any], templates: str, stops: list[str]) -> list[str]:
    """Returns the templates' added tokens whose match neither depends on the text before it nor changes that text."""

    def is_safe(cut: str) -> bool:
        begun = [token for token in added if token.content.startswith(cut)]
        if re.match(r"[\w\s]", cut) or any(token.lstrip or token.single_word or token.normalized for token in begun):
            return False
        inner = (token.content[at:] for token in added for at in _places(cut[0], token.content))
        return not any(rest.startswith(cut) or cut.startswith(rest) for rest in inner)

    names = (token.content for token in added)
    return [name for name in names if (name in templates or name in stops) and is_safe(name)]


def _places(character: str, text: str) -> list[int]:
    """Returns where a character occurs in a text, after its start."""
    return [at for at in range(1, len(text)) if text[at] == character] if character in text[1:] else []
