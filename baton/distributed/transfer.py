"""Opens an instance's transceiver: one for each of its ranks, behind one that re-slices."""

from functools import partial

from baton.distributed.leader import Leader
from baton.distributed.messages import OpenTransceiver
from baton.engine.executor import StepExecutor
from baton.kernels.interface import KVCache
from baton.protocol.codec import Codec
from baton.runner.settings import EngineSettings
from baton.transfer.interface import MayRead, OnReadEnd, Transceiver
from baton.transfer.reslice import ReslicingTransceiver, drafter_id, rank_id, worker_of
from baton.transfer.select import TransportSettings


def open_instance_transceiver(
    executor: StepExecutor,
    settings: EngineSettings,
    transport: TransportSettings,
    secret: str,
    worker_id: str,
    on_end: OnReadEnd,
    may_read: MayRead,
) -> tuple[Transceiver, str | None]:
    """Returns the transceiver and, if the `default` back end could not load NIXL, the reason."""
    runner, drafter = executor.runner, executor.speculator.drafter if executor.speculator else None
    whole = ReslicingTransceiver(runner.config, runner.layout, settings, on_end, executor.after_copies)
    parallel = settings.parallel

    def may_its_worker_read(reader: str, lease: str, blocks: range, rank: int = 0) -> bool:
        first = settings.blocks_of(rank % parallel.kv_ranks).start
        return may_read(worker_of(reader), lease, range(first + blocks.start, first + blocks.stop))

    def open_local(cache: KVCache, sender: str) -> tuple[Transceiver, str | None]:
        pool = runner.kernels.pool_memory(cache)
        return transport.open(pool, Codec(secret, sender), whole.on_part_end, may_its_worker_read)

    own, note = open_local(runner.cache, rank_id(worker_id, parallel.leader, parallel.ranks))
    ranks, hosts = [own], {}
    if isinstance(runner, Leader):
        for follower in runner.followers:
            follower.name, follower.on_read_end = own.name, whole.on_part_end
            follower.may_read = partial(may_its_worker_read, rank=follower.rank)
            follower.send(OpenTransceiver(transport, secret, rank_id(worker_id, follower.rank, parallel.ranks)))
        for follower, opened in zip(runner.followers, runner.answers(), strict=True):
            follower.description = opened.description
        ranks = [*runner.followers[: runner.rank], own, *runner.followers[runner.rank :]]
        hosts = {follower.rank: follower.host for follower in runner.followers if follower.host}
    if drafter and drafter.cache:
        whole.attach(ranks, hosts, open_local(drafter.cache, drafter_id(worker_id))[0], drafter.identity)
    else:
        whole.attach(ranks, hosts)
    return whole, note
