"""Has every worker empty its caches, and gathers their answers. No I/O, no clock."""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from baton.protocol import messages as m
from baton.router.state import WorkerState

Results = dict[str, str | None]  # by worker name: what went wrong


@dataclass
class _Reset:
    awaited: dict[str, str]  # names, by worker id
    results: Results
    on_end: Callable[[], None]


class CacheResets:
    def __init__(self, workers: Mapping[str, WorkerState], send: Callable[[str, m.Message], None]) -> None:
        self._workers, self._send = workers, send
        self._numbers = itertools.count()
        self._open: dict[int, _Reset] = {}

    def begin(self, on_end: Callable[[], None], only_images: bool = False) -> Results:
        """Returns the results, which fill in as the workers answer. There must be a worker."""
        awaited = {worker_id: worker.peer.name or worker_id for worker_id, worker in self._workers.items()}
        reset = self._open[number := next(self._numbers)] = _Reset(awaited, {}, on_end)
        reset.results |= dict.fromkeys(awaited.values(), "it has not finished")
        for worker_id in awaited:
            self._send(worker_id, m.ResetCache(number, only_images))
        return reset.results

    def on_result(self, number: int, worker_id: str, problem: str | None) -> None:
        if (reset := self._open.get(number)) and worker_id in reset.awaited:
            reset.results[reset.awaited.pop(worker_id)] = problem
            if not reset.awaited:
                self._open.pop(number).on_end()

    def worker_lost(self, worker_id: str) -> None:
        for number in list(self._open):
            self.on_result(number, worker_id, "it was lost before it answered")
