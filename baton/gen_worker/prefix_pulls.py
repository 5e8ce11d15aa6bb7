"""Pulls cached prefixes from the peers that routers name. A plain state machine: the time is passed in."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from baton.kv_cache.layout import KVLayout
from baton.kv_cache.source import Faults, Fetch
from baton.protocol import messages as m
from baton.protocol.request import PEER, Sampling
from baton.transfer.interface import Read, Transceiver, read_of

_LEASE_PREFIX = "prefix of "
_SHUN_SECONDS = 30.0  # for which a peer that has failed is not asked again


@dataclass(eq=False)
class _Pull:
    fetch: Fetch
    peer: m.Peer
    is_offered: bool = False
    read: Read | None = None  # while it is under way
    is_given_up: bool = False
    renew_at: float = math.inf
    renew_seconds: float = math.inf


class PrefixPulls:
    """The `KVSource` of other workers. As in a handoff, the KV is used only once its lease has been confirmed."""

    name = PEER

    def __init__(self, layout: KVLayout, transceiver: Transceiver, send: Callable[[m.Peer, m.Message], None]) -> None:
        self.sources: dict[str, m.PrefixSource] = {}  # by request. Each is asked once
        self.pulls: dict[str, _Pull] = {}  # by lease
        self.faults = Faults(PEER)
        self._layout, self._transceiver, self._send = layout, transceiver, send
        self._shunned: dict[str, float] = {}  # until when
        self._now = 0.0  # of the last tick

    def lookup(self, request_id: str, keys: Sequence[bytes], first: int) -> int:
        source = self.sources.get(request_id)
        return min(source.blocks, len(keys)) if source and source.peer.id not in self._shunned else first

    def load(self, fetch: Fetch) -> None:
        peer, lease = self.sources.pop(fetch.request.id).peer, _LEASE_PREFIX + fetch.request.id
        self.pulls[lease] = _Pull(fetch, peer)
        request = replace(fetch.request, id=lease, prompt=fetch.tokens, params=Sampling(1), grammar=None)
        self._send(peer, m.AskPrefix(request, fetch.first))

    def abandon(self, fetch: Fetch) -> None:
        if pull := self.pulls.get(lease := _LEASE_PREFIX + fetch.request.id):
            if not pull.is_offered:
                self._shunned[pull.peer.id] = self._now + _SHUN_SECONDS
            self._give_up(lease)

    def on_offer(self, sender: str, offer: m.Offer, now: float) -> None:
        pull = self.pulls.get(lease := offer.request_id)
        if pull is None or pull.is_offered or sender != pull.peer.id:
            return
        pull.is_offered, pull.renew_seconds = True, offer.lease_seconds / m.RENEWALS_PER_LEASE
        pull.renew_at = now + pull.renew_seconds
        fits = offer.first == pull.fetch.first and offer.end <= len(pull.fetch.keys)
        load = pull.fetch.allocate(offer.end) if fits else None
        if load and len(load.blocks) == len(offer.blocks):
            pull.read = read_of(pull.peer, offer, load, self._layout)
            self._transceiver.start(pull.read)
        else:
            self._give_up(lease)

    def on_read_end(self, read: Read, error: str | None, now: float) -> None:
        pull = self.pulls[read.lease]
        pull.read = None
        if pull.is_given_up:
            self._end(read.lease, False)
        elif error:
            self._fail(read.lease, "io", error, now)
        else:
            self._send(pull.peer, m.Confirm(read.lease))
            pull.renew_at = math.inf

    def on_lease_reply(self, sender: str, reply: m.Confirmed | m.Lapsed, now: float) -> None:
        pull = self.pulls[lease := reply.request_id]
        if sender != pull.peer.id or pull.is_given_up:
            return
        if not pull.is_offered:  # it has evicted the prefix, or has no room to load it
            self._end(lease, False)
        elif isinstance(reply, m.Lapsed):
            self._fail(lease, "timeout", "its lease lapsed", now)
        elif not pull.read:
            self._end(lease, True)

    def tick(self, now: float) -> None:
        self._now = now
        self._shunned = {peer: until for peer, until in self._shunned.items() if now < until}
        for lease, pull in self.pulls.items():
            if now >= pull.renew_at and not pull.is_given_up:
                pull.renew_at = now + pull.renew_seconds
                self._send(pull.peer, m.Renew(lease))

    def _fail(self, lease: str, kind: str, problem: str, now: float) -> None:
        peer = self.pulls[lease].peer
        self.faults.add(kind, f"a prefix did not come from {peer.name or peer.id}: {problem}")
        self._shunned[peer.id] = now + _SHUN_SECONDS
        self._give_up(lease)

    def _give_up(self, lease: str) -> None:
        pull = self.pulls[lease]
        pull.is_given_up = True
        self._send(pull.peer, m.Release(lease))
        if pull.read:
            self._transceiver.abandon(pull.read)
        else:
            self._end(lease, False)

    def _end(self, lease: str, is_good: bool) -> None:
        self.pulls.pop(lease).fetch.finish(is_good)
