import contextlib
import itertools
import json
import queue
import socket
import struct
import subprocess
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import asdict

from baton.distributed import messages as m
from baton.distributed.links import RankLinks
from baton.host import is_stopped
from baton.kv_cache.store import Copy, CopyFaults
from baton.lifeline import message_parts
from baton.logs import own_log
from baton.processes import ChildDied, start_child
from baton.runner.settings import EngineSettings
from baton.transfer.interface import MayRead, OnReadEnd, Read

_SEND_SECONDS = 60  # only a frozen rank leaves its socket full


class RemoteRank:
    """A follower rank's process, and its `Copier`. With `on_read_end` and `may_read`, it is its `Transceiver` too."""

    name: str
    description: bytes
    on_read_end: OnReadEnd
    may_read: MayRead

    def __init__(
        self,
        settings: EngineSettings,
        threads: int,
        rank: int,
        links: RankLinks | None,
        instance: str,
        on_lost: Callable[[str], None],
    ) -> None:
        """The rank inherits `links`, which are then closed in this process. With none, it runs on another node."""
        agent = None if links else settings.nodes.agents[rank // settings.ranks_per_node]
        self.host, self._links = agent[0] if agent else "", links or RankLinks()
        self.rank = rank
        self.progress = 0
        self.expert_load: dict[int, list[int]] = {}
        self.answers: queue.Queue[m.Done] = queue.Queue()
        self._on_lost = on_lost
        self._numbers = itertools.count()
        self._reads: dict[int, Read] = {}
        self._copies: dict[int, tuple[Copy, Callable[[CopyFaults], None]]] = {}
        ours, theirs = socket.socketpair()
        ours.setblocking(True)
        theirs.setblocking(True)
        ours.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack("ll", _SEND_SECONDS, 0))
        self._channel = m.RankChannel(ours.detach())
        setup = {"settings": asdict(settings), "threads": threads, "rank": rank, "channel": theirs.fileno()}
        setup |= {"links": asdict(self._links), "agent": agent, "instance": instance}
        if log := own_log():
            setup["log"] = asdict(log[0]), f"rank {rank} of {log[1]}", log[2]
        started: Future[subprocess.Popen[bytes]] = Future()
        # Linux kills the child when the thread that started it ends, so the listening thread starts it.
        threading.Thread(target=self._run, args=(setup, theirs, started), name=f"rank-{rank}", daemon=True).start()
        try:
            self._process = started.result()
        finally:
            self._links.close()

    def send(self, message: m.RankMessage) -> None:
        try:
            self._channel.send(message)
        except BlockingIOError:
            self._on_lost(f"rank {self.rank} has read nothing for {_SEND_SECONDS} s")
        except OSError:  # its listener says how it ended
            pass

    @property
    def is_stopped(self) -> bool:
        return is_stopped(self._process.pid)

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()

    def start(self, read: Read) -> None:
        self._reads[number := next(self._numbers)] = read
        self.send(m.StartRead(number, read))

    def abandon(self, read: Read) -> None:
        for number in [number for number, other in list(self._reads.items()) if other is read]:
            self.send(m.AbandonRead(number))

    def start_copy(self, copy: Copy, on_end: Callable[[CopyFaults], None]) -> None:
        self._copies[number := next(self._numbers)] = copy, on_end
        self.send(m.StartCopy(number, copy))

    def abandon_copy(self, copy: Copy) -> None:
        for number in [number for number, (other, _) in list(self._copies.items()) if other is copy]:
            self.send(m.AbandonCopy(number))

    def _run(self, setup: dict, theirs: socket.socket, started: Future) -> None:
        try:
            with theirs:
                module = "baton.distributed.tunnel" if self.host else "baton.distributed"
                process = start_child(module, bufsize=0, pass_fds=[theirs.fileno(), *self._links.descriptors])
        except OSError as error:
            started.set_exception(error)
            return
        started.set_result(process)
        assert process.stdin and process.stdout
        with process.stdin, process.stdout:
            with contextlib.suppress(OSError, EOFError):
                process.stdin.writelines(message_parts(setup))
                while True:
                    self._on_message(self._channel.receive())
            told = process.stdout.readline() if self.host else b""  # by a tunnel, of the real rank's end
            self._on_lost(f"rank {self.rank} {json.loads(told)['end'] if told else ChildDied(process.wait())}")

    def _on_message(self, message: m.RankMessage) -> None:
        match message:
            case m.Progress(count, expert_load):
                self.progress, self.expert_load = count, expert_load
            case m.ReadEnded(number, error):
                self.on_read_end(self._reads.pop(number), error)
            case m.CopyEnded(number, faults):
                self._copies.pop(number)[1](faults)
            case m.AskReadPermission(reader, lease, first, end):
                self.send(m.ReadPermission(self.may_read(reader, lease, range(first, end))))
            case m.Done():
                self.answers.put(message)
            case m.Failed(problem):
                self._on_lost(f"rank {self.rank}{f' on {self.host}' if self.host else ''} failed: {problem}")
