"""Turns tokens into text as they arrive. Streamed and whole answers both come from here, so they are equal."""

import codecs
import re
from collections.abc import Iterable, Mapping, Sequence

from baton.errors import RequestError

# Decoding never gives a surrogate, so one can stand for a hidden special token while stop strings are matched.
_MARKS = range(0xD800, 0xE000)


class Detokenizer:
    """Decodes one sequence, holding back an incomplete character and any text that may begin a stop string."""

    def __init__(
        self, stop_strings: Sequence[str], keeps_stop: bool = False, specials: Mapping[str, int] | None = None
    ) -> None:
        """`specials` maps each special token that occurs in a stop string to its id."""
        self._keeps_stop = keeps_stop
        self.stopped_by: str | None = None
        self.decoded_chars = 0  # held-back text included
        self._stops = {stop: stop for stop in stop_strings}  # the form that is matched -> the form given
        self._marks: dict[int | None, str] = {}
        if specials:
            self._add_marked_stops(specials)
        self._without_marks = dict.fromkeys(map(ord, self._marks.values()))
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""

    def push(self, piece: bytes, last: bool, may_stop: bool = True, hidden_token: int | None = None) -> str:
        """Add one token's bytes, and return the text that can be shown. Push nothing once `stopped_by` is set.

        `hidden_token` is a skipped special token: it adds no text, but a stop string that contains it can match.
        """
        fresh = self._utf8.decode(piece, final=last)
        self.decoded_chars += len(fresh)
        text = self._held + fresh + self._marks.get(hidden_token, "")
        # The stop that is completed first wins, so the result does not depend on where tokens divide the text.
        starts = ((text.find(stop, max(0, len(self._held) - len(stop) + 1)), stop) for stop in self._stops)
        if may_stop and (matches := [(at + len(stop), at, stop) for at, stop in starts if at >= 0]):
            _, start, stop = min(matches)
            self.stopped_by = self._stops[stop]
            return self._shown(text[:start]) + (self.stopped_by if self._keeps_stop else "")
        shown = len(text) if last else min((start_of_partial(text, stop) for stop in self._stops), default=len(text))
        self._held = text[shown:]
        return self._shown(text[:shown])

    def _shown(self, text: str) -> str:
        return text.translate(self._without_marks) if self._marks else text

    def _add_marked_stops(self, specials: Mapping[str, int]) -> None:
        if len(specials) > len(_MARKS):
            raise RequestError(f"the stop strings name more than {len(_MARKS)} special tokens", "stop")
        self._marks = dict(zip(specials.values(), map(chr, _MARKS), strict=False))
        names = longest_first(specials)
        self._stops |= {names.sub(lambda name: self._marks[specials[name[0]]], stop): stop for stop in self._stops}


def longest_first(texts: Iterable[str]) -> re.Pattern[str]:
    """Return a regex that matches any of these texts, and prefers the longest."""
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))))


def start_of_partial(text: str, stop: str) -> int:
    """Return the index from which the rest of `text` is a prefix of `stop`, or `len(text)` if there is none."""
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)
