"""The router's links to its workers: joining, heartbeats, and carrying the lifecycle's messages."""

import asyncio
import contextlib
import itertools
import logging
import time
from dataclasses import dataclass, field

import zmq

from baton.errors import SetupError
from baton.protocol import messages as m
from baton.protocol import sockets
from baton.protocol.codec import BadFrame, Codec
from baton.router.lifecycle import Lifecycle
from baton.router.placement import Candidate, Role

_log = logging.getLogger(__name__)
_REFRESH_SECONDS = 1.0
_MUST_MATCH = {
    "model_id": "model (weights, config, dtype and stop tokens)",
    "kv_dtype": "KV dtype",
    "tokens_per_block": "tokens_per_block",
    "transport": "KV transport",
}


@dataclass(eq=False)
class Link:
    """One worker's address. It is live from its welcome until it is lost."""

    name: str
    host: str
    port: int
    roles: frozenset[Role]
    socket: zmq.Socket
    welcome: m.Welcome = field(init=False)
    worker_id: str | None = None  # while live
    load: m.Load = field(default_factory=m.Load)
    heard: float = field(default_factory=time.monotonic)
    answered_ping: int = -1
    joined: asyncio.Future[None] = field(default_factory=asyncio.Future)
    lost: asyncio.Event = field(default_factory=asyncio.Event)


class Fleet:
    """Lives on the router's event loop."""

    def __init__(self, secret: str, config_id: str, tokenizer_id: str) -> None:
        self._own_files = {"model config": config_id, "tokenizer": tokenizer_id}
        self.lifecycle = Lifecycle(self._send_to_worker)
        self.live: dict[str, Link] = {}
        self.first_welcome: m.Welcome | None = None  # what every later worker has to match
        self._codec = Codec(secret)
        self._ping_numbers = itertools.count()
        self._status_arrived = asyncio.Event()

    async def join(self, name: str, host: str, port: int, roles: frozenset[Role]) -> Link:
        """Returns a live link, to be given to `leave` in the end."""
        link = Link(name, host, port, roles, sockets.connect(host, port))
        asyncio.get_running_loop().add_reader(link.socket.fileno(), self._receive, link)
        try:
            self._send(link, m.Hello())
            await asyncio.wait_for(link.joined, m.SILENCE_SECONDS)
        except BaseException:
            self.leave(link)
            raise
        return link

    def leave(self, link: Link) -> None:
        self._lose(link)
        asyncio.get_running_loop().remove_reader(link.socket.fileno())
        link.socket.close()

    async def keep_heartbeats(self) -> None:
        while True:
            self._ping_all()
            await asyncio.sleep(m.HEARTBEAT_SECONDS)
            for link in list(self.live.values()):
                self._receive(link)  # if this process was the one that stalled, the answers are waiting
                if link.worker_id and time.monotonic() - link.heard > m.SILENCE_SECONDS:
                    _log.warning("%s has been silent for %g s", link.name, m.SILENCE_SECONDS)
                    self._lose(link)

    async def refresh_loads(self) -> None:
        """Brings each link's `load` up to now. A worker that is slow to answer keeps its last one."""
        number = self._ping_all()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_REFRESH_SECONDS):
                while any(link.answered_ping < number for link in self.live.values()):
                    self._status_arrived.clear()
                    await self._status_arrived.wait()

    def _ping_all(self) -> int:
        number = next(self._ping_numbers)
        for link in self.live.values():
            self._send(link, m.Ping(number))
        return number

    def _send_to_worker(self, worker_id: str, message: m.Message) -> None:
        self._send(self.live[worker_id], message)

    def _send(self, link: Link, message: m.Message) -> None:
        link.socket.send(self._codec.encode(message))
        # A ZMQ descriptor signals an edge, and a send may have used it up.
        asyncio.get_running_loop().call_soon(self._receive, link)

    def _receive(self, link: Link) -> None:
        while not link.socket.closed and sockets.is_readable(link.socket):
            try:
                sender, message = self._codec.decode(link.socket.recv())
                if isinstance(message, m.Welcome) and not link.joined.done():
                    self._admit(link, sender, message)
                elif link.worker_id:
                    self._on_message(link, sender, message)
            except (BadFrame, SetupError) as error:
                if not link.joined.done():
                    link.joined.set_exception(SetupError(f"{link.name} cannot join: {error}"))

    def _on_message(self, link: Link, sender: str, message: m.Message) -> None:
        link.heard = time.monotonic()
        if sender != link.worker_id or isinstance(message, m.Unregistered):
            self._lose(link)
        elif isinstance(message, m.Report):
            self.lifecycle.on_report(message)
        elif isinstance(message, m.Status):
            link.load, link.answered_ping = message.load, message.ping
            self._status_arrived.set()

    def _admit(self, link: Link, worker_id: str, welcome: m.Welcome) -> None:
        for (label, ours), theirs in zip(
            self._own_files.items(), (welcome.config_id, welcome.tokenizer_id), strict=True
        ):
            if ours != theirs:
                raise SetupError(f"its {label} is {theirs}, and the router's is {ours}; give both the same model")
        first = self.first_welcome = self.first_welcome or welcome
        for key, label in _MUST_MATCH.items():
            if getattr(welcome, key) != getattr(first, key):
                raise SetupError(f"its {label} is {getattr(welcome, key)}, and the cluster's is {getattr(first, key)}")
        if worker_id in self.live:
            raise SetupError(f"it is the same worker as {self.live[worker_id].name}; write its URL one way")
        if welcome.numerics_id != first.numerics_id:
            _log.warning(
                "%s has numerics id %s, and the cluster %s: answers may differ from worker to worker",
                link.name,
                welcome.numerics_id,
                first.numerics_id,
            )
        link.welcome, link.worker_id, link.heard = welcome, worker_id, time.monotonic()
        self.live[worker_id] = link
        peer = m.Peer(worker_id, link.host, link.port, welcome.pool, welcome.numerics_id)
        self.lifecycle.worker_joined(Candidate(peer, link.roles, welcome.max_seq_len))
        link.joined.set_result(None)

    def _lose(self, link: Link) -> None:
        if worker_id := link.worker_id:
            link.worker_id = None
            del self.live[worker_id]
            self.lifecycle.worker_lost(worker_id)
            link.lost.set()
