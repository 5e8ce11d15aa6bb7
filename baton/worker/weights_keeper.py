"""Keeps the versions of the weights that a worker's routers need, and sleeps once all do. No I/O, no clock."""

import math
from collections.abc import Callable
from functools import partial
from typing import Protocol

from baton.engine.engine import Engine
from baton.protocol import messages as m

_RETRY_SECONDS = 30.0  # after which weights that did not load are tried again


class ModelLoader(Protocol):
    """Changes what a model holds. A load runs beside the steps, and calls `then` as a later event of the loop."""

    def load_weights(self, source: str, then: Callable[[str, str | None], None]) -> None:
        """`then` gets the weights' id, or else what went wrong. An empty source is the one that it started from."""

    def drop_weights(self, weights_id: str) -> None: ...

    def load_adapter(self, slot: int, adapter_id: str, data: bytes, then: Callable[[str | None], None]) -> None: ...

    def keep_pool(self, is_kept: bool) -> str | None:
        """Frees the KV pool's memory or takes it back, and returns what prevented that."""


class WeightsKeeper:
    def __init__(self, engine: Engine, loader: ModelLoader, start_id: str) -> None:
        self.on_change: Callable[[], None] = lambda: None
        self.is_asleep = False
        self._engine, self._loader, self._start_id = engine, loader, start_id
        self._holds: dict[object, m.Hold] = {}  # by owner
        self._sources = {start_id: ""}  # of the versions in memory
        self._trials: dict[str, str] = {}
        self._problems: dict[str, str] = {}
        self._is_loading = False
        self._retry_at = math.inf
        self._is_settled, self._has_work = True, False
        self._publish()

    def holdings(self, owner: object) -> m.Holdings:
        state = list(self._sources), dict(self._trials), dict(self._problems), self.is_asleep, self._is_settled
        return m.Holdings(hold.number if (hold := self._holds.get(owner)) else 0, *state)

    def join(self, owner: object) -> None:
        """Adds an owner that needs things as they are, until its first `hold`."""
        self._holds[owner] = m.Hold(0, dict(self._sources), self.is_asleep)
        self._has_work = True

    def hold(self, owner: object, hold: m.Hold) -> None:
        self._holds[owner], self._retry_at = hold, -math.inf
        self._is_settled, self._has_work = False, True

    def leave(self, owner: object) -> None:
        self._holds.pop(owner, None)
        self._has_work = True

    def turn(self, now: float) -> None:
        """Does the next thing that brings the worker nearer to what its owners need. With none, it stays as it is."""
        if not (self._holds and (self._has_work or now >= self._retry_at)):
            return
        before, wanted = self._state(), self._wanted()
        self._trials = {name: found for name, found in self._trials.items() if name in wanted}
        is_kept = (lambda key: key.startswith(m.TRIAL_MARK)) if now >= self._retry_at else (lambda key: True)
        self._problems = {key: problem for key, problem in self._problems.items() if key in wanted and is_kept(key)}
        spare = self._sources.keys() - wanted.keys() - {*self._trials.values()}
        in_use = {each or self._start_id for each in self._engine.weights_in_use()} if spare else set()
        for weights_id in spare - in_use:
            self._loader.drop_weights(weights_id)
            del self._sources[weights_id]
        is_due_to_sleep = self._follow_sleep(wanted)
        known = self._sources.keys() | self._trials.keys() | self._problems.keys()
        missing = [key for key in wanted if key not in known]
        if missing and not self._is_loading:
            self._load(missing[0], wanted[missing[0]])
        if not self._problems:
            self._retry_at = math.inf
        elif not now < self._retry_at < math.inf:
            self._retry_at = now + _RETRY_SECONDS
        self._is_settled, self._has_work = not (missing or is_due_to_sleep), bool(spare & in_use or is_due_to_sleep)
        if self._state() != before:
            self._publish()

    def _wanted(self) -> dict[str, str]:
        return {key: source for hold in self._holds.values() for key, source in hold.weights.items()}

    def _state(self) -> object:
        return [*self._sources], dict(self._trials), dict(self._problems), self.is_asleep, self._is_settled

    def _follow_sleep(self, wanted: dict[str, str]) -> bool:
        """Sleeps or wakes as the owners ask. Returns whether it still has to wait for the pool to be idle."""
        engine, should_sleep = self._engine, all(hold.is_asleep for hold in self._holds.values())
        if should_sleep == self.is_asleep or (self.is_asleep and wanted and wanted.keys() <= self._problems.keys()):
            return False
        if should_sleep and (engine.req_states or engine.is_stepping or not engine.kv.is_idle):
            return True
        if problem := self._loader.keep_pool(not should_sleep):
            self._problems |= dict.fromkeys(wanted, problem)
        else:
            self.is_asleep = should_sleep
            engine.kv.set_closed(should_sleep)
        return False

    def _load(self, key: str, source: str) -> None:
        self._is_loading = True
        self._loader.load_weights(source, partial(self._on_loaded, key, source))

    def _on_loaded(self, key: str, source: str, weights_id: str, problem: str | None) -> None:
        self._is_loading, self._has_work = False, True
        if problem:
            self._problems[key] = problem
        elif key.startswith(m.TRIAL_MARK):
            self._trials[key] = weights_id
        elif weights_id != key:
            self._problems[key] = f"{source or 'its model folder'} no longer holds the weights that were loaded from it"
        if not problem:
            self._sources[weights_id] = source
        self._publish()

    def _publish(self) -> None:
        usable = set() if self.is_asleep else {*self._sources}
        self._engine.weights = usable | {""} if self._start_id in usable else usable
        self.on_change()
