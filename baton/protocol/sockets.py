"""A worker's network settings, ZMQ sockets with the cluster's options, and a loop for the one thread that owns some."""

import ipaddress
import logging
import math
import os
import queue
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import zmq
from zmq.utils import z85

from baton.errors import SetupError
from baton.protocol.codec import MAX_FRAME_BYTES
from baton.protocol.messages import Peer

_PORTS_VARIABLE = "BATON_WORKER_PORTS"
_log = logging.getLogger(__name__)

CLOSED_FOR_GOOD = "is closed: the peer refused the handshake or sent too large a frame"
_IDLE_LINK_SECONDS = 300.0
_FRAMES_PER_TURN = 32  # a busy socket must not starve the others, nor the next step
_MAX_SOCKETS = 16384
# Asked several times for each token, where pyzmq's attributes and enums would cost more than the call.
_read_option: Any = zmq.Socket.get
_EVENTS, _READABLE, _WRITABLE = int(zmq.EVENTS), int(zmq.POLLIN), int(zmq.POLLOUT)
# ZMQ closes a link that exceeds its limit, and does not say why. Below that, the codec can count the frame.
_MAX_READ_BYTES = 2 * MAX_FRAME_BYTES


@dataclass(frozen=True)
class NetworkSettings:
    advertised_address: str | None = None  # for other workers. None: the one at which a router reached it
    ports: tuple[int, int] | None = None  # the first and the last
    ucx_devices: str | None = None

    def enter(self) -> None:
        """Applies the settings through the environment, which UCX reads and a worker's other ranks inherit."""
        if self.ports:
            os.environ[_PORTS_VARIABLE] = os.environ["UCX_TCP_PORT_RANGE"] = "{}-{}".format(*self.ports)
        if self.ucx_devices:
            os.environ["UCX_NET_DEVICES"] = self.ucx_devices


def allowed_ports() -> range | None:
    """Returns the ports that this process may listen on, or None if it may take any."""
    first, _, last = os.environ.get(_PORTS_VARIABLE, "").partition("-")
    return range(int(first), int(last) + 1) if last else None


def _open(kind: int, host: str, max_frame_bytes: int, options: dict[int, int] | None) -> tuple[zmq.Socket, str]:
    address = resolve(host)
    context: zmq.Context = zmq.Context.instance()
    context.set(zmq.MAX_SOCKETS, _MAX_SOCKETS)
    link: zmq.Socket = context.socket(kind)
    link.linger = 0
    link.maxmsgsize = max_frame_bytes
    link.ipv6 = ":" in address
    # At a high-water mark ZMQ would drop or block. The live requests bound these queues instead.
    link.sndhwm = 0
    for option, value in (options or {}).items():
        link.set(option, value)
    return link, f"tcp://[{address}]" if ":" in address else f"tcp://{address}"


def resolve(host: str) -> str:
    """Returns a host's address, IPv4 where it has one, so that both ends of a link agree on what `localhost` is."""
    found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0])


def is_loopback(host: str) -> bool:
    return ipaddress.ip_address(resolve(host)).is_loopback


def listen(
    host: str,
    key: bytes,
    max_frame_bytes: int = _MAX_READ_BYTES,
    always_encrypts: bool = False,
    options: dict[int, int] | None = None,
) -> tuple[zmq.Socket, int]:
    """Opens a ROUTER socket on a free port. Beyond loopback it speaks only CURVE.

    Both halves of its key come from the cluster secret. A handshake needs the public half, so only members begin one.
    """
    link, endpoint = _open(zmq.ROUTER, host, max_frame_bytes, options)
    if always_encrypts or not is_loopback(host):
        link.curve_server, link.curve_secretkey = True, z85.encode(key)
    ports = allowed_ports()
    for port in ports or ["*"]:
        try:
            link.bind(f"{endpoint}:{port}")
            return link, int(link.getsockopt_string(zmq.LAST_ENDPOINT).rsplit(":", 1)[1])
        except zmq.ZMQError as error:
            if error.errno != zmq.EADDRINUSE or not ports:
                problem = f"a worker cannot listen on {endpoint}:{port}: {os.strerror(error.errno or 0)}"
                break
            problem = f"every port of worker_ports ({ports[0]}-{ports[-1]}) is taken; widen the range"
    link.close()
    raise SetupError(problem)


def connect(
    host: str,
    port: int,
    key: bytes,
    is_encrypted: bool,
    max_frame_bytes: int = _MAX_READ_BYTES,
    options: dict[int, int] | None = None,
) -> zmq.Socket:
    """Opens a DEALER socket. It is encrypted if the listener says that it is, and always beyond loopback."""
    link, endpoint = _open(zmq.DEALER, host, max_frame_bytes, options)
    if is_encrypted or not is_loopback(host):
        link.curve_serverkey = zmq.curve_public(z85.encode(key))
        link.curve_publickey, link.curve_secretkey = zmq.curve_keypair()
    link.reconnect_ivl_max = 2000
    # A refused handshake or an oversized frame can close a link for good. A send then raises Again, and does not hang.
    link.sndtimeo = 0
    link.connect(f"{endpoint}:{port}")
    return link


def disconnections_of(link: zmq.Socket) -> zmq.Socket:
    """Returns a socket that gets a message whenever one of the link's connections ends."""
    monitor = link.get_monitor_socket(zmq.EVENT_DISCONNECTED, f"inproc://monitor-{os.urandom(8).hex()}")
    monitor.linger = 0
    return monitor


def is_readable(link: zmq.Socket) -> bool:
    return bool(_read_option(link, _EVENTS) & _READABLE)


def is_closed_for_good(link: zmq.Socket) -> bool:
    """Returns whether ZMQ has given a link up. One that is merely down stays writable, and will reconnect."""
    return link.closed or not _read_option(link, _EVENTS) & _WRITABLE


def waiting_messages(link: zmq.Socket) -> Iterator[list[bytes]]:
    for _ in range(_FRAMES_PER_TURN):
        if not is_readable(link):
            return
        yield link.recv_multipart()


class SocketLoop:
    """Waits on sockets, and on calls that other threads hand over. Only `call_soon` is thread-safe."""

    def __init__(self, link_key: bytes) -> None:
        self._link_key = link_key
        self._poller = zmq.Poller()
        self._handlers: dict[Any, Callable[[zmq.Socket], None]] = {}
        self._dialled: dict[tuple[str, int], tuple[zmq.Socket, float]] = {}
        self._calls: queue.SimpleQueue[tuple[Callable[..., None], tuple[Any, ...]]] = queue.SimpleQueue()
        self._wakeup_reader, self._wakeup_writer = os.pipe()
        os.set_blocking(self._wakeup_writer, False)
        self._poller.register(self._wakeup_reader, zmq.POLLIN)

    def watch(self, link: zmq.Socket, on_readable: Callable[[zmq.Socket], None]) -> None:
        self._poller.register(link, zmq.POLLIN)
        self._handlers[link] = on_readable

    def dial(
        self, peer: Peer, port: int, on_readable: Callable[[zmq.Socket], None], max_frame_bytes: int = _MAX_READ_BYTES
    ) -> zmq.Socket:
        """Returns the link to a peer, opening one if need be. Opening one also closes links that have long idled."""
        now = time.monotonic()
        link, _ = self._dialled.get((peer.id, port), (None, now))
        if link is None or is_closed_for_good(link):
            if link is not None:
                _log.warning("the link to %s:%d %s; dialling again", peer.host, port, CLOSED_FOR_GOOD)
            for address, (other, used) in list(self._dialled.items()):
                if other is link or now - used > _IDLE_LINK_SECONDS:
                    del self._dialled[address]
                    self.call_soon(self._close, other)  # its handler may be the caller
            link = connect(peer.host, port, self._link_key, peer.is_encrypted, max_frame_bytes)
            self.watch(link, on_readable)
        self._dialled[peer.id, port] = link, now
        return link

    def _close(self, link: zmq.Socket) -> None:
        self._poller.unregister(link)
        del self._handlers[link]
        link.close()

    def call_soon(self, function: Callable[..., None], *args: Any) -> None:
        self._calls.put((function, args))
        with suppress(BlockingIOError):  # a full pipe wakes the loop anyway
            os.write(self._wakeup_writer, b"\0")

    def turn(self, timeout_seconds: float | None) -> None:
        for ready, _ in self._poller.poll(None if timeout_seconds is None else math.ceil(timeout_seconds * 1000)):
            if ready == self._wakeup_reader:
                os.read(self._wakeup_reader, 65536)
            elif ready in self._handlers:
                self._handlers[ready](ready)
        for _ in range(self._calls.qsize()):
            function, args = self._calls.get()
            function(*args)
