"""The leader's end of another rank's process."""

import contextlib
import itertools
import json
import os
import queue
import socket
import struct
import subprocess
import sys
import threading
from collections.abc import Callable
from dataclasses import asdict

import psutil

from baton.distributed import messages as o
from baton.lifeline import ONE_THREAD, how_it_ended
from baton.runner.settings import EngineSettings
from baton.transfer.interface import MayRead, OnReadEnd, Read

_SEND_SECONDS = 60  # only a frozen rank leaves its socket full


class RemoteRank:
    """It is that rank's `Transceiver` too, once `on_read_end` and `may_read` are set."""

    name: str
    description: bytes
    on_read_end: OnReadEnd
    may_read: MayRead

    def __init__(
        self,
        settings: EngineSettings,
        threads: int,
        rank: int,
        sockets: dict[int, socket.socket],
        on_lost: Callable[[str], None],
    ) -> None:
        """It passes `sockets` on to the rank, and closes them here."""
        self.sockets = {peer: end.fileno() for peer, end in sockets.items()}
        self.rank = rank
        self.progress = 0
        self.answers: queue.Queue[o.Done] = queue.Queue()
        self._on_lost = on_lost
        self._numbers = itertools.count()
        self._reads: dict[int, Read] = {}
        ours, theirs = socket.socketpair()
        ours.setblocking(True)
        theirs.setblocking(True)
        ours.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack("ll", _SEND_SECONDS, 0))
        self._line = o.RankChannel(ours.detach())
        orders = {"settings": asdict(settings), "threads": threads, "rank": rank, "line": theirs.fileno()}
        started: queue.SimpleQueue[subprocess.Popen[bytes] | OSError] = queue.SimpleQueue()
        # Linux kills the child when the thread that started it ends, so that is the one which listens to it.
        threading.Thread(target=self._run, args=(orders, theirs, started), name=f"rank-{rank}", daemon=True).start()
        process = started.get()
        for end in sockets.values():
            end.close()
        if isinstance(process, OSError):
            raise process
        self._process = process

    def send(self, order: o.RankMessage) -> None:
        try:
            self._line.send(order)
        except BlockingIOError:
            self._on_lost(f"rank {self.rank} has read nothing for {_SEND_SECONDS} s")
        except OSError:  # its listener says how it ended
            pass

    @property
    def is_stopped(self) -> bool:
        with contextlib.suppress(psutil.Error):
            return psutil.Process(self._process.pid).status() == psutil.STATUS_STOPPED
        return False

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()

    def start(self, read: Read) -> None:
        self._reads[number := next(self._numbers)] = read
        self.send(
            o.StartRead(number, read.source, list(read.source_blocks), list(read.target_blocks), read.lease, read.cut)
        )

    def abandon(self, read: Read) -> None:
        for number in [number for number, other in list(self._reads.items()) if other is read]:
            self.send(o.AbandonRead(number))

    def _run(self, orders: dict, theirs: socket.socket, started: queue.SimpleQueue) -> None:
        try:
            with theirs:
                process = subprocess.Popen(
                    [sys.executable, "-P", "-m", "baton.distributed"],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.DEVNULL,
                    bufsize=0,
                    pass_fds=[theirs.fileno(), *self.sockets.values()],
                    env={**os.environ, **ONE_THREAD},
                    start_new_session=True,
                )
        except OSError as error:
            started.put(error)
            return
        started.put(process)
        assert process.stdin
        with process.stdin:
            with contextlib.suppress(OSError, EOFError):
                process.stdin.write(json.dumps(orders).encode() + b"\n")
                while True:
                    self._hear(self._line.receive())
            self._on_lost(f"rank {self.rank} {how_it_ended(process.wait())}")

    def _hear(self, order: o.RankMessage) -> None:
        match order:
            case o.Progress(count):
                self.progress = count
            case o.ReadEnded(number, error):
                self.on_read_end(self._reads.pop(number), error)
            case o.MayItRead(reader, lease, first, end):
                self.send(o.ReadPermission(self.may_read(reader, lease, range(first, end))))
            case o.Done():
                self.answers.put(order)
            case o.Failed(problem):
                self._on_lost(f"rank {self.rank} failed: {problem}")
