"""Shares a host's free memory among the KV pools on it, whichever commands or users started them.

A pool on a CPU takes memory as its blocks are first used. Each one publishes its size and what it has taken. While the
sizes add up to more than the host can spare, every pool is held to the same fraction of its size.
"""

import math
import re
import socket
import sys
import time
import uuid
import weakref
from pathlib import Path

from baton.host import this_host
from baton.kv_cache.block_pool import BlockPool

_SECONDS_BETWEEN_LOOKS = 1.0
_SHARE_LEFT_FREE = 0.1
_LEAST_SHARE_DIVISOR = 8  # anyone can publish a claim, so none takes a pool below an eighth of the spare memory
_CLAIM_PREFIX = "baton-kv-claim"


class MemoryClaim:
    """A pool's published size. It is the name of an abstract Unix socket, so it ends when its process does."""

    def __init__(self) -> None:
        self._id = uuid.uuid4().hex[:16]
        self._withdraw = weakref.finalize(self, lambda: None)

    def publish(self, size_bytes: int, taken_bytes: int) -> tuple[int, int]:
        """Returns both figures, summed over the host's pools. Only Linux shows the others."""
        if sys.platform != "linux":
            return size_bytes, taken_bytes
        marker = socket.socket(socket.AF_UNIX)
        marker.bind(f"\0{_CLAIM_PREFIX}-{self._id}-{size_bytes}-{taken_bytes}-{time.monotonic_ns()}")
        self._withdraw()
        self._withdraw = weakref.finalize(self, marker.close)
        listed = Path("/proc/net/unix").read_text("latin-1")
        found = re.findall(rf"@{_CLAIM_PREFIX}-(\w+)-([0-9]+)-([0-9]+)-", listed)
        claims = {name: (int(size), int(taken)) for name, size, taken in found} | {self._id: (size_bytes, taken_bytes)}
        return sum(size for size, _ in claims.values()), sum(taken for _, taken in claims.values())


class MemoryWatch:
    def __init__(self, pool: BlockPool, block_bytes: int, is_on_host: bool = True) -> None:
        """Watches only a pool in host memory. One on a GPU has all its memory from the start."""
        self._pool = pool
        self._block_bytes = block_bytes
        self._claim = MemoryClaim()
        self._floor_bytes = int(this_host().free_bytes * _SHARE_LEFT_FREE)
        self._next_look = 0.0 if is_on_host and block_bytes else math.inf
        self.look()

    def look(self) -> None:
        """Sets the pool's limit."""
        if (now := time.monotonic()) < self._next_look:
            return
        self._next_look = now + _SECONDS_BETWEEN_LOOKS
        pool, block_bytes = self._pool, self._block_bytes
        claimed_bytes, taken_bytes = self._claim.publish(pool.total * block_bytes, pool.touched * block_bytes)
        spare_bytes = max(0, this_host().free_bytes - self._floor_bytes)
        fair_blocks = pool.total * (taken_bytes + spare_bytes) // claimed_bytes
        fair_blocks = max(fair_blocks, spare_bytes // _LEAST_SHARE_DIVISOR // block_bytes)
        pool.limit = max(pool.touched, min(pool.total, fair_blocks, pool.touched + spare_bytes // block_bytes))
