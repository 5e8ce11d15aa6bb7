"""Turns tokens into text as they arrive. Streamed and whole answers both come from here, so they are equal."""

import codecs
from collections.abc import Sequence


class Detokenizer:
    """Holds back an unfinished character, and any text that may turn out to begin a stop string."""

    def __init__(self, stop_strings: Sequence[str]) -> None:
        self.stopped_by: str | None = None
        self.decoded_chars = 0  # held-back text included
        self._stops = stop_strings
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""

    def push(self, piece: bytes, last: bool) -> str:
        """The text that can now be shown. Push nothing more once `stopped_by` is set."""
        fresh = self._utf8.decode(piece, final=last)
        self.decoded_chars += len(fresh)
        text = self._held + fresh
        # The stop that is completed first wins, so the result does not depend on where tokens divide the text.
        matches = [(at + len(stop), at, stop) for stop in self._stops if (at := text.find(stop)) >= 0]
        if matches:
            _, start, self.stopped_by = min(matches)
            return text[:start]
        shown = len(text) if last else min((_start_of_partial(text, stop) for stop in self._stops), default=len(text))
        self._held = text[shown:]
        return text[:shown]


def _start_of_partial(text: str, stop: str) -> int:
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)
