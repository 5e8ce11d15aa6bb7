"""The interface of ranks that exchange tensors, and its plainest form: socket pairs on one host."""

import contextlib
import queue
import select
import socket
import threading
from collections.abc import Callable, Sequence
from typing import Protocol

import torch

from baton.errors import first_line

MOST_UNRECEIVED = 64  # sends that a stage may be ahead of the next


class LinkBroken(Exception):
    """An exchange with another rank failed, probably because that rank died."""


class ProcessGroup(Protocol):
    """Ranks that exchange contiguous tensors. `pieces` has one row for each rank, of the shape of `sent`."""

    def all_gather(self, sent: torch.Tensor, pieces: torch.Tensor) -> None: ...

    def gather(self, sent: torch.Tensor, pieces: torch.Tensor) -> None:
        """Gathers at the first rank. The others' `pieces` are empty."""

    def send(self, sent: torch.Tensor) -> None:
        """Sends from the first of two ranks to the second, without waiting. `sent` must not change afterwards."""

    def receive(self, buffer: torch.Tensor) -> None: ...

    def abort(self) -> None:
        """Ends every wait, when the instance is ending. Any thread may call it."""


class SocketGroup:
    """A group over socket pairs that the ranks inherited. Nothing listens, so no other process can reach them."""

    def __init__(self, peers: Sequence[socket.socket | None]) -> None:
        """`peers` has a socket to each rank of the group, and None in this rank's own place."""
        self._index = peers.index(None)
        self._peers = {rank: peer for rank, peer in enumerate(peers) if peer}
        self._unsent: queue.Queue[torch.Tensor] | None = None
        for peer in self._peers.values():
            peer.setblocking(False)

    def all_gather(self, sent: torch.Tensor, pieces: torch.Tensor) -> None:
        _exchange(dict.fromkeys(self._peers.values(), bytes_of(sent)), self._receive_buffers(pieces))
        pieces[self._index] = sent

    def gather(self, sent: torch.Tensor, pieces: torch.Tensor) -> None:
        if self._index:
            _exchange({self._peers[0]: bytes_of(sent)}, {})
        else:
            pieces[0] = sent
            _exchange({}, self._receive_buffers(pieces))

    def send(self, sent: torch.Tensor) -> None:
        if self._unsent is None:
            self._unsent = queue.Queue(MOST_UNRECEIVED)
            threading.Thread(target=self._send_all, args=[self._unsent], name="next stage", daemon=True).start()
        self._unsent.put(sent)

    def receive(self, buffer: torch.Tensor) -> None:
        _exchange({}, {self._peers[0]: bytes_of(buffer)})

    def abort(self) -> None:
        """Does nothing: a rank's sockets close when it dies, which ends every wait for it."""

    def _receive_buffers(self, pieces: torch.Tensor) -> dict[socket.socket, memoryview]:
        whole = bytes_of(pieces)
        size = len(whole) // len(pieces)
        return {peer: whole[rank * size : (rank + 1) * size] for rank, peer in self._peers.items()}

    def _send_all(self, unsent: queue.Queue[torch.Tensor]) -> None:
        with contextlib.suppress(LinkBroken):  # the leader hears of that rank's death, and ends this one
            while True:
                _exchange({self._peers[1]: bytes_of(unsent.get())}, {})


def bytes_of(tensor: torch.Tensor) -> memoryview:
    return tensor.view(torch.uint8).numpy().data.cast("B")


def _exchange(sends: dict[socket.socket, memoryview], receives: dict[socket.socket, memoryview]) -> None:
    """Sends and receives at once, since two ranks that each sent first would wait for ever on full sockets."""
    while True:
        _move_some(sends, socket.socket.send)
        _move_some(receives, socket.socket.recv_into)
        if not (sends or receives):
            return
        waiting = select.poll()
        for peer in sends.keys() | receives.keys():
            events = (select.POLLOUT if peer in sends else 0) | (select.POLLIN if peer in receives else 0)
            waiting.register(peer, events)
        waiting.poll()


def _move_some(left: dict[socket.socket, memoryview], move: Callable[[socket.socket, memoryview], int]) -> None:
    for peer, data in list(left.items()):
        try:
            count = move(peer, data)
        except BlockingIOError:
            continue
        except OSError as error:
            raise LinkBroken(first_line(error)) from None
        if not count:
            raise LinkBroken("the other rank has closed its socket")
        if count < len(data):
            left[peer] = data[count:]
        else:
            del left[peer]
