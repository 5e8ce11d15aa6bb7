"""Chooses the workers for a request."""

from collections.abc import Collection
from dataclasses import dataclass
from enum import StrEnum

from baton.protocol.messages import Peer


class Role(StrEnum):
    CONTEXT = "context"
    GENERATION = "generation"


@dataclass(eq=False)
class Candidate:
    """A live worker, as placement sees it."""

    peer: Peer
    roles: frozenset[Role]
    max_seq_len: int
    requests: int = 0  # that it is working on for this router
    last_chosen: int = 0


class Placement:
    """The least loaded worker of a role; among equals, the one that has waited longest."""

    def __init__(self) -> None:
        self._choices = 0

    def choose(self, workers: Collection[Candidate], role: Role, tokens: int) -> Candidate | None:
        able = [worker for worker in workers if role in worker.roles and tokens <= worker.max_seq_len]
        chosen = min(able, key=lambda worker: (worker.requests, worker.last_chosen), default=None)
        if chosen:
            self._choices += 1
            chosen.last_chosen = self._choices
        return chosen
