"""KV blocks over ZMQ, on a port and a thread of their own so that they delay no token or heartbeat."""

import itertools
import threading

import numpy as np
import zmq

from baton.errors import first_line
from baton.protocol import sockets
from baton.protocol.codec import BadFrame, Codec
from baton.protocol.messages import BlockData, ReadBlocks
from baton.transfer.interface import MayRead, OnReadEnd, Read

_PIECE_BYTES = 2 << 20  # one piece is copied into the pool while the next is on the wire
_MAX_HEADER_BYTES = 4096


class ZmqTransceiver:
    name = "zmq"

    def __init__(self, pool: np.ndarray, host: str, codec: Codec, on_end: OnReadEnd, may_read: MayRead) -> None:
        self._pool = pool
        self._codec = codec
        self._on_end = on_end
        self._may_read = may_read
        self._piece_blocks = max(1, _PIECE_BYTES // pool.shape[1])
        self._numbers = itertools.count()
        self._pieces: dict[int, tuple[Read, np.ndarray]] = {}  # asked for, with the place that each goes to
        self._awaited: dict[Read, set[int]] = {}
        self._loop = sockets.SocketLoop(codec.link_key)
        server, port = sockets.listen(host, codec.link_key, _MAX_HEADER_BYTES)
        self._loop.watch(server, self._serve)
        self.description = str(port).encode()
        threading.Thread(target=self._run, name="zmq-transfer", daemon=True).start()

    def start(self, read: Read) -> None:
        self._loop.call_soon(self._ask, read)

    def abandon(self, read: Read) -> None:
        self._loop.call_soon(self._end, read, "abandoned")

    def _run(self) -> None:
        while True:
            self._loop.turn(None)

    def _ask(self, read: Read) -> None:
        self._awaited[read] = set()
        try:
            frame_bytes = self._piece_blocks * self._pool.shape[1] + _MAX_HEADER_BYTES
            link = self._loop.dial(read.source, int(read.source.pool), self._receive, frame_bytes)
        except (OSError, ValueError, zmq.ZMQError) as error:
            self._end(read, first_line(error))
            return
        for source, target, count in read.runs(self._piece_blocks):
            number = next(self._numbers)
            self._pieces[number] = read, self._pool[target : target + count]
            self._awaited[read].add(number)
            link.send(self._codec.encode(ReadBlocks(number, read.source.id, read.lease, source, count)))

    def _serve(self, server: zmq.Socket) -> None:
        for reader, frame, *_ in sockets.waiting_messages(server):
            try:
                sender, asked = self._codec.decode(frame)
            except BadFrame:
                continue
            if isinstance(asked, ReadBlocks):
                end = asked.first_block + asked.count
                exists = asked.source == self._codec.sender and 0 <= asked.first_block < end <= len(self._pool)
                is_theirs = exists and self._may_read(sender, asked.lease, range(asked.first_block, end))
                data = self._pool[asked.first_block : end].data if is_theirs else b""
                server.send_multipart([reader, self._codec.encode(BlockData(asked.number)), data], copy=False)

    def _receive(self, link: zmq.Socket) -> None:
        try:
            _, header = self._codec.decode(link.recv())
        except BadFrame:
            header = None
        if isinstance(header, BlockData) and header.number in self._pieces and link.rcvmore:
            read, target = self._pieces.pop(header.number)
            self._awaited[read].remove(header.number)
            if link.recv_into(target.data) != target.nbytes:
                self._end(read, "the source has no such blocks under this lease")
            elif not self._awaited[read]:
                self._end(read, None)
        while link.rcvmore:
            link.recv(copy=False)

    def _end(self, read: Read, error: str | None) -> None:
        """Pieces that arrive after this match nothing, and are dropped."""
        if read in self._awaited:
            for number in self._awaited.pop(read):
                del self._pieces[number]
            self._on_end(read, error)
