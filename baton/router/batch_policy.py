"""Chooses how a batch request is divided between the roles. It has no target, so the aim is that no worker idles."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from baton.router.latency_policy import MOST_LENT_ROOM, Cheapest, Choice
from baton.router.settings import RouterSettings
from baton.router.state import Reason, WorkerState
from baton.router.worker_table import Columns


def with_batch_load(columns: Columns, workers: Sequence[WorkerState]) -> Columns:
    """Adds the batch requests to the workers' loads. No worker counts as full: waiting beats a lost cache hit."""
    loads = [worker.batch for worker in workers]
    return columns._replace(
        streams=columns.streams + [len(load.streams) for load in loads],
        backlog_tokens=columns.backlog_tokens + [load.backlog.tokens for load in loads],
        requests=columns.requests + [load.requests for load in loads],
        prompt_tokens=columns.prompt_tokens + [load.prompt_tokens for load in loads],
        batch_slots=np.full(len(loads), np.inf),
    )


@dataclass
class BatchPolicy:
    """Decides one request, after each role's `router.type` has picked its worker."""

    settings: RouterSettings
    workers: Sequence[WorkerState]
    columns: Columns  # with the batch load
    prefill_costs: np.ndarray  # of this prompt and the queue before it
    cheapest: Cheapest

    def choose(self, context: int, generation: int, generations: np.ndarray, can_finish: np.ndarray) -> Choice:
        # On shared cores a handoff gains nothing, and a second batch would only read the weights twice.
        shares_cores = 0 != self.columns.cores_id[context] == self.columns.cores_id[generation]
        if self.settings.prefills_by_latency:
            local = self.cheapest(generations, self.prefill_costs)
            if shares_cores or self.prefill_costs[local] < self.prefill_costs[context]:
                return Choice(None, local, Reason.BACKFILL)
        has_room = can_finish[context] and self._fullness(context) < MOST_LENT_ROOM and not shares_cores
        if self.settings.places_by_latency and has_room and self._fullness(generation) >= 1:
            return Choice(None, context, Reason.BACKFILL)
        return Choice(context, generation, Reason.HANDOFF)

    def _fullness(self, position: int) -> float:
        return float(self.columns.streams[position]) / self.workers[position].limits.max_batch_size
