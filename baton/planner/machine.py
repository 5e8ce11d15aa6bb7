from collections.abc import Callable
from dataclasses import dataclass

from baton.planner.costs import Costs
from baton.simulation import Clock

_NEGLIGIBLE_SECONDS = 1e-7


@dataclass(slots=True, eq=False)
class _Step:
    seconds_left: float  # if it had the machine to itself
    reading: float  # the share of its time that goes to reading memory
    on_end: Callable[[], None]
    speed: float = 1.0


class Machine:
    """Runs steps. On GPUs each takes its own time; on CPUs they share the cores, and slow each other's reads."""

    def __init__(self, clock: Clock, costs: Costs) -> None:
        self._clock = clock
        self._is_shared = costs.is_on_cpu
        self._cores, self._cores_a_step = costs.hardware.cores, costs.hardware.threads * costs.hardware.ranks
        self._crowding = costs.crowding
        self._steps: list[_Step] = []
        self._updated = 0.0
        self._alarm = 0  # only the newest counts

    def run(self, seconds: float, reading_seconds: float, on_end: Callable[[], None]) -> None:
        if not self._is_shared:
            self._clock.after(seconds, on_end)
            return
        self._catch_up()
        self._steps.append(_Step(seconds, min(1.0, reading_seconds / seconds), on_end))
        self._share_out()

    def interrupt(self, cpu_seconds: float) -> None:
        """Charges short work, which gets a core at once: an idle one, or else one that steps were using."""
        if (steps := self._steps) and (wanted := len(steps) * self._cores_a_step) >= self._cores:
            for step in steps:
                step.seconds_left += cpu_seconds / wanted

    def _catch_up(self) -> None:
        elapsed, self._updated = self._clock.now - self._updated, self._clock.now
        for step in self._steps:
            step.seconds_left -= elapsed * step.speed

    def _share_out(self) -> None:
        self._alarm += 1
        if not (steps := self._steps):
            return
        # A step that is alone takes what was measured, even with more threads than cores.
        at_once = min(len(steps), max(1.0, self._cores / self._cores_a_step))
        others, reading = at_once - 1, sum(step.reading for step in steps)
        for step in steps:
            step.speed = at_once / len(steps)
            if others:
                their_reading = (reading - step.reading) * others / (len(steps) - 1)
                waiting = (self._crowding.decode - self._crowding.prefill) * step.reading * their_reading
                step.speed /= max(1.0, 1 + self._crowding.prefill * min(1.0, others) + waiting)
        self._clock.after(max(0.0, min(step.seconds_left / step.speed for step in steps)), self._on_alarm, self._alarm)

    def _on_alarm(self, alarm: int) -> None:
        if alarm == self._alarm:
            self._catch_up()
            ended = [step for step in self._steps if step.seconds_left < _NEGLIGIBLE_SECONDS]
            self._steps = [step for step in self._steps if step not in ended]
            self._share_out()
            for step in ended:
                step.on_end()
