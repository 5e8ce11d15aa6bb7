"""Tracks which versions of the weights a router needs, and which of its workers have them. No I/O, no clock.

A request names its version, and goes only to workers that have that. So nothing that happens during a swap can mix
two. The router tells each worker all that it needs, so one that joins late or again catches up by itself.
"""

import itertools
import logging
import uuid
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from baton.protocol import messages as m
from baton.router.state import WorkerState

_log = logging.getLogger(__name__)
MAX_VERSIONS = 4  # in a worker's memory at once
_MOST_LOSSES = 2  # of one worker during a trial, which may be what ends it


@dataclass(eq=False)
class Trial:
    """A checkpoint that every worker is loading. It ends with `weights` or with a `problem`."""

    name: str
    source: str
    losses: Counter[str]
    weights: m.WeightsRef | None = None
    problem: str | None = None

    @property
    def has_ended(self) -> bool:
        return bool(self.weights or self.problem)


class WeightVersions:
    def __init__(self, workers: Mapping[str, WorkerState], send: Callable[[WorkerState, m.Message], None]) -> None:
        self.current = m.WeightsRef()  # of new requests. At first it is what the first worker started with
        self.swaps = 0
        self.trial: Trial | None = None
        self.sleep_level = 0  # 1 frees the KV pools, and 2 the weights too
        self.lacking: set[WorkerState] = set()  # workers that cannot serve every version in use
        self._workers, self._send = workers, send
        self._retired: dict[str, str] = {}  # the sources of earlier versions that still have users
        self._users = Counter[str]()
        self._numbers = itertools.count(1)

    @property
    def users(self) -> int:
        return self._users.total()

    @property
    def count(self) -> int:
        return 1 + len(self._retired)

    @property
    def is_settled(self) -> bool:
        return all(w.holdings.number == w.hold.number and w.holdings.is_settled for w in self._workers.values())

    def pin(self, weights_id: str) -> None:
        self._users[weights_id] += 1

    def unpin(self, weights_id: str) -> None:
        self._users[weights_id] -= 1
        if not self._users[weights_id]:
            del self._users[weights_id]
            if self._retired.pop(weights_id, None) is not None:
                self._tell_all()

    def begin_trial(self, source: str) -> Trial:
        self.trial = trial = Trial(m.TRIAL_MARK + uuid.uuid4().hex, source, Counter())
        self._tell_all()
        return trial

    def end_trial(self) -> None:
        self.trial = None
        self._tell_all()

    def set(self, weights: m.WeightsRef | None, sleep_level: int) -> None:
        """Changes the version of new requests, unless `weights` is None, and how deeply the workers sleep."""
        if weights:
            if self._users[self.current.id]:
                self._retired[self.current.id] = self.current.source
            self._retired.pop(weights.id, None)
            self.current, self.swaps = weights, self.swaps + 1
        self.sleep_level = sleep_level
        self._tell_all()

    def is_awaited(self, weights_id: str) -> bool:
        """Whether a worker lacks a version, and has yet to fail to load it."""
        return any(not each.has(weights_id) and weights_id not in each.holdings.problems for each in self.lacking)

    def problem_with(self, weights_id: str) -> str | None:
        """Returns why no worker can serve a version, if none can."""
        problems = [each.holdings.problems.get(weights_id) for each in self.lacking if not each.has(weights_id)]
        is_hopeless = problems and all(problems) and len(problems) == len(self._workers)
        return f"no worker can load the weights: {problems[0]}" if is_hopeless else None

    def worker_joined(self, worker: WorkerState) -> None:
        welcome = worker.limits
        if not self.current.id:
            self.current = m.WeightsRef(welcome.model_id)
        worker.holdings = welcome.holdings
        worker.hold = m.Hold(0, dict.fromkeys(welcome.holdings.weights, ""), welcome.holdings.is_asleep)
        self._tell(worker)
        self._update(worker)

    def worker_lost(self, worker: WorkerState) -> None:
        self.lacking.discard(worker)
        if (trial := self.trial) and not trial.has_ended:
            trial.losses[name := worker.peer.name or worker.peer.id] += 1
            if trial.losses[name] == _MOST_LOSSES:
                trial.problem = f"{name} was lost {_MOST_LOSSES} times while it loaded them"
        self._judge_trial()

    def on_holdings(self, worker: WorkerState, holdings: m.Holdings) -> None:
        if holdings.number != worker.hold.number:  # it may since have dropped what this lists
            return
        for key, problem in holdings.problems.items() - worker.holdings.problems.items():
            if key in worker.hold.weights and not key.startswith(m.TRIAL_MARK):
                _log.warning("%s cannot serve the cluster's weights: %s", worker.peer.name, problem)
        worker.holdings = holdings
        worker.weights = frozenset(holdings.weights)
        self._update(worker)
        self._judge_trial()

    def _wanted(self) -> dict[str, str]:
        wanted = {} if self.sleep_level == 2 else self._retired | {self.current.id: self.current.source}
        return wanted | {self.trial.name: self.trial.source} if self.trial else wanted

    def _tell_all(self) -> None:
        for worker in self._workers.values():
            self._tell(worker)
            self._update(worker)

    def _tell(self, worker: WorkerState) -> None:
        wanted, is_asleep, told = self._wanted(), self.sleep_level > 0, worker.hold
        if (wanted, is_asleep) != (told.weights, told.is_asleep):
            worker.hold = m.Hold(next(self._numbers), wanted, is_asleep)
            self._send(worker, worker.hold)

    def _update(self, worker: WorkerState) -> None:
        """Counts on only what the worker has reported, and has been asked to keep ever since."""
        hold, holdings = worker.hold, worker.holdings
        kept = {holdings.trials.get(key, key) for key in hold.weights}
        worker.weights = frozenset() if hold.is_asleep or holdings.is_asleep else worker.weights & kept
        if all(map(worker.has, [self.current.id, *self._retired])):
            self.lacking.discard(worker)
        else:
            self.lacking.add(worker)

    def _judge_trial(self) -> None:
        if not (trial := self.trial) or trial.has_ended:
            return
        found: dict[str | None, str] = {}
        for worker in self._workers.values():
            if problem := worker.holdings.problems.get(trial.name):
                trial.problem = f"{worker.peer.name}: {problem}"
                return
            found[worker.holdings.trials.get(trial.name)] = worker.peer.name
        if found and None not in found:
            if len(found) > 1:
                trial.problem = f"{' and '.join([*found.values()][:2])} found different weights at {trial.source}"
            else:
                trial.weights = m.WeightsRef(str(*found), trial.source)
