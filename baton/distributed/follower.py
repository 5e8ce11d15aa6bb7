"""A rank other than the leader. A follower decides nothing: it runs the leader's steps, and moves its own KV."""

import contextlib
import os
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

from baton.distributed import messages as m
from baton.distributed.collectives import Collectives
from baton.distributed.groups import LinkBroken
from baton.distributed.links import RankLinks
from baton.distributed.rank import Rank
from baton.errors import SetupError, describe_failure
from baton.kv_cache.store import Copier, Copy, CopyFaults
from baton.protocol.codec import Codec
from baton.runner.new_weights import locate_new_weights
from baton.runner.settings import EngineSettings
from baton.transfer.interface import Read, Transceiver

_PROGRESS_SECONDS = 0.5
BLAME_SECONDS = 2.0  # a broken link is reported late, so that the death which broke it is what gets named


class Follower:
    def __init__(
        self, channel: m.RankChannel, settings: EngineSettings, threads: int, rank: int, links: RankLinks
    ) -> None:
        self._channel, self._settings = channel, settings
        self._rank = Rank(settings, threads, rank, Collectives(settings, rank, links))
        self._is_beside_leader = settings.parallel.leader in settings.ranks_beside(rank)
        self._transceiver: Transceiver
        self._copier: Copier
        self._copies: dict[int, Copy] = {}
        self._steps: queue.SimpleQueue[m.Step | m.DropWeights | m.KeepPool] = queue.SimpleQueue()
        self._loads = ThreadPoolExecutor(1, "load")
        self._permissions: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._reads: dict[int, Read] = {}
        self._numbers: dict[Read, int] = {}

    def serve(self) -> None:
        rank = self._rank
        self._channel.send(m.Done(rank.digests, adaptable=rank.adaptable, facts=rank.facts, mesh=rank.mesh_address))
        for name, work in {"model": self._run_steps, "progress": self._report_progress}.items():
            threading.Thread(target=partial(report_failure, self._channel, work), name=name, daemon=True).start()
        while True:
            self._handle(self._channel.receive())

    def _handle(self, message: m.RankMessage) -> None:
        match message:
            case m.Step() | m.DropWeights() | m.KeepPool():
                self._steps.put(message)
            case m.LoadWeights(handle, folder, source):
                self._loads.submit(self._load, partial(self._load_weights, handle, folder, source))
            case m.LoadAdapter(slot, adapter_id, data):
                self._loads.submit(self._load, partial(self._rank.load_adapter, slot, adapter_id, data))
            case m.StartRead(number, read):
                self._reads[number], self._numbers[read] = read, number
                self._transceiver.start(read)
            case m.AbandonRead(number) if open_read := self._reads.get(number):
                self._transceiver.abandon(open_read)
            case m.StartCopy(number, copy):
                self._copies[number] = copy
                self._copier.start_copy(copy, partial(self._on_copy_end, number))
            case m.AbandonCopy(number) if open_copy := self._copies.get(number):
                self._copier.abandon_copy(open_copy)
            case m.ReadPermission(may_read):
                self._permissions.put(may_read)
            case m.ExpectWrites(first, end):
                self._rank.expect_writes(range(first, end))
            case m.Connect(meshes, store):
                self._rank.connect(meshes, store)
                self._channel.send(m.Done())
            case m.WarmUp(num_tokens):
                self._rank.warm_up(num_tokens)
                self._channel.send(m.Done())
            case m.OpenTransceiver(transport, secret, sender):
                if not self._is_beside_leader:
                    transport = replace(transport, host=self._settings.nodes.address)
                pool, codec = self._rank.kernels.pool_memory(self._rank.cache), Codec(secret, sender)
                self._transceiver, _ = transport.open(pool, codec, self._on_read_end, self._may_read)
                self._channel.send(m.Done(description=self._transceiver.description))
            case m.OpenCopier(media):
                self._copier = media.open(self._rank.kernels.pool_memory(self._rank.cache))
                self._channel.send(m.Done())

    def _run_steps(self) -> None:
        while True:
            match self._steps.get():
                case m.Step(plan):
                    self._rank.batch.update(plan)
                    if plan.chunks:
                        self._rank.prepare_step(plan)(None, None)
                case m.DropWeights(handle):
                    self._rank.drop_weights(handle)
                case m.KeepPool(is_kept):
                    self._rank.keep_pool(is_kept)

    def _load_weights(self, handle: int, folder: str, source: str) -> dict[str, str]:
        if not self._is_beside_leader:
            folder = str(locate_new_weights(source or self._settings.model_folder, self._rank.config, self._settings))
        return self._rank.load_weights(handle, folder)

    def _load(self, work: Callable[[], dict[str, str] | None]) -> None:
        try:
            done = m.Done(work() or {})
        except Exception as error:  # whatever a bad file causes, the rank goes on serving
            done = m.Done(problem=describe_failure(error))
        self._channel.send(done)

    def _report_progress(self) -> None:
        reported = m.Progress(0, {})
        while True:
            time.sleep(_PROGRESS_SECONDS)
            load = {} if self._rank.part.rank else self._rank.expert_load()  # a stage's ranks all count the same
            if reported != (reported := m.Progress(self._rank.progress, load)):
                self._channel.send(reported)

    def _on_read_end(self, read: Read, error: str | None) -> None:
        del self._reads[number := self._numbers.pop(read)]
        self._channel.send(m.ReadEnded(number, error))

    def _on_copy_end(self, number: int, faults: CopyFaults) -> None:
        del self._copies[number]
        self._channel.send(m.CopyEnded(number, faults))

    def _may_read(self, reader: str, lease: str, blocks: range) -> bool:
        self._channel.send(m.AskReadPermission(reader, lease, blocks.start, blocks.stop))
        return self._permissions.get()


def report_failure(channel: m.RankChannel, work: Callable[[], None]) -> None:
    """Runs `work`, tells the leader why it failed, and ends the process."""
    with contextlib.suppress(OSError):  # the leader has gone
        try:
            work()
        except LinkBroken as error:
            time.sleep(BLAME_SECONDS)
            channel.send(m.Failed(f"it lost its link to another rank: {error}"))
        except (SetupError, OSError, EOFError, MemoryError) as error:
            channel.send(m.Failed(describe_failure(error)))
    os._exit(1)
