"""What this machine has to share out, within any container limits."""

import contextlib
import math
import os
from dataclasses import dataclass
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")


@dataclass(frozen=True)
class Host:
    cores: int
    free_bytes: int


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
    for limit, stat, key in (
        ("memory.max", "memory.stat", "anon"),
        ("memory/memory.limit_in_bytes", "memory/memory.stat", "total_rss"),
    ):
        with contextlib.suppress(OSError, ValueError):
            stats = words(stat)
            free_bytes = min(free_bytes, int(words(limit)[0]) - int(stats[stats.index(key) + 1]))
    return Host(cores, free_bytes)
