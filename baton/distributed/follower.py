"""A rank other than the leader. A follower decides nothing: it runs the leader's steps, and moves its own KV."""

import os
import queue
import socket
import threading
import time
from collections.abc import Callable
from functools import partial

from baton.distributed import messages as o
from baton.distributed.groups import LinkBroken
from baton.distributed.rank import Rank
from baton.errors import SetupError, first_line
from baton.protocol.codec import Codec
from baton.runner.settings import EngineSettings
from baton.transfer.interface import Read, Transceiver

_PROGRESS_SECONDS = 0.5
BLAME_SECONDS = 2.0  # a broken link is reported late, so that the death which broke it is what gets named


class Follower:
    def __init__(self, channel: o.RankChannel, settings: EngineSettings, threads: int, rank: int) -> None:
        self._channel = channel
        self._rank = Rank(settings, threads, rank)
        self._transceiver: Transceiver
        self._steps: queue.SimpleQueue[o.Step] = queue.SimpleQueue()
        self._permissions: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._reads: dict[int, Read] = {}
        self._numbers: dict[Read, int] = {}

    def serve(self) -> None:
        self._channel.send(o.Done(self._rank.digests))
        for name, work in {"model": self._run_steps, "progress": self._tell_progress}.items():
            threading.Thread(target=partial(report_failure, self._channel, work), name=name, daemon=True).start()
        while True:
            self._handle(self._channel.receive())

    def _handle(self, message: o.RankMessage) -> None:
        match message:
            case o.Step():
                self._steps.put(message)
            case o.StartRead():
                read = Read(
                    message.source, message.source_blocks, message.target_blocks, message.lease, cut=message.cut
                )
                self._reads[message.number], self._numbers[read] = read, message.number
                self._transceiver.start(read)
            case o.AbandonRead(number) if unended := self._reads.get(number):
                self._transceiver.abandon(unended)
            case o.ReadPermission(may_read):
                self._permissions.put(may_read)
            case o.ExpectWrites(first, end):
                self._rank.expect_writes(range(first, end))
            case o.Connect(sockets, store_file):
                self._rank.collectives.connect(
                    {rank: socket.socket(fileno=end) for rank, end in sockets.items()}, store_file
                )
                self._channel.send(o.Done())
            case o.WarmUp(num_tokens):
                self._rank.warm_up(num_tokens)
                self._channel.send(o.Done())
            case o.OpenTransceiver(transport, secret, sender):
                pool, codec = self._rank.kernels.pool_memory(self._rank.cache), Codec(secret, sender)
                self._transceiver, _ = transport.open(pool, codec, self._on_read_end, self._may_read)
                self._channel.send(o.Done(description=self._transceiver.description))

    def _run_steps(self) -> None:
        while True:
            self._rank.batch.update(plan := self._steps.get().plan)
            if plan.chunks:
                self._rank.prepare_step(plan)(None, None)

    def _tell_progress(self) -> None:
        told = 0
        while True:
            time.sleep(_PROGRESS_SECONDS)
            if told != (told := self._rank.progress):
                self._channel.send(o.Progress(told))

    def _on_read_end(self, read: Read, error: str | None) -> None:
        del self._reads[number := self._numbers.pop(read)]
        self._channel.send(o.ReadEnded(number, error))

    def _may_read(self, reader: str, lease: str, blocks: range) -> bool:
        self._channel.send(o.AskReadPermission(reader, lease, blocks.start, blocks.stop))
        return self._permissions.get()


def report_failure(channel: o.RankChannel, work: Callable[[], None]) -> None:
    """Runs `work`, tells the leader why it failed, and ends the process."""
    try:
        try:
            work()
        except LinkBroken as error:
            time.sleep(BLAME_SECONDS)
            channel.send(o.Failed(f"it lost its link to another rank: {error}"))
        except (SetupError, OSError, EOFError, MemoryError) as error:
            channel.send(o.Failed(str(error) if isinstance(error, SetupError) else first_line(error)))
    except OSError:  # the leader has gone
        pass
    os._exit(1)
