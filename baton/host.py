"""This machine's cores and free memory, within any container limits."""

import contextlib
import functools
import math
import os
import resource
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from baton.core_board import can_share_cores
from baton.shared_memory import can_share

_CGROUP = Path("/sys/fs/cgroup")
_NODES = Path("/sys/devices/system/node")
_MOST_OPEN_FILES = 1 << 20


@dataclass(frozen=True)
class Host:
    cores: int
    free_bytes: int
    shares_weights: bool = False
    shares_cores: bool = False
    numa_cores: dict[int, int] = field(default_factory=dict)  # by node; empty under a CPU quota, which spans them
    worker_node: int = 0  # for a worker that spans several machines: which of them this is


def allow_many_sockets() -> None:
    """Raises the limit on open files as far as is allowed, from the usual 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    most = _MOST_OPEN_FILES if hard == resource.RLIM_INFINITY else hard
    if soft != resource.RLIM_INFINITY and soft < most:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, hard))


def is_stopped(pid: int) -> bool:
    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).status() == psutil.STATUS_STOPPED
    return False


def numa_cpus(nodes: Path = _NODES) -> dict[int, set[int]]:
    """Returns the CPUs that this process may use on each NUMA node that has any."""
    found: dict[int, set[int]] = {}
    for link in nodes.glob("node[0-9]*/cpu[0-9]*"):
        if (cpu := int(link.name.removeprefix("cpu"))) in os.sched_getaffinity(0):
            found.setdefault(int(link.parent.name.removeprefix("node")), set()).add(cpu)
    return dict(sorted(found.items()))


@contextlib.contextmanager
def on_cpus(cpus: set[int] | None) -> Iterator[None]:
    """Keeps the calling thread to these CPUs during the block. Threads that it starts meanwhile stay there."""
    if not cpus:
        yield
        return
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cpus)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


@functools.cache
def _numa_counts(nodes: Path) -> dict[int, int]:
    return {node: len(cpus) for node, cpus in numa_cpus(nodes).items()}


def this_host(cgroup: Path = _CGROUP, nodes: Path = _NODES) -> Host:
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    cores = min(usable, psutil.cpu_count(logical=False) or usable)  # a second hardware thread adds no multipliers
    unlimited_cores, free_bytes = cores, psutil.virtual_memory().available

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
    by_node = _numa_counts(nodes) if cores == unlimited_cores else {}
    numa_cores = {node: max(1, count * cores // usable) for node, count in by_node.items()}
    return Host(cores, free_bytes, can_share(), can_share_cores(), numa_cores)
