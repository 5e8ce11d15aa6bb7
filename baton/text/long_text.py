"""Tokenizes a long text in pieces, so that time and memory depend on the tokens needed, not on the text's length.

`tokenizers` takes about a hundred bytes for each character of a text that it is given whole. The pieces' tokens equal
those of the whole text: a cut is made only where the text after it changes no token before it, and each piece is
tokenized after the characters that precede it. Only a word longer than `MAX_WORD_CHARS` is cut regardless.
"""

import itertools
import re
from collections.abc import Callable, Iterator

PIECE_CHARS = 1 << 16
MAX_WORD_CHARS = 1 << 18
CONTEXT_CHARS = 256
_TRIED_CUTS = 64
_WORD_END = re.compile(r"(?<=\w)\W|(?<=\S)\s")

Encode = Callable[[str], list[int]]  # adds no special tokens


def pieces(encode: Encode, text: str, start: int = 0, piece_chars: int = PIECE_CHARS) -> Iterator[list[int]]:
    """Yield the tokens of `text[start:]`, a piece at a time. `start` is 0 or a result of `next_cut`."""
    while start < len(text):
        end, before = next_cut(encode, text, start + piece_chars), max(0, start - CONTEXT_CHARS)
        yield encode(text[before:end])[len(encode(text[before:start])) :]
        start = end


def last_tokens(encode: Encode, text: str, count: int) -> tuple[int, list[int]]:
    """Return a cut near the text's end and the tokens after it: more than `count`, or all that the text has."""
    chars = chars_for(count)
    while True:
        start = next_cut(encode, text, len(text) - chars) if chars < len(text) else 0
        tokens = list(itertools.chain.from_iterable(pieces(encode, text, start)))
        if len(tokens) > count or not start:
            return start, tokens
        chars *= 2


def chars_for(tokens: int) -> int:
    """Return a number of characters that gives at least this many tokens in most texts."""
    return 6 * tokens + 1024


def next_cut(encode: Encode, text: str, position: int) -> int:
    """Return an index at or after `position` where the text can be cut without changing its tokens, or its end."""
    word_ends = (found.start() for found in _WORD_END.finditer(text, position, position + MAX_WORD_CHARS))
    for cut in itertools.islice(word_ends, _TRIED_CUTS):
        if _divides_tokens(encode, text, cut):
            return cut
    if position + MAX_WORD_CHARS >= len(text):
        return len(text)
    anywhere = range(position, position + CONTEXT_CHARS)
    return next((cut for cut in anywhere if _divides_tokens(encode, text, cut)), position)


def _divides_tokens(encode: Encode, text: str, cut: int) -> bool:
    before = max(0, cut - CONTEXT_CHARS)
    tokens = encode(text[before:cut])
    return encode(text[before : cut + CONTEXT_CHARS])[: len(tokens)] == tokens
