"""The search for the highest rate at which enough requests meet the limits. It sends nothing itself."""

import math

from msgspec import Struct

GOOD_PERCENT = 90
_MOST_DOUBLINGS, _MOST_HALVINGS = 10, 4  # each halving doubles a trial's length


def may_miss(requests: int) -> int:
    return requests * (100 - GOOD_PERCENT) // 100


class Goodput(Struct):
    """A search that doubles or halves the first rate until one passes and one fails, and then bisects."""

    first_rate: float
    precision: float
    passed_rate: float = 0.0  # the highest: the goodput
    failed_rate: float | None = None  # the lowest

    def next_rate(self) -> float | None:
        low, high = self.passed_rate, self.failed_rate
        if high is None:
            return (2 * low or self.first_rate) if low < self.first_rate * 2**_MOST_DOUBLINGS else None
        if not low:
            return high / 2 if high > self.first_rate / 2**_MOST_HALVINGS else None
        return math.sqrt(low * high) if high > low * (1 + self.precision) else None

    def note(self, rate: float, passed: bool) -> None:
        if passed:
            self.passed_rate = rate
        else:
            self.failed_rate = rate

    def describe(self) -> str:
        if self.failed_rate is None:
            return f"at least {self.passed_rate:.4g} requests/s; no rate failed, so give more --requests"
        if not self.passed_rate:
            return f"none; even {self.failed_rate:.4g} requests/s failed"
        return f"{self.passed_rate:.4g} requests/s ({self.failed_rate:.4g} failed)"
