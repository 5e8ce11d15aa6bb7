"""KV sources: places outside a worker's pool from which a prompt's cached blocks can be filled."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from baton.kv_cache.block_pool import Holder, Reservation
from baton.protocol.request import Request

_log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class KVLoad:
    """Blocks that are to be filled. They stay out of the pool until the load ends, even if the request does."""

    logical_blocks: range
    blocks: list[int]  # in this worker's pool: those that the next token reads
    entries: list[tuple[int, int]]  # what each is to hold, as `KVLayout.entries_to_load` lists them
    reservation: Reservation

    def end(self) -> None:
        """Says that nothing more will be written to the blocks."""
        self.reservation.release(Holder.LOAD)


@dataclass(frozen=True, eq=False)
class Fetch:
    """Asks a source for a request's logical blocks from `first` on."""

    request: Request
    tokens: list[int]  # its prompt, and any tokens that it had generated
    keys: Sequence[bytes]  # of the logical blocks that may be reused
    first: int
    end: int  # as `lookup` gave it
    # Takes blocks for the logical blocks up to an end. Returns None if they are of no use, or no longer wanted.
    allocate: Callable[[int], KVLoad | None]
    # Called once, on the engine's loop, when the source writes no more. Its argument says whether all went well.
    finish: Callable[[bool], None]


class Faults:
    """Counts one source's faults by kind, and logs the first of each."""

    def __init__(self, source: str) -> None:
        self.counts: Counter[str] = Counter()
        self._source = source

    def add(self, kind: str, detail: str) -> None:
        self.counts[kind] += 1
        if self.counts[kind] == 1:
            _log.warning(
                "%s cache fault (%s): %s; later ones of this kind are only counted", self._source, kind, detail
            )


class KVSource(Protocol):
    """Another worker, or a tier such as host memory. The engine's loop calls it, so no method may block."""

    name: str
    faults: Faults

    def lookup(self, request_id: str, keys: Sequence[bytes], first: int) -> int:
        """Returns the end of the logical blocks that the source holds from `first` on, with any state after them."""

    def load(self, fetch: Fetch) -> None:
        """Begins a fetch. After one fails, `lookup` must not offer the same blocks again."""

    def abandon(self, fetch: Fetch) -> None:
        """Finishes a fetch as soon as its writes can be stopped."""
