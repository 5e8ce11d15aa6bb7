"""Offers a worker's cached prefixes to its peers, under the same leases as a handoff's. No I/O, no clock."""

from dataclasses import replace

from baton.ctx_worker.phase import ContextPhase, Lease
from baton.engine.engine import Engine
from baton.engine.request_state import Phase, RequestState, RequestStatus, Sequence
from baton.kv_cache.block_pool import Holder
from baton.protocol import messages as m


class CachedPrefixes:
    """A prefix in a tier is first loaded into the pool. It never waits for room: the reader can compute it."""

    def __init__(self, engine: Engine, context: ContextPhase) -> None:
        self._engine, self._context = engine, context
        self._ready: list[tuple[Lease, m.Reply, bool]] = []

    def on_ask(self, reader: str, ask: m.AskPrefix, reply: m.Reply) -> None:
        is_open = self._engine.loader.peers and ask.request.id not in self._context.leases
        req_state = self._reserve(ask) if is_open else None
        if req_state is None:
            reply(m.Lapsed(ask.request.id))
            return
        req_state.reservation.hold(Holder.LEASE)
        lease = self._context.leases[ask.request.id] = Lease(req_state, reader, ask.first, is_holding=True)
        if not self._engine.loader.begin(req_state, lambda is_intact: self._ready.append((lease, reply, is_intact))):
            self._ready.append((lease, reply, True))

    def offer_ready(self, now: float) -> None:
        while self._ready:
            lease, reply, is_intact = self._ready.pop(0)
            req_state, request_id = lease.req_state, lease.req_state.request.id
            end = req_state.lead.computed // self._engine.layout.tokens_per_block
            if self._context.leases.get(request_id) is lease:
                if is_intact and end > lease.next_block:
                    req_state.context_tokens = req_state.lead.computed
                    reply(m.PrefixOffered(self._context.offer_until(lease, req_state.lead, end, True, now)))
                else:
                    self._context.end_lease(request_id)
                    reply(m.Lapsed(request_id))
            req_state.reservation.release(Holder.REQUEST)

    def _reserve(self, ask: m.AskPrefix) -> RequestState | None:
        """Returns a request that is in no queue, and holds the longest hit's blocks or the room for them."""
        kv, request = self._engine.kv, ask.request
        req_state = RequestState(request, Phase.CONTEXT, status=RequestStatus.RECEIVING)
        req_state.sequences = [Sequence(request.prompt)]
        found = [manager.tokens_found(req_state) for manager in kv.managers]
        if (tokens := max(found)) <= ask.first * self._engine.layout.tokens_per_block or tokens < request.source_tokens:
            return None
        req_state.kv_rank, req_state.lead.tokens = found.index(tokens), request.prompt[: tokens + 1]
        req_state.request = replace(request, prompt=req_state.lead.tokens)
        return req_state if kv.of(req_state).reserve(req_state, tokens) else None
