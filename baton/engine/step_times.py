"""Predicts a step's time, from passes that are timed at the start and from the real steps since."""

import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass

from baton.protocol.step_costs import Curve, StepCosts, StepWork

_ROUNDS = 2
_LONGEST_IN_LONE_STEPS = 4  # a pass that takes this long is bound by arithmetic, so longer ones follow from it
_PATIENCE_SECONDS = 3.0
_KEY_IN_PAIRS = 4  # a decode's one query cannot fill the tiles of attention
_MEMORY_STEPS = 256  # after this many, an unused correction is forgotten, so that a size that was slow is tried again
_LEAST_WEIGHT = 0.1
_LEAST_SECONDS = 1e-9  # a small model's measured curve can end flat
_SCALING = 0.7  # until it is measured, time goes with the threads to the minus this power


def measure_costs(
    run: Callable[[int, int], object], most_rows: int, most_decodes: int, pair_share: float, key_share: float
) -> StepCosts:
    """Times `run(rows, rows with logits)`.

    `pair_share` is one attended key's arithmetic over that of a row, and `key_share` its bytes over the weights'.
    """
    deadline = time.perf_counter() + _PATIENCE_SECONDS

    def timed(rows: int, drawn: int) -> float:
        times: list[float] = []
        while len(times) < _ROUNDS + (rows == 1) and not (times and time.perf_counter() > deadline):
            start = time.perf_counter()
            run(min(rows, most_rows), min(drawn, most_rows))
            times.append(time.perf_counter() - start)
        return min(times)

    prefill, rows = [(1, timed(1, 1))], 1
    while rows == 1 or (rows < most_rows and prefill[-1][1] < _LONGEST_IN_LONE_STEPS * prefill[0][1]):
        rows = max(2, min(2 * rows, most_rows))
        prefill.append((rows, timed(rows, 1)))
        if time.perf_counter() > deadline:
            break
    prefill = _rising(prefill)
    # What drawing adds is taken to grow evenly with the rows that draw.
    drawn, undrawn_seconds = max((point for point in prefill if point[0] <= most_decodes), key=lambda point: point[0])
    draw_seconds = max(0.0, timed(drawn, drawn) - undrawn_seconds) / (drawn - 1) if drawn > 1 else 0.0
    decode = [(rows, seconds + (rows - 1) * draw_seconds) for rows, seconds in prefill]
    pair_seconds = pair_share * StepCosts(prefill, decode, 0.0, 0.0).row_seconds
    return StepCosts(prefill, decode, pair_seconds, max(_KEY_IN_PAIRS * pair_seconds, key_share * prefill[0][1]))


def _rising(curve: Curve) -> Curve:
    """Returns a curve that always rises. Noise only ever adds time, so it is the earlier points that come down."""
    backwards = itertools.accumulate((seconds for _, seconds in reversed(curve)), lambda later, s: min(s, 0.99 * later))
    return list(zip((rows for rows, _ in curve), reversed(list(backwards)), strict=True))


@dataclass(slots=True)
class _Correction:
    ratio: float  # of real to predicted seconds
    count: int = 0
    last_step: int = 0


class StepTimes:
    """Corrects `costs`, which hold for `threads` threads, by each number of threads and each doubling of the rows."""

    def __init__(self, costs: StepCosts, threads: int = 1) -> None:
        self.threads = threads
        self._costs = costs
        self._lone_seconds = costs.lone_seconds
        self._steps = 0
        self._by_size: dict[tuple[int, int], _Correction] = {}
        self._latest = {threads: _Correction(1.0)}  # by threads
        self._encoding: dict[int, _Correction] = {}  # likewise; a vision tower has a speed of its own

    def seconds(self, work: StepWork, threads: int) -> float:
        seconds = work.encoding * self.encoding_seconds(threads) if work.encoding else 0.0
        if work.encoding and not work.rows:
            return seconds
        return seconds + self._predicted(work) * self._ratio(work.rows, threads)

    def encoding_seconds(self, threads: int) -> float:
        """Returns the time of as much encoding as has the arithmetic of one token of prefill."""
        known = self._encoding.get(threads)
        return max(self._costs.row_seconds, _LEAST_SECONDS) * (known.ratio if known else self.threads / threads)

    def note(self, work: StepWork, threads: int, seconds: float) -> None:
        """Learns from a step that had these threads throughout. One stall moves a prediction only a little."""
        if work.encoding:
            self._note_encoding(work, threads, seconds)
            return
        self._steps += 1
        key, expected = (threads, (work.rows - 1).bit_length()), self._ratio(work.rows, threads)
        if not self._is_fresh(self._by_size.get(key)):
            self._by_size[key] = _Correction(expected)
        correction = self._latest[threads] = self._by_size[key]
        correction.count, correction.last_step = correction.count + 1, self._steps
        ratio = min(seconds / self._predicted(work), 1.5 * expected)
        correction.ratio += (ratio - correction.ratio) * max(_LEAST_WEIGHT, 1 / (correction.count + 1))
        if work.rows == 1 and threads == self.threads:  # it creeps towards the median, but falls fast from far above
            lone, known = seconds * self._costs.lone_seconds / self._predicted(work), self._lone_seconds
            self._lone_seconds *= 0.9 if lone < 0.7 * known else 0.997 if lone < known else 1.002

    def costs(self) -> StepCosts:
        """Returns the present costs with all the threads."""
        if not self._steps:
            return self._costs

        def corrected(curve: Curve) -> Curve:
            rest = [(rows, seconds * ratio) for rows, seconds in curve[1:]]
            return [(1, self._lone_seconds), *rest]

        # One ratio for all sizes, or noise between neighbouring points would show as a slope.
        costs, largest = (
            self._costs,
            max((size for each, size in list(self._by_size) if each == self.threads), default=0),
        )
        ratio = self._ratio(1 << largest, self.threads)
        attention = ratio * costs.pair_seconds, ratio * costs.key_seconds
        return StepCosts(_never_falling(corrected(costs.prefill)), _never_falling(corrected(costs.decode)), *attention)

    def _predicted(self, work: StepWork) -> float:
        return self._costs.seconds(work.prompt_rows, work.decodes, work.pairs, work.keys)

    def _note_encoding(self, work: StepWork, threads: int, seconds: float) -> None:
        correction = self._encoding.setdefault(threads, _Correction(self.threads / threads))
        expected = work.encoding * self.encoding_seconds(threads)
        error = min(1.5, max(0.5, (seconds - self.seconds(work, threads) + expected) / expected))
        correction.count += 1
        correction.ratio *= 1 + (error - 1) * max(_LEAST_WEIGHT, 1 / (correction.count + 1))

    def _is_fresh(self, correction: _Correction | None) -> bool:
        return correction is not None and self._steps - correction.last_step < _MEMORY_STEPS

    def _ratio(self, rows: int, threads: int) -> float:
        for correction in self._by_size.get((threads, (rows - 1).bit_length())), self._latest.get(threads):
            if correction and self._is_fresh(correction):
                return correction.ratio
        return float(self._latest[self.threads].ratio * (self.threads / threads) ** _SCALING)


def _never_falling(curve: Curve) -> Curve:
    seconds = itertools.accumulate((seconds for _, seconds in curve), lambda earlier, own: max(own, 1.01 * earlier))
    return list(zip((rows for rows, _ in curve), seconds, strict=True))
