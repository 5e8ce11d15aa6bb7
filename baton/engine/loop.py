"""The loop that takes an engine through its steps, in workers, the Python API and simulations alike.

A driver waits for an event (a message, a call, the end of a step), handles it, and then calls `EngineLoop.turn`.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol

from baton.engine.engine import Engine
from baton.engine.request_state import ChunkOutput, ScheduledChunk
from baton.protocol.request import Outcome


class LoopCore(Protocol):
    """An engine, and the transport of its requests and outcomes: `WorkerCore` in a cluster, or `LocalCore`."""

    engine: Engine

    def admit(self, now: float) -> None: ...

    def apply(self, chunks: list[ScheduledChunk], outputs: list[ChunkOutput], now: float) -> None: ...

    def send_reports(self) -> None: ...


@dataclass
class EngineLoop:
    """`run_steps` gives steps to the model, which answers each, in order and on the loop's thread, with `apply`."""

    core: LoopCore
    run_steps: Callable[[Iterator[list[ScheduledChunk]]], None]  # each step is planned as it is taken
    clock: Callable[[], float]

    def turn(self) -> None:
        """Admits requests, gives the model every step that can be planned, and reports and saves while it computes."""
        core = self.core
        core.admit(self.clock())
        self.run_steps(iter(core.engine.plan, []))
        core.send_reports()
        for tier in core.engine.kv.tiers:
            tier.save()

    def apply(self, chunks: list[ScheduledChunk], outputs: list[ChunkOutput]) -> None:
        self.core.apply(chunks, outputs, self.clock())


@dataclass
class LocalCore:
    """An engine whose caller, in the same process, adds requests directly and gets each outcome through `deliver`."""

    engine: Engine
    deliver: Callable[[Outcome], None]

    def admit(self, now: float) -> None:
        self.engine.admit(now)

    def apply(self, chunks: list[ScheduledChunk], outputs: list[ChunkOutput], now: float) -> None:
        self.engine.apply(chunks, outputs)
        self.send_reports()  # before the next step is planned, since a stop string may cancel a choice

    def send_reports(self) -> None:
        for outcome in self.engine.take_outcomes():
            self.deliver(outcome)
