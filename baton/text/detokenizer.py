"""Turns tokens into text as they arrive. Streamed and whole answers both come from here, so they are equal."""

import codecs
from collections.abc import Sequence


class Detokenizer:
    """Holds back an unfinished character, and any text that may turn out to begin a stop string."""

    def __init__(self, stop_strings: Sequence[str], keeps_stop: bool = False) -> None:
        self._keeps_stop = keeps_stop
        self.stopped_by: str | None = None
        self.decoded_chars = 0  # held-back text included
        self._stops = stop_strings
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""

    def push(self, piece: bytes, last: bool, may_stop: bool = True) -> str:
        """The text that can now be shown. Push nothing more once `stopped_by` is set."""
        fresh = self._utf8.decode(piece, final=last)
        self.decoded_chars += len(fresh)
        text = self._held + fresh
        # The stop that is completed first wins, so the result does not depend on where tokens divide the text.
        starts = ((text.find(stop, max(0, len(self._held) - len(stop) + 1)), stop) for stop in self._stops)
        if may_stop and (matches := [(at + len(stop), at, stop) for at, stop in starts if at >= 0]):
            end, start, self.stopped_by = min(matches)
            return text[: end if self._keeps_stop else start]
        shown = len(text) if last else min((start_of_partial(text, stop) for stop in self._stops), default=len(text))
        self._held = text[shown:]
        return text[:shown]


def start_of_partial(text: str, stop: str) -> int:
    """Where the text ends in a beginning of `stop`; its length, if it does not."""
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)
