"""The planner's cache tiers: the real policy of what to keep, and copies that only take time."""

from dataclasses import dataclass, field

from baton.kv_cache.host_tier import HostStore
from baton.protocol.request import DISK
from baton.runner.settings import TierSettings


@dataclass
class Channel:
    """Carries one copy at a time."""

    bytes_per_second: float
    free_at: float = 0.0

    def end_of(self, size: int, now: float) -> float:
        self.free_at = max(now, self.free_at) + size / self.bytes_per_second
        return self.free_at


@dataclass
class Disk:
    """One machine's disk. Its workers share each folder, and it reads and writes at once, each at the full rate."""

    name: str
    bytes_per_second: float
    _folders: dict[str, HostStore] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.reads, self.writes = Channel(self.bytes_per_second), Channel(self.bytes_per_second)

    def store_for(self, tiers: TierSettings, block_bytes: int) -> HostStore:
        if tiers.disk_path not in self._folders:
            store = self._folders[tiers.disk_path] = HostStore(tiers.disk_bytes // block_bytes, block_bytes, name=DISK)
            store.is_write_through, store.identity = True, f"{self.name}:{tiers.disk_path}"
        return self._folders[tiers.disk_path]
