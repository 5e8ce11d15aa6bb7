"""The router's sockets, which join workers and connect the worker registry to them and to the clock."""

import asyncio
import contextlib
import logging
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import zmq

from baton.errors import RequestError, SetupError
from baton.protocol import messages as m
from baton.protocol import sockets
from baton.protocol.codec import BadFrame, Codec
from baton.router.registry import Session, WorkerRegistry
from baton.router.scaling.members import Member
from baton.router.settings import Role, RouterSettings
from baton.router.state import WorkerState

_log = logging.getLogger(__name__)
_RESET_SECONDS = 300.0
_REFRESH_SECONDS = 1.0
_IDLE_TICK_SECONDS, _BUSY_TICK_SECONDS = 0.5, 0.05
_MUST_MATCH = {
    "model_id": "model (weights, config, dtype, quantization, stop tokens and whether it takes images)",
    "kv_dtype": "KV dtype",
    "tokens_per_block": "tokens_per_block",
}


@dataclass(frozen=True)
class Address:
    host: str
    port: int
    is_encrypted: bool
    model: str = ""  # as a `baton serve` names it


@dataclass(eq=False)
class WorkerConnection:
    """A connection to a worker. It carries one session, under a sender id of its own."""

    name: str
    address: Address
    roles: frozenset[Role]
    codec: Codec
    socket: zmq.Socket
    disconnections: zmq.Socket
    welcome: m.Welcome = field(init=False)
    session: Session | None = None
    pixel_socket: zmq.Socket | None = None  # from the first image on, so that none holds up a command
    is_open: bool = True
    joined: asyncio.Future[None] = field(default_factory=asyncio.Future)
    lost: asyncio.Event = field(default_factory=asyncio.Event)


class WorkerConnections:
    """The connections to all workers. Use it only from the router's event loop."""

    def __init__(
        self, settings: RouterSettings, secret: str, config_id: str, tokenizer_id: str, model: str = ""
    ) -> None:
        self.registry = WorkerRegistry(settings)
        self.lifecycle = self.registry.lifecycle
        self.members: dict[str, Member] = {}  # the workers that there should be, by name
        self._first_welcome: m.Welcome | None = None  # what every later worker has to match
        self.generation_limits: m.Welcome | None = None  # of the last generation worker to join, even if it is gone
        self.bad_frames = 0
        self.only_watches = False  # for a supervisor that is no router
        self.on_session: Callable[[Session], None] = lambda session: None  # called before the worker gets any work
        self._own_files = {"model config": config_id, "tokenizer": tokenizer_id}
        self._model = self._first_model = model  # names, since a hash alone tells the operator little
        self._secret = secret
        self._router_id = uuid.uuid4().hex
        self._status_arrived = asyncio.Event()

    async def join(self, name: str, address: Address, roles: frozenset[Role]) -> WorkerConnection:
        """Returns a live connection, which `leave` must close. Raises TimeoutError if no worker answers."""
        codec = Codec(self._secret)
        socket = sockets.connect(address.host, address.port, codec.link_key, address.is_encrypted)
        link = WorkerConnection(name, address, roles, codec, socket, sockets.disconnections_of(socket))
        asyncio.get_running_loop().add_reader(link.socket.fileno(), self._receive, link)
        asyncio.get_running_loop().add_reader(link.disconnections.fileno(), self._check_connection, link)
        self._check_connection(link)  # a descriptor signals only once its socket has been found empty
        try:
            router = self._router_id if roles else codec.sender  # a check must end no session
            self._send(link, m.Hello(router, self.only_watches or not roles))
            await asyncio.wait_for(link.joined, m.SILENCE_SECONDS)
        except BaseException:
            self.leave(link)
            raise
        return link

    async def check(self, name: str, address: Address) -> None:
        """Raises what `join` would, without admitting the worker."""
        self.leave(await self.join(name, address, frozenset()))

    def leave(self, link: WorkerConnection) -> None:
        if link.session:
            self.registry.end(link.session, time.monotonic())
        link.is_open = False
        link.socket.disable_monitor()
        if link.pixel_socket:
            link.pixel_socket.close()
        for watched in (link.socket, link.disconnections):
            asyncio.get_running_loop().remove_reader(watched.fileno())
            watched.close()

    def lose(self, name: str, why: str) -> None:
        for session in [session for session in self.registry.sessions.values() if session.name == name]:
            self.registry.end(session, time.monotonic(), why)

    async def run_ticks(self) -> None:
        while True:
            self.registry.tick(time.monotonic())
            await asyncio.sleep(_BUSY_TICK_SECONDS if self.lifecycle.waiting else _IDLE_TICK_SECONDS)

    async def wait_for_link_trials(self) -> None:
        """Waits for the KV links to be tried, but only as long as a trial takes: a busy worker may put them off."""
        deadline = time.monotonic() + 2 * m.TRIAL_SECONDS + _REFRESH_SECONDS
        while self.registry.links.untried and time.monotonic() < deadline:
            await asyncio.sleep(_BUSY_TICK_SECONDS)

    async def refresh_loads(self, iterations: int = 0) -> None:
        """Brings each session's `load` up to now. A worker that is slow to answer keeps its last one."""
        number = self.registry.ping_all(iterations)
        asked = list(self.registry.sessions.values())
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_REFRESH_SECONDS):
                while any(session.answered_ping < number for session in asked):
                    self._status_arrived.clear()
                    await self._status_arrived.wait()

    async def reset_caches(self, only_images: bool = False) -> list[str]:
        """Has every worker empty its prefix cache, its tiers and its encoded images, and returns their names."""
        if not self.registry.sessions:
            raise RequestError("no worker is available; try again shortly", status=503)
        results = self.registry.resets.begin((has_ended := asyncio.Event()).set, only_images)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(has_ended.wait(), _RESET_SECONDS)
        if problems := [f"{name}: {problem}" for name, problem in results.items() if problem]:
            raise RequestError(f"not every cache was emptied ({'; '.join(problems[:8])})", status=502)
        return sorted(results)

    def _send(self, link: WorkerConnection, message: m.Message) -> None:
        with contextlib.suppress(zmq.Again):  # ZMQ has closed the link for good, and its monitor will say so
            link.socket.send(link.codec.encode(message))
        # A ZMQ descriptor signals an edge, and a send may have used it up.
        asyncio.get_running_loop().call_soon(self._receive, link)

    def _send_pixels(self, link: WorkerConnection, message: m.Message) -> None:
        if link.pixel_socket is None or sockets.is_closed_for_good(link.pixel_socket):
            if link.pixel_socket:
                link.pixel_socket.close()
            address = link.address
            link.pixel_socket = sockets.connect(address.host, address.port, link.codec.link_key, address.is_encrypted)
        with contextlib.suppress(zmq.Again):  # the worker will ask again
            link.pixel_socket.send(link.codec.encode(message), copy=False)

    def _receive(self, link: WorkerConnection) -> None:
        while link.is_open and sockets.is_readable(link.socket):
            try:
                self._on_message(link, *link.codec.decode(link.socket.recv()))
            except (BadFrame, SetupError) as error:
                if isinstance(error, BadFrame):
                    self.bad_frames += 1
                if not link.joined.done():
                    link.joined.set_exception(SetupError(f"{link.name} cannot join: {error}"))

    def _check_connection(self, link: WorkerConnection) -> None:
        if not (link.is_open and sockets.is_readable(link.disconnections)):
            return
        self._receive(link)  # what it sent before it hung up still counts
        if link.session:
            self.registry.end(link.session, time.monotonic(), "its connection closed")
        elif not link.joined.done():
            link.joined.set_exception(TimeoutError())

    def _on_message(self, link: WorkerConnection, sender: str, message: m.Message) -> None:
        if link.session is None:
            if isinstance(message, m.Welcome) and not link.joined.done():
                self._admit(link, sender, message)
        elif sender != link.session.worker.peer.id:
            self.registry.end(link.session, time.monotonic(), "another worker answers at its address")
        else:
            self.registry.on_message(link.session, message, time.monotonic())
            if isinstance(message, m.Status):
                self._status_arrived.set()

    def _check_welcome(self, link: WorkerConnection, worker_id: str, welcome: m.Welcome) -> None:
        """Raises a SetupError if the worker cannot serve beside the cluster's others."""
        model = link.address.model or self._model
        for label, theirs in ("model config", welcome.config_id), ("tokenizer", welcome.tokenizer_id):
            if theirs != (ours := self._own_files[label]):
                theirs, ours = f"{theirs} of {model!r}", f"{ours} of {self._model!r}"
                raise SetupError(f"its {label} is {theirs}, and the router's is {ours}; give both the same model")
        if not self._first_welcome:
            self._first_welcome, self._first_model = welcome, model
        first = self._first_welcome
        for key, label in _MUST_MATCH.items():
            if key == "model_id" and (self.only_watches or self.lifecycle.versions.swaps):
                continue  # its routers tell it which weights to load
            if (theirs := getattr(welcome, key)) != (ours := getattr(first, key)):
                if key == "model_id":
                    theirs, ours = f"{theirs} of {model!r}", f"{ours} of {self._first_model!r}"
                raise SetupError(f"its {label} is {theirs}, and the cluster's is {ours}")
        if welcome.is_nixl_only != first.is_nixl_only:
            theirs, ours = ("nixl" if each.is_nixl_only else "default or zmq" for each in (welcome, first))
            raise SetupError(
                f"its KV transport is {theirs}, and the cluster's is {ours} (cache_transceiver_config.backend)"
            )
        if duplicate := self.registry.sessions.get(worker_id):
            raise SetupError(f"it is the same worker as {duplicate.name}; write its URL one way")
        if welcome.arithmetic_id != first.arithmetic_id:
            ids = (each.numerics_id_for(self.lifecycle.versions.current.id) for each in (welcome, first))
            warning = "%s has numerics id %s, and the cluster %s: answers may differ from worker to worker"
            _log.warning(warning, link.name, *ids)

    def _admit(self, link: WorkerConnection, worker_id: str, welcome: m.Welcome) -> None:
        self._check_welcome(link, worker_id, welcome)
        if not link.roles:
            self._send(link, m.Goodbye())
            link.joined.set_result(None)
            return
        address = link.address
        host = welcome.advertised_address or address.host
        peer = m.Peer(
            worker_id, host, address.port, welcome.pool, welcome.arithmetic_id, address.is_encrypted, link.name
        )
        link.welcome = welcome
        if not welcome.pool_blocks:  # an encoder has one phase, and no KV to send
            link.roles = frozenset([Role.GENERATION])
        if Role.GENERATION in link.roles:
            self.generation_limits = welcome
        worker = WorkerState(peer, link.roles, welcome)
        link.session = Session(
            link.name, worker, partial(self._send, link), link.lost.set, partial(self._send_pixels, link)
        )
        self.on_session(link.session)
        self.registry.begin(link.session, time.monotonic())
        if welcome.pool_blocks:
            self.registry.links.worker_joined(worker_id)
        link.joined.set_result(None)
