"""Measures a peer's silence without the time for which this process was stopped, and could not have heard it."""

_LONGEST_COUNTED_GAP_SECONDS = 1.0


class AwakeTime:
    """Elapsed time, counted only while `since_last_look` is called at least once a second."""

    def __init__(self) -> None:
        self._looked: float | None = None

    def since_last_look(self, now: float) -> float:
        looked, self._looked = self._looked, now
        return 0.0 if looked is None else min(now - looked, _LONGEST_COUNTED_GAP_SECONDS)
