"""Images within a message's text. A mark holds an image's URL, so it survives whatever reshapes a conversation.

Its fence is random, and so no text of a user's is ever taken for one.
"""

import itertools
import secrets
from collections.abc import Iterable
from typing import NamedTuple

_FENCE = f"\ue001{secrets.token_hex(16)}\ue001"
_LOW, _FULL = "l", "f"


class MarkedImage(NamedTuple):
    url: str
    is_low_detail: bool = False

    def __str__(self) -> str:
        return f"{_FENCE}{_LOW if self.is_low_detail else _FULL}{self.url}{_FENCE}"


def has_marks(text: object) -> bool:
    return isinstance(text, str) and _FENCE in text


def split_marks(text: str) -> list[str | MarkedImage]:
    """Returns texts and images in turn, with a text at each end. A text may be empty."""
    parts = enumerate(text.split(_FENCE))
    return [MarkedImage(part[1:], part.startswith(_LOW)) if index % 2 else part for index, part in parts]


def join_parts(parts: Iterable[str | MarkedImage]) -> str:
    """Joins a message's parts. Neighbouring texts get a line break between them, and an image gets none."""
    runs = itertools.groupby(parts, lambda part: isinstance(part, str))
    return "".join(("\n" if is_text else "").join(map(str, run)) for is_text, run in runs)
