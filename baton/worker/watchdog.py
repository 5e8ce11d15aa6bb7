"""Tells a model that hangs from one that is only taking a long step. No I/O, no clock."""

_LONGEST_COUNTED_GAP_SECONDS = 1.0  # if the whole process was stopped, the model had no chance to move


class Watchdog:
    def __init__(self, patience_seconds: float) -> None:
        self._patience_seconds = patience_seconds
        self._stalled_seconds = 0.0
        self._progress: int | None = None
        self._looked = 0.0

    def is_hung(self, progress: int | None, now: float) -> bool:
        """`progress` is a count that rises while a step runs, and None between steps."""
        if progress is None or progress != self._progress:
            self._stalled_seconds = 0.0
        else:
            self._stalled_seconds += min(now - self._looked, _LONGEST_COUNTED_GAP_SECONDS)
        self._progress, self._looked = progress, now
        return self._stalled_seconds > self._patience_seconds
