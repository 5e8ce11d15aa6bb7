"""Opens an instance's cache tiers. The leader has their stores, and each rank copies its own part of a block."""

import hashlib
import itertools
from collections.abc import Callable
from dataclasses import astuple
from functools import partial
from typing import NamedTuple

from baton.distributed.leader import Leader
from baton.distributed.messages import OpenCopier
from baton.engine.executor import StepExecutor
from baton.engine.kv_ranks import KVRanks
from baton.kv_cache.block_files import FORMAT_VERSION, Section, section_bytes
from baton.kv_cache.copier import PoolCopier
from baton.kv_cache.disk_folder import DiskFolder
from baton.kv_cache.disk_tier import DiskStore
from baton.kv_cache.host_tier import HostStore
from baton.kv_cache.media import PoolMedia
from baton.kv_cache.store import Copier, Copy, CopyFaults, Store
from baton.models.parts import divide
from baton.protocol.request import DISK
from baton.runner.settings import EngineSettings


class _Part(NamedTuple):
    """A pool that has some of each block: a rank's, or a draft head's."""

    identity: str  # equal for parts that have the same bytes, such as each rank's copy of a latent
    block_bytes: int
    rank: int | None  # None for the head, which has a part of every KV rank's blocks


class InstanceTiers:
    """The stores of an engine's tiers, and their `Copier`. A copy ends when all its parts have."""

    def __init__(
        self, executor: StepExecutor, kv: KVRanks, settings: EngineSettings, call_soon: Callable[..., None]
    ) -> None:
        self._after_copies, self._call_soon, self._settings = executor.after_copies, call_soon, settings
        self._open: dict[Copy, dict[Copier, CopyFaults | None]] = {}
        parts, tiers, pools = _parts_of(executor, settings), settings.tiers, range(settings.parallel.kv_ranks)

        block_bytes = sum(part.block_bytes for part in parts if self._serves(part, 0))
        slots = tiers.host_bytes // len(pools) // block_bytes
        self._stores: list[list[Store]] = []
        if slots:
            self._stores.append([HostStore(slots, block_bytes, pool * slots) for pool in pools])

        sizes = {part.identity: section_bytes(part.block_bytes) for part in parts}
        *offsets, file_bytes = itertools.accumulate(sizes.values(), initial=0)
        layout_id = hashlib.sha256(repr((FORMAT_VERSION, executor.numerics_id, sizes)).encode()).digest()[:8]
        sections = {name: Section(executor.numerics_id, layout_id, at) for name, at in zip(sizes, offsets, strict=True)}
        if tiers.disk_path:
            folder = DiskFolder(tiers.disk_path, tiers.disk_bytes, layout_id, file_bytes)
            self._stores.append([DiskStore(folder, call_soon)] * len(pools))

        self._copiers: dict[Copier, _Part] = {}
        for part in parts:
            own_slots = slots * len(pools) if part.rank is None else slots
            media = PoolMedia(own_slots, sections[part.identity] if tiers.disk_path else None)
            self._copiers[_open_copier(executor, part, media)] = part
        for stores in self._stores:
            kv.add_tier(stores, self)

    def start_copy(self, copy: Copy, on_end: Callable[[CopyFaults], None]) -> None:
        pool = copy.blocks[0] // self._settings.num_blocks
        copiers = [copier for copier, part in self._copiers.items() if self._serves(part, pool)]
        if copy.store == DISK and not copy.is_load:  # equal parts share a section
            copiers = [*{self._copiers[copier].identity: copier for copier in copiers}.values()]
        self._open[copy] = dict.fromkeys(copiers)
        for copier in copiers:
            on_part_end = partial(self._call_soon, self._on_part_end, copy, copier, on_end)
            # A load may target the source of a copy that a step has yet to make, and no save may overtake a load.
            self._after_copies(partial(copier.start_copy, copy, on_part_end))

    def abandon_copy(self, copy: Copy) -> None:
        for copier in self._open[copy]:
            self._after_copies(partial(copier.abandon_copy, copy))

    def close(self) -> None:
        for stores in self._stores:
            stores[0].close()
        for copier in self._copiers:
            if isinstance(copier, PoolCopier):  # the others end with their processes
                copier.close()

    def _serves(self, part: _Part, pool: int) -> bool:
        return part.rank is None or part.rank % self._settings.parallel.kv_ranks == pool

    def _on_part_end(
        self, copy: Copy, copier: Copier, on_end: Callable[[CopyFaults], None], faults: CopyFaults
    ) -> None:
        ends = self._open[copy]
        ends[copier] = faults
        if None not in ends.values():
            del self._open[copy]
            on_end({position: fault for each in filter(None, ends.values()) for position, fault in each.items()})


def _parts_of(executor: StepExecutor, settings: EngineSettings) -> list[_Part]:
    shards = divide(executor.runner.config, *astuple(settings.parallel))
    layouts = [shard.of_layout(executor.layout) for shard in shards]
    parts = [_Part(repr(layout), layout.block_bytes, rank) for rank, layout in enumerate(layouts) if layout.block_bytes]
    if executor.speculator and (cache := executor.speculator.drafter.cache):
        parts.append(_Part(executor.speculator.drafter.identity, cache.data[0].nbytes, None))
    return parts


def _open_copier(executor: StepExecutor, part: _Part, media: PoolMedia) -> Copier:
    runner = executor.runner
    if isinstance(runner, Leader) and part.rank not in (None, runner.rank):
        (follower,) = (each for each in runner.followers if each.rank == part.rank)
        follower.send(OpenCopier(media))
        runner.answer_of(follower)
        return follower
    cache = executor.speculator.drafter.cache if executor.speculator and part.rank is None else runner.cache
    assert cache
    return media.open(runner.kernels.pool_memory(cache))
