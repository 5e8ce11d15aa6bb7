"""Keeps the prefix cache from taking a machine's last memory, which other processes may be growing into as well."""

import math
import time

from baton.engine.blocks import BlockPool
from baton.host import this_host

_SECONDS_BETWEEN_LOOKS = 1.0
_SHARE_LEFT_FREE = 0.1


class MemoryWatch:
    def __init__(self, pool: BlockPool, is_on_host: bool = True) -> None:
        """A pool on a GPU has all its memory from the start, so there is nothing to watch."""
        self._pool = pool
        self._floor_bytes = this_host().free_bytes * _SHARE_LEFT_FREE
        self._next_look = 0.0 if is_on_host else math.inf

    def look(self) -> None:
        if (now := time.monotonic()) >= self._next_look:
            self._next_look = now + _SECONDS_BETWEEN_LOOKS
            self._pool.is_memory_short = this_host().free_bytes < self._floor_bytes
