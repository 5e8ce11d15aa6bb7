"""Tells a model that hangs from one that is only taking a long step. No I/O, no clock."""

from baton.protocol.awake import AwakeTime


class Watchdog:
    def __init__(self, patience_seconds: float) -> None:
        self._patience_seconds = patience_seconds
        self._stalled_seconds = 0.0
        self._progress: int | None = None
        self._awake = AwakeTime()

    def is_hung(self, progress: int | None, now: float) -> bool:
        """Returns whether `progress`, a count that rises during a step and is None between steps, has stalled."""
        elapsed = self._awake.since_last_look(now)
        if progress is None or progress != self._progress:
            self._stalled_seconds = 0.0
        else:
            self._stalled_seconds += elapsed
        self._progress = progress
        return self._stalled_seconds > self._patience_seconds
