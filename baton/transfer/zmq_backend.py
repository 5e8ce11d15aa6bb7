"""KV blocks over ZMQ, on a port and a thread of their own so that they delay no token or heartbeat."""

import itertools
import threading
from collections.abc import Iterator

import numpy as np
import zmq

from baton.errors import first_line
from baton.kv_cache.pool_memory import PoolMemory
from baton.protocol import sockets
from baton.protocol.codec import BadFrame, Codec
from baton.protocol.messages import TRIAL_LEASE, BlockData, ByteRegion, ReadBlocks
from baton.transfer.interface import MayRead, OnReadEnd, Read, RegionPair, fits, view_of

_PIECE_BYTES = 2 << 20  # one piece is copied into the pool while the next is on the wire
_PIECES_AHEAD = 32  # of one read. A GPU's pool is copied to be sent, so this bounds the source's host memory
_MAX_HEADER_BYTES = 4096
_LINK_CHECK_SECONDS = 0.2  # a link that ZMQ closes wakes no poll
_LINK_IS_CLOSED = f"the link to the source {sockets.CLOSED_FOR_GOOD}"


class ZmqTransceiver:
    name = "zmq"

    def __init__(self, pool: PoolMemory, host: str, codec: Codec, on_end: OnReadEnd, may_read: MayRead) -> None:
        self._pool = pool
        self._codec = codec
        self._on_end = on_end
        self._may_read = may_read
        self._piece_blocks = max(1, _PIECE_BYTES // pool.block_bytes)
        self._numbers = itertools.count()
        self._pieces: dict[int, tuple[Read, range]] = {}  # asked for, with the blocks that each goes to
        self._awaited: dict[Read, set[int]] = {}
        self._unasked: dict[Read, Iterator[tuple[int, int, int]]] = {}
        self._links: dict[Read, zmq.Socket] = {}
        self._loop = sockets.SocketLoop(codec.link_key)
        server, port = sockets.listen(host, codec.link_key, _MAX_HEADER_BYTES)
        self._loop.watch(server, self._serve)
        self.description = str(port).encode()
        threading.Thread(target=self._run, name="zmq-transfer", daemon=True).start()

    def start(self, read: Read) -> None:
        self._loop.call_soon(self._begin, read)

    def abandon(self, read: Read) -> None:
        self._loop.call_soon(self._end, read, "abandoned")

    def _run(self) -> None:
        while True:
            self._loop.turn(_LINK_CHECK_SECONDS if self._links else None)
            for read in [read for read, link in self._links.items() if sockets.is_closed_for_good(link)]:
                self._end(read, _LINK_IS_CLOSED)

    def _begin(self, read: Read) -> None:
        largest = max(self._pool.block_bytes, read.cut.source.block_bytes if read.cut else 0)
        self._awaited[read], self._unasked[read] = set(), iter(read.runs(max(1, _PIECE_BYTES // largest)))
        self._ask(read, _PIECES_AHEAD)

    def _ask(self, read: Read, pieces: int) -> None:
        if not (runs := list(itertools.islice(self._unasked[read], pieces))):
            if not self._awaited[read]:
                self._end(read, None)
            return
        try:
            frame_bytes = self._piece_blocks * self._pool.block_bytes + _MAX_HEADER_BYTES
            link = self._loop.dial(read.source, int(read.source.pool), self._receive, frame_bytes)
        except (OSError, ValueError, zmq.ZMQError) as error:
            self._end(read, first_line(error))
            return
        self._links.setdefault(read, link)  # if that one is replaced, what was asked over it is lost
        region = read.cut.source if read.cut else None
        for source, target, count in runs:
            number = next(self._numbers)
            self._pieces[number] = read, range(target, target + count)
            self._awaited[read].add(number)
            try:
                link.send(self._codec.encode(ReadBlocks(number, read.source.id, read.lease, source, count, region)))
            except zmq.Again:
                self._end(read, _LINK_IS_CLOSED)
                return

    def _serve(self, server: zmq.Socket) -> None:
        for reader, frame, *_ in sockets.waiting_messages(server):
            try:
                sender, asked = self._codec.decode(frame)
            except BadFrame:
                continue
            if isinstance(asked, ReadBlocks):
                pool, end = self._pool, asked.first_block + asked.count
                exists = asked.source == self._codec.sender and 0 <= asked.first_block < end <= pool.blocks
                exists &= asked.region is None or fits(asked.region, pool.block_bytes)
                blocks = range(asked.first_block, end)
                is_theirs = exists and len(blocks) <= self._piece_blocks and self._may_read(sender, asked.lease, blocks)
                data = self._bytes_of(blocks, asked.region) if is_theirs else b""
                if exists and asked.lease == TRIAL_LEASE:  # it proves the link, and shows no one's KV
                    zeros = bytes(pool.block_bytes)
                    data = zeros if asked.region is None else bytes(view_of(asked.region, memoryview(zeros)).size)
                # ZMQ sends later, by when a staging buffer holds the next piece.
                server.send_multipart([reader, self._codec.encode(BlockData(asked.number)), data], copy=pool.is_staged)

    def _bytes_of(self, blocks: range, region: ByteRegion | None) -> memoryview:
        whole = self._pool.read(blocks)
        return whole if region is None else np.ascontiguousarray(view_of(region, whole)).data

    def _store(self, link: zmq.Socket, blocks: range, cut: RegionPair | None) -> bool:
        if cut is None:
            return self._pool.write(blocks, lambda buffer: link.recv_into(buffer) == buffer.nbytes)
        data = np.frombuffer(link.recv(copy=False).buffer, np.uint8)
        # A staged pool is written in whole blocks, and other ranks' parts of these may be there already.
        before = bytes(self._pool.read(blocks)) if self._pool.is_staged else None

        def fill(buffer: memoryview) -> bool:
            if len(data) != (place := view_of(cut.target, buffer)).size:
                return False
            if before:
                buffer.cast("B")[:] = before
            place[...] = data.reshape(place.shape)
            return True

        return self._pool.write(blocks, fill)

    def _receive(self, link: zmq.Socket) -> None:
        try:
            _, header = self._codec.decode(link.recv())
        except BadFrame:
            header = None
        if isinstance(header, BlockData) and header.number in self._pieces and link.rcvmore:
            read, target = self._pieces.pop(header.number)
            self._awaited[read].remove(header.number)
            if not self._store(link, target, read.cut):
                self._end(read, "the source has no such blocks under this lease")
            else:
                self._ask(read, 1)
        while link.rcvmore:
            link.recv(copy=False)

    def _end(self, read: Read, error: str | None) -> None:
        """Reports a read's end. Any of its pieces that arrive later are dropped."""
        if read in self._awaited:
            del self._unasked[read]
            self._links.pop(read, None)
            for number in self._awaited.pop(read):
                del self._pieces[number]
            self._on_end(read, error)
