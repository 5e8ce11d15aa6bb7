"""Opens an instance's transceiver: one for each of its ranks, behind one that re-slices."""

from collections.abc import Callable
from functools import partial

from baton.distributed.leader import Leader
from baton.distributed.messages import OpenTransceiver
from baton.engine.executor import StepExecutor
from baton.protocol.codec import Codec
from baton.runner.settings import ParallelSettings
from baton.transfer.interface import MayRead, OnReadEnd, Read, Transceiver
from baton.transfer.reslice import ReslicingTransceiver, drafter_id, rank_id, worker_of
from baton.transfer.select import TransportSettings


class _AfterCopies:
    """Holds reads back until pending block copies are made, since a read may target a copy's source."""

    def __init__(self, inner: Transceiver, defer: Callable[[Callable[[], None]], None]) -> None:
        self.name, self.description = inner.name, inner.description
        self._inner, self._defer = inner, defer

    def start(self, read: Read) -> None:
        self._defer(partial(self._inner.start, read))

    def abandon(self, read: Read) -> None:
        self._defer(partial(self._inner.abandon, read))


def open_instance_transceiver(
    runner: StepExecutor,
    parallel: ParallelSettings,
    transport: TransportSettings,
    secret: str,
    worker_id: str,
    on_end: OnReadEnd,
    may_read: MayRead,
) -> tuple[Transceiver, str | None]:
    """Returns the transceiver and, if the `default` back end could not load NIXL, the reason."""
    shard, drafter = runner.shard, runner.speculator.drafter if runner.speculator else None
    leader, notes = shard if isinstance(shard, Leader) else None, []

    def may_its_worker_read(reader: str, lease: str, blocks: range) -> bool:
        return may_read(worker_of(reader), lease, blocks)

    def open_ranks(on_part_end: OnReadEnd) -> list[Transceiver]:
        codec = Codec(secret, rank_id(worker_id, leader.rank if leader else 0, parallel.ranks))
        own, note = transport.open(shard.kernels.pool_memory(shard.cache), codec, on_part_end, may_its_worker_read)
        notes.append(note)
        if not leader:
            return [own]
        for follower in leader.followers:
            follower.name, follower.on_read_end, follower.may_read = own.name, on_part_end, may_its_worker_read
            sender = rank_id(worker_id, follower.rank, parallel.ranks)
            follower.send(OpenTransceiver(transport, secret, sender))
        for follower, opened in zip(leader.followers, leader.answers(), strict=True):
            follower.description = opened.description
        return [*leader.followers[: leader.rank], own, *leader.followers[leader.rank :]]

    whole = ReslicingTransceiver(shard.config, shard.layout, (parallel.tensor, parallel.pipeline), open_ranks, on_end)
    if drafter and drafter.cache:
        pool, codec = shard.kernels.pool_memory(drafter.cache), Codec(secret, drafter_id(worker_id))
        whole.add_drafter(
            drafter.identity, lambda on_part_end: transport.open(pool, codec, on_part_end, may_its_worker_read)[0]
        )
    return _AfterCopies(whole, runner.after_copies), notes[0]
