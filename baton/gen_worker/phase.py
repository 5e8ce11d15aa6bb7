"""The generation worker's side of a handoff. A plain state machine: the time is passed in, and calls go out."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto

from baton.engine.engine import Engine
from baton.engine.request_state import Phase, RequestState, RequestStatus
from baton.errors import printable
from baton.kv_cache.source import KVLoad
from baton.protocol import messages as m
from baton.transfer.interface import Read, Transceiver, read_of

_log = logging.getLogger(__name__)


class HandoffStage(Enum):
    PULLING = auto()
    CONFIRMING = auto()
    CONFIRMED = auto()
    GIVEN_UP = auto()


_NEXT = {
    HandoffStage.PULLING: {HandoffStage.CONFIRMING, HandoffStage.GIVEN_UP},
    HandoffStage.CONFIRMING: {HandoffStage.CONFIRMED, HandoffStage.GIVEN_UP},
    HandoffStage.CONFIRMED: set(),
    HandoffStage.GIVEN_UP: set(),
}


@dataclass(eq=False)
class Handoff:
    req_state: RequestState
    prompt_blocks: int
    stage: HandoffStage = HandoffStage.PULLING
    source: m.Peer | None = None  # from the first offer on
    next_block: int = 0  # those before it were cached here, or have been offered
    pulled_blocks: int = 0
    first_tokens: m.Decode | None = None
    reads: set[Read] = field(default_factory=set)
    deadline: float = math.inf  # for the next answer from the source
    renew_at: float = math.inf
    renew_seconds: float = math.inf
    first_read_at: float = math.inf
    last_read_at: float = -math.inf  # when reads last began or ended
    read_seconds: float = 0.0  # with any under way

    @property
    def id(self) -> str:
        return self.req_state.request.id

    @property
    def is_open(self) -> bool:
        return bool(_NEXT[self.stage])

    def move_to(self, stage: HandoffStage) -> None:
        assert stage in _NEXT[self.stage], f"{self.stage} cannot become {stage}"
        self.stage = stage


@dataclass(eq=False)
class GenerationPhase:
    """Pulls each prompt's KV from its context worker.

    The KV is used only once the context worker has confirmed its lease. After any failure, the prompt is recomputed.
    """

    _engine: Engine
    _transceiver: Transceiver
    send: Callable[[m.Peer, m.Message], None]
    timeout_seconds: float
    _arithmetic_id: str = ""

    def __post_init__(self) -> None:
        self.handoffs: dict[str, Handoff] = {}
        self.blocks_received = self.recomputed_requests = 0
        self.on_handoff: Callable[[Handoff, bool], None] = lambda handoff, has_kv: None
        # A read outlives a handoff that was given up, and keeps its target blocks out of the pool until it ends.
        self._reads: dict[Read, tuple[Handoff, KVLoad]] = {}

    def start(self, command: m.Reserve) -> None:
        req_state = self._engine.add(
            command.request, Phase.GENERATION, command.generated, terms=command.terms, tail_tokens=command.tail_tokens
        )
        prompt_blocks = self._engine.layout.logical_blocks_for(req_state.context_tokens)
        self.handoffs[command.request.id] = Handoff(req_state, prompt_blocks)

    def on_admitted(self, req_state: RequestState) -> int:
        """Returns how many of the prompt's logical blocks this worker has cached. The last is never among them."""
        handoff = self.handoffs[req_state.request.id]
        handoff.next_block = req_state.lead.computed // self._engine.layout.tokens_per_block
        self._engine.expect_pull(req_state)
        return handoff.next_block

    def on_offer(self, offer: m.Offer, source: m.Peer, now: float) -> None:
        handoff = self.handoffs.get(offer.request_id)
        if handoff is None or handoff.stage is not HandoffStage.PULLING:
            return
        if handoff.req_state.status is not RequestStatus.RECEIVING:
            return
        if handoff.source is None:
            handoff.source, handoff.renew_seconds = source, offer.lease_seconds / m.RENEWALS_PER_LEASE
            handoff.renew_at = now + handoff.renew_seconds
        if not offer.first == handoff.next_block < offer.end <= handoff.prompt_blocks:
            self._fail(handoff, "an offer went missing")
            return
        handoff.next_block = offer.end
        was_reading = bool(handoff.reads)
        self._pull(handoff, handoff.source, offer)
        if handoff.reads and not was_reading:
            handoff.first_read_at, handoff.last_read_at = min(handoff.first_read_at, now), now
            handoff.deadline = now + self.timeout_seconds

    def _pull(self, handoff: Handoff, source: m.Peer, offer: m.Offer) -> None:
        load = self._engine.kv.of(handoff.req_state).begin_load(handoff.req_state, offer.end)
        if len(offer.blocks) == len(load.blocks) > 0:
            read = read_of(source, offer, load, self._engine.layout)
            handoff.reads.add(read)
            handoff.pulled_blocks += len(offer.blocks)
            self._reads[read] = handoff, load
            self._transceiver.start(read)
            return
        load.end()
        if offer.blocks or load.blocks:  # with neither, all of the offer is behind the window
            self._fail(handoff, f"it offered {len(offer.blocks)} blocks for {len(load.blocks)}")

    def on_read_end(self, read: Read, error: str | None, now: float) -> None:
        handoff, load = self._reads.pop(read)
        handoff.reads.remove(read)
        load.end()
        if not handoff.reads:
            handoff.read_seconds, handoff.last_read_at = handoff.read_seconds + now - handoff.last_read_at, now
        if not handoff.is_open:
            return
        if error:
            self._fail(handoff, error)
            return
        all_offered = handoff.next_block == handoff.prompt_blocks
        handoff.deadline = now + self.timeout_seconds if handoff.reads or all_offered else math.inf
        if all_offered and not handoff.reads:
            handoff.move_to(HandoffStage.CONFIRMING)
            self.send(read.source, m.Confirm(handoff.id))

    def on_lease_reply(self, sender: str, reply: m.Confirmed | m.Lapsed) -> None:
        handoff = self.handoffs.get(reply.request_id)
        if handoff is None or not handoff.is_open or handoff.source is None:
            return
        if isinstance(reply, m.Lapsed):
            self._fail(handoff, "its lease lapsed")
        elif handoff.stage is HandoffStage.CONFIRMING and sender == handoff.source.id:
            handoff.move_to(HandoffStage.CONFIRMED)
            self.blocks_received += handoff.pulled_blocks
            handoff.req_state.is_cacheable &= handoff.source.arithmetic_id == self._arithmetic_id
            self._hand_to_engine(handoff)

    def on_first_tokens(self, message: m.Decode) -> None:
        handoff = self.handoffs.get(message.request_id)
        if handoff is None or handoff.first_tokens or handoff.req_state.status is not RequestStatus.RECEIVING:
            return
        handoff.first_tokens = message
        if handoff.is_open and handoff.next_block < handoff.prompt_blocks:
            self._fail(handoff, "its last blocks were never offered")
        else:
            self._hand_to_engine(handoff)

    def tick(self, now: float) -> None:
        for handoff in [handoff for handoff in self.handoffs.values() if handoff.source and handoff.is_open]:
            if now > handoff.deadline:
                self._fail(handoff, f"no answer in {self.timeout_seconds:g} s")
            elif now >= handoff.renew_at and handoff.stage is HandoffStage.PULLING and handoff.source:
                handoff.renew_at = now + handoff.renew_seconds
                self.send(handoff.source, m.Renew(handoff.id))

    def cancel(self, request_id: str) -> None:
        handoff = self.handoffs.pop(request_id, None)
        if handoff and handoff.is_open:
            self._give_up(handoff)

    def _fail(self, handoff: Handoff, reason: str) -> None:
        label = printable(handoff.req_state.request.label or handoff.id)
        _log.warning("KV transfer for request %s failed (%s)", label, reason)
        self._give_up(handoff)
        self._hand_to_engine(handoff)

    def _give_up(self, handoff: Handoff) -> None:
        handoff.move_to(HandoffStage.GIVEN_UP)
        for read in handoff.reads:
            self._transceiver.abandon(read)
        if handoff.source:
            self.send(handoff.source, m.Release(handoff.id))

    def _hand_to_engine(self, handoff: Handoff) -> None:
        """Starts the decode once the transfer has ended and the first token has come, in either order."""
        if handoff.is_open or not (first := handoff.first_tokens):
            return
        del self.handoffs[handoff.id]
        has_kv = handoff.stage is HandoffStage.CONFIRMED
        if not has_kv:
            self.recomputed_requests += 1
        self.on_handoff(handoff, has_kv)
        self._engine.take_over(handoff.req_state, first.generated, first.beam_step, has_kv)
