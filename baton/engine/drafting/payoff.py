"""Decides whether a draft token is worth its row, from acceptance rates and the measured times of passes."""

import bisect
import time
from collections.abc import Callable, Hashable

_MEMORY = 0.99  # the share of a count that is kept at each new observation
_PRIOR_WEIGHT = 4.0
_ROWS = (1, 2, 3, 4, 6, 8, 12, 24)


class AcceptanceRates:
    """How often each kind of guess has lately been right."""

    def __init__(self) -> None:
        self._counts: dict[Hashable, tuple[float, float]] = {}

    def of(self, kind: Hashable, prior: float) -> float:
        right, seen = self._counts.get(kind, (0.0, 0.0))
        return (right + prior * _PRIOR_WEIGHT) / (seen + _PRIOR_WEIGHT)

    def note(self, kind: Hashable, was_right: bool) -> None:
        right, seen = self._counts.get(kind, (0.0, 0.0))
        self._counts[kind] = right * _MEMORY + (1 if was_right else 0), seen * _MEMORY + 1

    def fade(self, kind: Hashable) -> None:
        """Moves a rate towards its prior, so that drafting that stopped paying off is tried again."""
        right, seen = self._counts.get(kind, (0.0, 0.0))
        self._counts[kind] = right * _MEMORY, seen * _MEMORY


class PassTimes:
    """Seconds for a pass by its rows: flat while memory is the limit, then rising with the arithmetic."""

    def __init__(self, rows: list[int], seconds: list[float]) -> None:
        # Only the lower convex hull is kept. Noise only ever adds time, and a dent would stop a draft early.
        self._rows: list[int] = []
        self._seconds: list[float] = []
        for index, count in enumerate(rows):
            self._rows.append(count)
            self._seconds.append(min(seconds[index:]))
            while len(self._rows) > 2 and self._slope(len(self._rows) - 2) >= self._slope(len(self._rows) - 1):
                del self._rows[-2], self._seconds[-2]

    @classmethod
    def measured(cls, run: Callable[[int], object], most_rows: int) -> "PassTimes":
        """Times `run`, which does a pass of the given number of rows and waits for it."""

        def timed(rows: int) -> float:
            start = time.perf_counter()
            run(rows)
            return time.perf_counter() - start

        rows = sorted({min(count, most_rows) for count in _ROWS})
        rounds = [[timed(count) for count in rows] for _ in range(3)]
        return cls(rows, [min(each) for each in zip(*rounds, strict=True)])

    def __call__(self, rows: int) -> float:
        if len(self._rows) == 1:
            return self._seconds[0] * rows
        upper = min(max(1, bisect.bisect_left(self._rows, rows)), len(self._rows) - 1)
        return self._seconds[upper] + (rows - self._rows[upper]) * self._slope(upper)

    @property
    def seconds_a_row(self) -> float:
        """The time that one more row adds to a long pass."""
        return self(self._rows[-1] + 1) - self(self._rows[-1])

    def _slope(self, upper: int) -> float:
        return (self._seconds[upper] - self._seconds[upper - 1]) / (self._rows[upper] - self._rows[upper - 1])


class SpeedupEstimate:
    """A step's expected tokens and seconds as its drafts grow. A draft token is added only if it raises tokens/s."""

    _MARGIN = 1.4  # passes are timed back to back and without sampling; in a real step a row costs more

    def __init__(self, times: PassTimes, rows: int, decodes: int, attention_seconds: float) -> None:
        """Starts from a step without drafts. `rows` includes prefill rows, but only the decodes' time can be saved."""
        self._times, self._rows = times, rows
        self._tokens, self._seconds = float(decodes), times(decodes) + attention_seconds * decodes
        self._attention_seconds = attention_seconds

    def worth(self, chances: list[float], seconds_for: Callable[[int], float] = lambda _: 0.0) -> int:
        """Returns how many of these draft tokens pay, likeliest first. Drafting n of them takes `seconds_for(n)`."""
        best, best_profit, tokens = 0, 0.0, 0.0
        for count, chance in enumerate(chances, 1):
            tokens += chance
            cost = self._added_seconds(count) + seconds_for(count)
            if (profit := tokens * self._seconds / self._tokens - self._MARGIN * cost) > best_profit:
                best, best_profit = count, profit
        return best

    def add(self, chances: list[float], guessing_seconds: float) -> None:
        self._seconds += self._added_seconds(len(chances)) + guessing_seconds
        self._rows += len(chances)
        self._tokens += sum(chances)

    def _added_seconds(self, rows: int) -> float:
        return self._times(self._rows + rows) - self._times(self._rows) + rows * self._attention_seconds
