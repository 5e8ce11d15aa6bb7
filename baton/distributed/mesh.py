"""Groups of ranks that span nodes and have no NCCL: their tensors go over ZMQ, encrypted."""

import struct
import threading
from collections import defaultdict, deque

import torch
import zmq

from baton.distributed.groups import LinkBroken, bytes_of
from baton.distributed.links import Ranks
from baton.protocol import sockets
from baton.runner.settings import NodeSettings

_PIECE_BYTES = 1 << 20  # one is encrypted while the last is on the wire
_ABORT_CHECK_MILLISECONDS = 100
_HEADER = struct.Struct("!IQ")  # the sender, and how many pieces it has sent here before


class Mesh:
    """One rank's links to the others. Any two ranks exchange in one order, so a sender's pieces need no other label."""

    def __init__(self, nodes: NodeSettings, rank: int) -> None:
        self._rank, self._key = rank, bytes.fromhex(nodes.key)
        self._inbox, port = sockets.listen(nodes.address, self._key, 2 * _PIECE_BYTES, always_encrypts=True)
        self.address = nodes.address, port
        self._links: dict[int, zmq.Socket] = {}
        self._early: dict[int, deque[zmq.Frame]] = defaultdict(deque)  # by sender: came while another was awaited
        self._sent, self._received = defaultdict[int, int](int), defaultdict[int, int](int)
        self.is_aborted = threading.Event()

    def join(self, addresses: dict[int, tuple[str, int]], ranks: Ranks) -> "MeshGroup":
        for rank in set(ranks) - self._links.keys() - {self._rank}:
            self._links[rank] = sockets.connect(*addresses[rank], self._key, is_encrypted=True)
        return MeshGroup(self, self._rank, ranks)

    def send(self, rank: int, tensor: torch.Tensor) -> None:
        data = bytes_of(tensor)
        for start in range(0, len(data), _PIECE_BYTES):
            header, self._sent[rank] = _HEADER.pack(self._rank, self._sent[rank]), self._sent[rank] + 1
            try:
                self._links[rank].send_multipart([header, data[start : start + _PIECE_BYTES]])
            except zmq.Again:
                raise LinkBroken(f"the link to rank {rank} {sockets.CLOSED_FOR_GOOD}") from None

    def receive(self, rank: int, tensor: torch.Tensor) -> None:
        data = bytes_of(tensor)
        for start in range(0, len(data), _PIECE_BYTES):
            while not self._early[rank]:
                self._await_piece()
            data[start : start + _PIECE_BYTES] = self._early[rank].popleft().buffer

    def _await_piece(self) -> None:
        while not self._inbox.poll(_ABORT_CHECK_MILLISECONDS):
            if self.is_aborted.is_set():
                raise LinkBroken("the instance has ended")
        _, header, piece = self._inbox.recv_multipart(copy=False)
        sender, number = _HEADER.unpack(header.bytes)
        if number != self._received[sender]:  # ZMQ reconnects without a word, and drops what was under way
            raise LinkBroken(f"some of what rank {sender} sent was lost")
        self._received[sender] += 1
        self._early[sender].append(piece)


class MeshGroup:
    def __init__(self, mesh: Mesh, rank: int, ranks: Ranks) -> None:
        self._mesh, self._rank, self._ranks = mesh, rank, ranks

    def all_gather(self, sent: torch.Tensor, pieces: torch.Tensor) -> None:
        for rank in self._ranks:
            if rank != self._rank:
                self._mesh.send(rank, sent)
        self._fill(sent, pieces)

    def gather(self, sent: torch.Tensor, pieces: torch.Tensor) -> None:
        if self._rank == self._ranks[0]:
            self._fill(sent, pieces)
        else:
            self._mesh.send(self._ranks[0], sent)

    def send(self, sent: torch.Tensor) -> None:
        self._mesh.send(self._ranks[1], sent)

    def receive(self, buffer: torch.Tensor) -> None:
        self._mesh.receive(self._ranks[0], buffer)

    def abort(self) -> None:
        self._mesh.is_aborted.set()

    def _fill(self, sent: torch.Tensor, pieces: torch.Tensor) -> None:
        for rank, piece in zip(self._ranks, pieces, strict=True):
            if rank == self._rank:
                piece.copy_(sent)
            else:
                self._mesh.receive(rank, piece)
