"""Opens the media of one pool's tiers, in whichever process has that pool."""

from dataclasses import dataclass

from baton.kv_cache.block_files import BlockFiles, Section
from baton.kv_cache.copier import Medium, PoolCopier
from baton.kv_cache.host_tier import HostSlots
from baton.kv_cache.pool_memory import PoolMemory
from baton.protocol.request import DISK, HOST


@dataclass(frozen=True)
class PoolMedia:
    host_slots: int
    section: Section | None  # of the disk tier's files

    def open(self, pool: PoolMemory) -> PoolCopier:
        media: dict[str, Medium] = {HOST: HostSlots(pool, self.host_slots)} if self.host_slots else {}
        return PoolCopier(pool, media | ({DISK: BlockFiles(self.section, pool.block_bytes)} if self.section else {}))
