"""What an instance's leader and its other ranks say to each other, over a socket pair, or a tunnel between nodes."""

import threading
from multiprocessing.connection import Connection
from typing import Any

import msgspec
from msgspec import Struct

from baton.kv_cache.media import PoolMedia
from baton.kv_cache.store import Copy, CopyFaults
from baton.runner.plan import StepPlan
from baton.transfer.interface import Read
from baton.transfer.select import TransportSettings


class RankMessage(Struct, tag=True, array_like=True):
    pass


# From the leader. The first six are each answered with `Done`.


class Connect(RankMessage):
    meshes: dict[int, tuple[str, int]]  # where each rank listens, if they span nodes without NCCL
    store: tuple[str, int] | None  # where they meet under NCCL


class WarmUp(RankMessage):
    num_tokens: int


class OpenTransceiver(RankMessage):
    transport: TransportSettings
    secret: str
    sender: str


class OpenCopier(RankMessage):
    media: PoolMedia


class LoadWeights(RankMessage):
    handle: int
    folder: str
    source: str  # by which a rank on another node finds its own folder


class LoadAdapter(RankMessage):
    slot: int
    adapter_id: str
    data: bytes


class Step(RankMessage):
    plan: StepPlan


class DropWeights(RankMessage):
    handle: int


class KeepPool(RankMessage):
    is_kept: bool


class ExpectWrites(RankMessage):
    first: int
    end: int


class StartRead(RankMessage):
    number: int
    read: Read


class AbandonRead(RankMessage):
    number: int


class StartCopy(RankMessage):
    number: int
    copy: Copy


class AbandonCopy(RankMessage):
    number: int


class ReadPermission(RankMessage):
    may_read: bool


# To the leader.


class Done(RankMessage):
    """A follower's answer. The first is sent unasked, once the rank has loaded its weights."""

    digests: dict[str, str] = {}
    description: bytes = b""
    adaptable: dict[str, tuple[int, int]] = {}
    problem: str | None = None  # why a load failed
    facts: dict[str, str] = {}  # on which all ranks must agree
    mesh: tuple[str, int] | None = None


class Failed(RankMessage):
    problem: str


class Progress(RankMessage):
    count: int
    expert_load: dict[int, list[int]]


class ReadEnded(RankMessage):
    number: int
    error: str | None


class CopyEnded(RankMessage):
    number: int
    faults: CopyFaults


class AskReadPermission(RankMessage):
    """Asks whether a lease covers a peer's read, since only the leader knows the leases."""

    reader: str
    lease: str
    first: int
    end: int


AnyRankMessage = (
    Connect | WarmUp | OpenTransceiver | Step | ExpectWrites | StartRead | AbandonRead | ReadPermission
    | Done | Failed | Progress | ReadEnded | AskReadPermission | OpenCopier | StartCopy | AbandonCopy | CopyEnded
    | LoadWeights | LoadAdapter | DropWeights | KeepPool
)  # fmt: skip


class RankChannel:
    """One end of the socket pair. Any thread may send. Calls raise `OSError` or `EOFError` once the peer has gone."""

    def __init__(self, descriptor: int) -> None:
        self._connection: Connection[Any, Any] = Connection(descriptor)
        self._sending = threading.Lock()
        self._decoder = msgspec.msgpack.Decoder(AnyRankMessage)

    def send(self, message: RankMessage) -> None:
        frame = msgspec.msgpack.encode(message)
        with self._sending:
            self._connection.send_bytes(frame)

    def receive(self) -> RankMessage:
        return self._decoder.decode(self._connection.recv_bytes())
