"""Time as it counts against someone who is silent: a process that was itself stopped could not have heard them."""

_LONGEST_COUNTED_GAP_SECONDS = 1.0


class AwakeTime:
    """Look at least once a second."""

    def __init__(self) -> None:
        self._looked: float | None = None

    def since_last_look(self, now: float) -> float:
        looked, self._looked = self._looked, now
        return 0.0 if looked is None else min(now - looked, _LONGEST_COUNTED_GAP_SECONDS)
