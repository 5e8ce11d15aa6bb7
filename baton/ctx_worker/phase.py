"""The context worker's side of a handoff. A plain state machine: the time is passed in."""

import math
from dataclasses import dataclass, field

from baton.engine.engine import Engine
from baton.engine.request_state import Phase, RequestState, ScheduledChunk, Sequence
from baton.kv_cache.block_pool import Holder
from baton.protocol.messages import Confirm, Confirmed, Lapsed, LeaseMessage, Offer, Prefill, Renew


@dataclass
class Lease:
    """A promise to keep a prompt's blocks unchanged for one reader. A lease that has lapsed cannot be renewed."""

    req_state: RequestState
    reader: str
    next_block: int  # the reader has the logical blocks before it, or was offered them
    blocks: set[int] = field(default_factory=set)  # that were offered
    is_holding: bool = False
    deadline: float = math.inf  # it runs from the first offer


class ContextPhase:
    def __init__(self, engine: Engine, lease_seconds: float) -> None:
        self.leases: dict[str, Lease] = {}
        self._engine = engine
        self._lease_seconds = lease_seconds

    def start(self, command: Prefill) -> None:
        req_state = self._engine.add(command.request, Phase.CONTEXT, command.generated, terms=command.terms)
        req_state.is_head = command.is_head
        self.leases[command.request.id] = Lease(req_state, command.reader, command.held)

    def may_read(self, reader: str, request_id: str, blocks: range) -> bool:
        """Returns whether a lease covers a read. This changes nothing, so the transceiver's thread may call it."""
        lease = self.leases.get(request_id)
        return lease is not None and lease.reader == reader and lease.blocks.issuperset(blocks)

    def offer(self, chunks: list[ScheduledChunk], now: float) -> list[Offer]:
        """Offers the blocks that a step has finished. Call it before the engine applies that step and frees them."""
        offers = []
        layout = self._engine.layout
        for chunk in chunks:
            request = chunk.req_state.request
            lease = self.leases.get(request.id)
            ready = layout.logical_blocks_for(chunk.end) if chunk.samplers else chunk.end // layout.tokens_per_block
            if lease and ready > lease.next_block and not chunk.encoding:
                if not lease.is_holding:
                    chunk.req_state.reservation.hold(Holder.LEASE)
                    lease.is_holding = True
                offers.append(self.offer_until(lease, chunk.sequence, ready, bool(chunk.samplers), now))
        return offers

    def offer_until(self, lease: Lease, sequence: Sequence, end: int, is_last: bool, now: float) -> Offer:
        """Offers the sequence's logical blocks up to `end`. The last offer also has any recurrent state."""
        layout, first = self._engine.layout, lease.next_block
        blocks = [sequence.blocks[entry] for entry in layout.entries_read(first, end, lease.req_state.context_tokens)]
        if is_last and sequence.state:
            blocks += sequence.state.blocks[: layout.state_blocks()]
        lease.blocks.update(blocks)
        lease.next_block, lease.deadline = end, min(lease.deadline, now + self._lease_seconds)
        return Offer(lease.req_state.request.id, first, end, blocks, self._lease_seconds)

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
        if lease and lease.is_holding:
            lease.req_state.reservation.release(Holder.LEASE)
