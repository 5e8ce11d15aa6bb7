"""This machine's cores and free memory, within any container limits."""

import contextlib
import math
import os
import resource
from dataclasses import dataclass
from pathlib import Path

import psutil

from baton.shared_memory import can_share

_CGROUP = Path("/sys/fs/cgroup")
_MOST_OPEN_FILES = 1 << 20


@dataclass(frozen=True)
class Host:
    cores: int
    free_bytes: int
    shares_weights: bool = False


def allow_many_sockets() -> None:
    """Raises the limit on open files as far as is allowed, from the usual 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    most = _MOST_OPEN_FILES if hard == resource.RLIM_INFINITY else hard
    if soft != resource.RLIM_INFINITY and soft < most:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, hard))


def this_host(cgroup: Path = _CGROUP) -> Host:
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    cores = min(usable, psutil.cpu_count(logical=False) or usable)  # a second hardware thread adds no multipliers
    free_bytes = psutil.virtual_memory().available

    def words(*names: str) -> list[str]:
        return [word for name in names for word in (cgroup / name).read_text().split()]

    # Each limit is tried under its cgroup v2 and v1 names. An absent file or "max" means that there is none.
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):
            quota, period = map(int, words(*names))
            if quota > 0:
                cores = min(cores, math.ceil(quota / period))
    for limit, stat, keys in (
        ("memory.max", "memory.stat", ("anon", "shmem")),
        ("memory/memory.limit_in_bytes", "memory/memory.stat", ("total_rss", "total_shmem")),
    ):
        with contextlib.suppress(OSError, ValueError):
            stats = words(stat)
            used_bytes = sum(int(stats[stats.index(key) + 1]) for key in keys if key in stats)
            free_bytes = min(free_bytes, int(words(limit)[0]) - used_bytes)
    return Host(cores, free_bytes, can_share())
