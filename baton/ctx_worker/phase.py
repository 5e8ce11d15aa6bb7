"""The context worker's side of a handoff. A plain state machine: the time is passed in."""

import math
from dataclasses import dataclass

from baton.engine.blocks import Holder
from baton.engine.engine import Engine
from baton.engine.scheduler import Chunk
from baton.engine.sequence import Phase, Sequence
from baton.protocol.messages import Confirm, Confirmed, Lapsed, LeaseMessage, Offer, Renew
from baton.protocol.request import Request


@dataclass
class Lease:
    """Keeps a prompt's blocks as they are for one reader. Once it has lapsed it is gone for good."""

    sequence: Sequence
    reader: str
    offered_blocks: int = 0
    deadline: float = math.inf  # it runs from the first offer


class ContextPhase:
    def __init__(self, engine: Engine, lease_seconds: float) -> None:
        self.leases: dict[str, Lease] = {}
        self._engine = engine
        self._lease_seconds = lease_seconds

    def start(self, request: Request, reader: str) -> None:
        self.leases[request.id] = Lease(self._engine.add(request, Phase.CONTEXT), reader)

    def offer(self, chunks: list[Chunk], now: float) -> list[Offer]:
        """Offers the blocks that a step has finished. Call it before the engine applies that step and frees them."""
        offers = []
        layout = self._engine.layout
        for chunk in chunks:
            request_id = chunk.sequence.request.id
            if lease := self.leases.get(request_id):
                first = lease.offered_blocks
                ready = layout.blocks_for(chunk.end) if chunk.samples else chunk.end // layout.tokens_per_block
                if ready > first:
                    if first == 0:
                        chunk.sequence.reservation.hold(Holder.LEASE)
                        lease.deadline = now + self._lease_seconds
                    lease.offered_blocks = ready
                    offers.append(
                        Offer(request_id, first, chunk.sequence.reservation.blocks[first:ready], self._lease_seconds)
                    )
        return offers

    def on_message(self, sender: str, message: LeaseMessage, now: float) -> Confirmed | Lapsed | None:
        lease = self.leases.get(message.request_id)
        if lease is None or lease.reader != sender:
            return Lapsed(message.request_id)
        if now > lease.deadline:
            self.end_lease(message.request_id)
            return Lapsed(message.request_id)
        if isinstance(message, Renew):
            lease.deadline = now + self._lease_seconds
            return None
        self.end_lease(message.request_id)
        return Confirmed(message.request_id) if isinstance(message, Confirm) else None

    def expire(self, now: float) -> None:
        for request_id in [request_id for request_id, lease in self.leases.items() if now > lease.deadline]:
            self.end_lease(request_id)

    def end_lease(self, request_id: str) -> None:
        lease = self.leases.pop(request_id, None)
        if lease and lease.offered_blocks:
            lease.sequence.reservation.release(Holder.LEASE)
