"""The default transceiver, which opens no port that is not authenticated.

NIXL's network paths let whoever reaches them read and write a pool. So here NIXL has only shared memory and CUDA IPC,
for the same user's workers on this host. Every other peer is read over ZMQ, which is encrypted beyond loopback.
"""

import dataclasses
import hashlib
import os
from pathlib import Path

import msgspec

from baton.errors import first_line
from baton.kv_cache.pool_memory import PoolMemory
from baton.protocol.codec import Codec
from baton.protocol.sockets import is_loopback
from baton.transfer.interface import MayRead, OnReadEnd, Read, Transceiver
from baton.transfer.nixl_backend import NixlTransceiver
from baton.transfer.zmq_backend import ZmqTransceiver

_NAMESPACES = ("pid", "ipc", "net", "user")


class _Paths(msgspec.Struct, array_like=True):
    """What `Peer.pool` holds for a `PrivateTransceiver`."""

    zmq: bytes
    nixl: bytes = b""
    locality: bytes = b""  # equal for processes that can reach each other's memory; empty without NIXL


class PrivateTransceiver:
    def __init__(
        self, pool: PoolMemory, host: str, codec: Codec, on_end: OnReadEnd, may_read: MayRead, tries_nixl: bool
    ) -> None:
        self.why_not_nixl: str | None = None
        self._on_end = on_end
        self._zmq = ZmqTransceiver(pool, host, codec, self._on_read_end, may_read)
        self._nixl: Transceiver = self._zmq
        self._paths = _Paths(self._zmq.description)
        self._reads: dict[Read, tuple[Read, Transceiver]] = {}  # by the read that a back end was given
        self._failed_over_nixl: set[str] = set()  # peers, as where a container's rules forbid sharing memory
        if tries_nixl:
            try:
                locality = _locality()
                self._nixl = NixlTransceiver(pool, host, codec.sender, self._on_read_end, is_private=True)
                self._paths = _Paths(self._zmq.description, self._nixl.description, locality)
            except Exception as error:  # anything from a missing wheel to UCX finding no transport
                self.why_not_nixl = f"NIXL did not load: {first_line(error)}"
        self.name = self._nixl.name if is_loopback(host) else self._zmq.name  # the way to its farthest peer
        self.description = msgspec.msgpack.encode(self._paths)

    def start(self, read: Read) -> None:
        try:
            paths = msgspec.msgpack.decode(read.source.pool, type=_Paths)
        except msgspec.DecodeError:
            self._on_end(read, "the source has another transport")
            return
        is_near = paths.locality and paths.locality == self._paths.locality
        if is_near and read.source.id not in self._failed_over_nixl:
            backend, description = self._nixl, paths.nixl
        else:
            backend, description = self._zmq, paths.zmq
        own = dataclasses.replace(read, source=msgspec.structs.replace(read.source, pool=description))
        self._reads[own] = read, backend
        backend.start(own)

    def abandon(self, read: Read) -> None:
        for own, (asked, backend) in self._reads.copy().items():
            if asked is read:
                backend.abandon(own)

    def _on_read_end(self, own: Read, error: str | None) -> None:
        read, backend = self._reads.pop(own)
        if error and backend is not self._zmq:
            self._failed_over_nixl.add(read.source.id)
        self._on_end(read, error)


def _locality() -> bytes:
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    namespaces = [os.readlink(f"/proc/self/ns/{name}") for name in _NAMESPACES]
    return hashlib.sha256(repr((boot, os.getuid(), os.getgid(), namespaces)).encode()).digest()[:16]
