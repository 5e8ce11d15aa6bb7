"""What a worker's steps cost. Workers size their chunks by this, and routers and the planner predict from it."""

import bisect
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

Curve = list[tuple[int, float]]  # a step's rows, and its seconds without attention. It has two points or more


class StepWork(NamedTuple):
    prompt_rows: int = 0
    decodes: int = 0
    pairs: float = 0.0  # of a prompt's token and a key that it attends to
    keys: float = 0.0  # that the decodes read
    encoding: float = 0.0  # the arithmetic of encoding images, in tokens of prefill

    @property
    def rows(self) -> int:
        return self.prompt_rows + self.decodes

    def with_chunk(self, start: int, end: int) -> "StepWork":
        """Returns this work and the tokens of one sequence from `start` to `end`. A single token is a decode."""
        if end - start == 1:
            return StepWork(self.prompt_rows, self.decodes + 1, self.pairs, self.keys + end, self.encoding)
        return self._replace(prompt_rows=self.prompt_rows + end - start, pairs=self.pairs + pairs_of(start, end))


@dataclass(frozen=True)
class StepCosts:
    prefill: Curve  # rows of one prompt
    decode: Curve  # rows that each draw a token
    pair_seconds: float
    key_seconds: float

    def seconds(self, prompt_rows: int, decodes: int, pairs: float, keys: float) -> float:
        """Returns a step's time. All rows share one pass over the weights, and each decode adds its own work."""
        seconds = _along(self.prefill, prompt_rows + decodes) + pairs * self.pair_seconds + keys * self.key_seconds
        if decodes:
            seconds += _along(self.decode, decodes) - _along(self.prefill, decodes)
        return seconds

    def prompt_seconds(self, start: int, end: int) -> float:
        """Returns what the tokens from `start` to `end` add to steps that are bound by arithmetic."""
        return (end - start) * self.row_seconds + pairs_of(start, end) * self.pair_seconds

    @property
    def lone_seconds(self) -> float:
        """The gap between the tokens of one short stream."""
        return self.decode[0][1]

    @cached_property
    def row_seconds(self) -> float:
        """What one more of a prompt's tokens adds to a long step, without attention."""
        return _last_slope(self.prefill)


def pairs_of(start: int, end: int) -> int:
    """Returns how many keys the tokens from `start` to `end` attend to in all."""
    return (end - start) * (start + end + 1) // 2


def _last_slope(curve: Curve) -> float:
    last = curve[-1]
    earlier = next((point for point in reversed(curve) if 2 * point[0] <= last[0]), curve[0])
    return (last[1] - earlier[1]) / (last[0] - earlier[0])


def _along(curve: Curve, rows: int) -> float:
    """Interpolates a curve linearly. Past its last point, the slope is that of the curve's upper half."""
    if rows >= (last := curve[-1])[0]:
        return last[1] + (rows - last[0]) * _last_slope(curve)
    after = max(1, bisect.bisect_right(curve, (rows, 0.0)))
    (low, low_seconds), (high, high_seconds) = curve[after - 1], curve[after]
    return low_seconds + max(0, rows - low) * (high_seconds - low_seconds) / (high - low)
