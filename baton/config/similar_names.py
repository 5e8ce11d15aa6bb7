"""Finds the key or flag that a mistyped one stands for.

Most names share words such as `max` and `tokens`, so a ratio of equal letters alone would pair unrelated ones.
"""

from collections.abc import Iterable
from difflib import SequenceMatcher

_LONGEST_NAME = 100


def closest_name(typed: str, known: Iterable[str]) -> str | None:
    """Returns the known name that `typed` misspells or shortens, if any. Of equally close names, the first wins."""
    typed = typed[:_LONGEST_NAME].lower().replace("-", "_").replace(" ", "_")
    similar = [name for name in known if _is_slip(_letters(typed), _letters(name)) or _has_words_of(typed, name)]
    return max(similar, key=lambda name: SequenceMatcher(None, typed, name).ratio(), default=None)


def _letters(name: str) -> str:
    return name.replace("_", "")


def _is_slip(typed: str, known: str) -> bool:
    """Whether at most one letter was added, dropped, replaced or moved."""
    shared = sum(block.size for block in SequenceMatcher(None, typed, known).get_matching_blocks())
    is_other_word = shared < 3 or (len(known) < 8 and typed[:1] != known[:1])  # as `dp_size` is beside `tp_size`
    return typed == known or (max(len(typed), len(known)) - shared <= 1 and not is_other_word)


def _has_words_of(typed: str, known: str) -> bool:
    """Whether each typed word stands for a word of `known`, in any order, and at most one of those is left out."""
    left = known.split("_")
    for word in typed.split("_"):
        if not (found := next((own for own in left if _is_slip(word, own) or _abbreviates(word, own)), None)):
            return False
        left.remove(found)
    return len(left) <= 1


def _abbreviates(one: str, other: str) -> bool:
    short, long = sorted((one, other), key=len)
    return len(short) >= 3 and long.startswith(short)
