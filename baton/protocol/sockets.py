"""ZMQ sockets with the cluster's options, and a loop for the one thread that owns some."""

import math
import os
import queue
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import zmq

from baton.protocol.codec import MAX_FRAME_BYTES

_IDLE_LINK_SECONDS = 300.0
_FRAMES_PER_TURN = 1024  # a busy socket must not starve the others


def _open(kind: int, host: str, max_frame_bytes: int) -> tuple[zmq.Socket, str]:
    address = resolve(host)
    link: zmq.Socket = zmq.Context.instance().socket(kind)
    link.linger = 0
    link.maxmsgsize = max_frame_bytes
    link.ipv6 = ":" in address
    # At a high-water mark ZMQ would drop or block. The live requests bound these queues instead.
    link.sndhwm = 0
    return link, f"tcp://[{address}]" if ":" in address else f"tcp://{address}"


def resolve(host: str) -> str:
    """A host's address, IPv4 where it has one, so that both ends of a link agree on what `localhost` is."""
    found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0])


def listen(host: str, max_frame_bytes: int = MAX_FRAME_BYTES) -> tuple[zmq.Socket, int]:
    """A ROUTER socket on a free port."""
    link, endpoint = _open(zmq.ROUTER, host, max_frame_bytes)
    link.bind(f"{endpoint}:*")
    return link, int(link.getsockopt_string(zmq.LAST_ENDPOINT).rsplit(":", 1)[1])


def connect(host: str, port: int, max_frame_bytes: int = MAX_FRAME_BYTES) -> zmq.Socket:
    link, endpoint = _open(zmq.DEALER, host, max_frame_bytes)
    link.reconnect_ivl_max = 2000
    link.connect(f"{endpoint}:{port}")
    return link


def is_readable(link: zmq.Socket) -> bool:
    return bool(int(link.events) & zmq.POLLIN)


def waiting_messages(link: zmq.Socket) -> Iterator[list[bytes]]:
    for _ in range(_FRAMES_PER_TURN):
        if not is_readable(link):
            return
        yield link.recv_multipart()


class SocketLoop:
    """Waits on sockets, and on calls that other threads hand over. Only `call_soon` is thread-safe."""

    def __init__(self) -> None:
        self._poller = zmq.Poller()
        self._handlers: dict[Any, Callable[[zmq.Socket], None]] = {}
        self._dialled: dict[tuple[str, int], tuple[zmq.Socket, float]] = {}
        self._calls: queue.SimpleQueue[tuple[Callable[..., None], tuple[Any, ...]]] = queue.SimpleQueue()
        self._bell, self._ringer = os.pipe()
        os.set_blocking(self._ringer, False)
        self._poller.register(self._bell, zmq.POLLIN)

    def watch(self, link: zmq.Socket, on_readable: Callable[[zmq.Socket], None]) -> None:
        self._poller.register(link, zmq.POLLIN)
        self._handlers[link] = on_readable

    def dial(
        self, host: str, port: int, on_readable: Callable[[zmq.Socket], None], max_frame_bytes: int = MAX_FRAME_BYTES
    ) -> zmq.Socket:
        """The link to a peer. Links that have long been idle, as those to dead peers are, make way for new ones."""
        now = time.monotonic()
        if (host, port) in self._dialled:
            link = self._dialled[host, port][0]
        else:
            for address, (idle, used) in list(self._dialled.items()):
                if now - used > _IDLE_LINK_SECONDS:
                    self._poller.unregister(idle)
                    del self._dialled[address], self._handlers[idle]
                    idle.close()
            link = connect(host, port, max_frame_bytes)
            self.watch(link, on_readable)
        self._dialled[host, port] = link, now
        return link

    def call_soon(self, function: Callable[..., None], *args: Any) -> None:
        self._calls.put((function, args))
        with suppress(BlockingIOError):  # a full pipe is ringing already
            os.write(self._ringer, b"\0")

    def turn(self, timeout_seconds: float | None) -> None:
        for ready, _ in self._poller.poll(None if timeout_seconds is None else math.ceil(timeout_seconds * 1000)):
            if ready == self._bell:
                os.read(self._bell, 65536)
            elif ready in self._handlers:
                self._handlers[ready](ready)
        for _ in range(self._calls.qsize()):
            function, args = self._calls.get()
            function(*args)
