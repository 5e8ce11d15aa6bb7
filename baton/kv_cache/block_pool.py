"""The pool of KV blocks: reference counts, LRU eviction, and each request's reservation."""

import heapq
from collections import Counter, OrderedDict
from collections.abc import Callable, Collection, Iterable
from enum import Enum, auto

from baton.kv_cache.layout import NO_BLOCK


class Holder(Enum):
    """A reason for which a reservation's blocks stay out of the pool."""

    REQUEST = auto()
    STEP = auto()  # a running step writes to them, even after a cancel
    LEASE = auto()  # another worker may be reading them
    LOAD = auto()  # a KV source may be writing to them, even after it was given up


class Reservation:
    """Room for one request, and the block tables in it. They return to the pool when the last holder lets go."""

    def __init__(self, pool: "BlockPool", size: int) -> None:
        self.size = size  # the most distinct blocks that its tables may hold
        self.holders = [Holder.REQUEST]
        self.tables: dict[int, list[int]] = {}  # by identity
        self.pinned: dict[int, None] = {}
        self._pool = pool

    def new_table(self, like: Iterable[int] = ()) -> list[int]:
        table = list(like)
        for block in table:
            self._pool.share(block)
        self.tables[id(table)] = table
        return table

    def drop_table(self, table: list[int]) -> None:
        # The end goes first, so that it is evicted first: a block is of no use without those before it.
        for block in reversed(self.tables.pop(id(table))):
            self._pool.release(block)

    def pin(self, block: int) -> None:
        """Promises to hold a block to the end. However many reservations pin it, the pool counts it once."""
        if block not in self.pinned:
            self.pinned[block] = None
            self._pool._pin(block)

    def grow_to(self, size: int) -> bool:
        extra = max(0, size - self.size)
        if extra and not self._pool._has_room(extra, is_alone=len(self._pool._reservations) == 1):
            return False
        self._pool.reserved += extra
        self.size += extra
        return True

    def shrink_to(self, size: int) -> None:
        spare = max(0, self.size - size)
        self._pool.reserved -= spare
        self.size -= spare

    def hold(self, holder: Holder) -> None:
        assert self.holders
        self.holders.append(holder)

    def release(self, holder: Holder) -> None:
        self.holders.remove(holder)
        if not self.holders:
            self._pool._give_back(self)


class BlockPool:
    """Reference-counted blocks. A cached block that no one holds keeps its content until it is evicted, LRU first."""

    def __init__(self, total: int, first: int = 0, most_transient: int = 0) -> None:
        """The blocks are numbered from `first`, so that ranks with pools of their own have no number in common.

        Beyond `most_transient` idle blocks of those in `transient`, the oldest is taken before any other memory.
        """
        self.first = first
        self.total = total
        self.limit = total  # lower while the host's memory is shared; only a request that is alone may go beyond it
        self.reserved = 0  # never less than the blocks held, so `take` cannot fail within a reservation
        self.on_evict: Callable[[int], None] = lambda block: None
        self.cached: set[int] = set()
        self.transient: set[int] = set()  # of those, the ones that only batch requests have used
        self._idle_transient: OrderedDict[int, None] = OrderedDict()
        self._most_transient = most_transient
        self.uncachings: Counter[int] = Counter()  # by block. While its count stands, a cached block is not written
        self.takes = 0
        self.is_closed = False  # its memory has been given back
        self._references: Counter[int] = Counter()
        self._pins: Counter[int] = Counter()
        self._idle: OrderedDict[int, None] = OrderedDict()  # cached, and held by no one; oldest first
        self._free: list[int] = []  # a heap
        self.touched = 0  # blocks that have ever been used. On a CPU the others take no memory
        self._expected = 0
        self._reservations: set[Reservation] = set()

    def reserve(self, size: int, pins: Collection[int] = ()) -> Reservation | None:
        """Returns None if there is no room. `size` includes the cached blocks in `pins`."""
        extra = size - sum(block in self._pins for block in pins)
        if self.is_closed or not self._has_room(extra, is_alone=not self._reservations):
            return None
        self.reserved += size
        reservation = Reservation(self, size)
        self._reservations.add(reservation)
        for block in pins:
            reservation.pin(block)
        return reservation

    @property
    def requests(self) -> int:
        return len(self._reservations)

    @property
    def available(self) -> int:
        """How many calls of `take` come before a block that is released now is evicted."""
        return self.limit - len(self._references)

    def take(self) -> int:
        """Returns the lowest free block, so that memory already touched is used again and neighbours stay together."""
        self.takes += 1
        if not self._free and len(self._idle_transient) > self._most_transient:
            self.uncache(oldest := next(iter(self._idle_transient)))
            self.on_evict(oldest)
        if self._free:
            block = heapq.heappop(self._free)
        elif self.touched < (self.limit if self._idle else self.total):
            block = self.first + self.touched
            self.touched += 1
        else:
            block, _ = self._idle.popitem(last=False)
            self.uncache(block)
            self.on_evict(block)
        self._references[block] = 1
        return block

    def newly_expected(self, count: int) -> range:
        """Returns the unused blocks that this many calls of `take` would get. Each is returned only once."""
        start, end = max(self.touched, self._expected), min(self.limit, self.touched + count - len(self._free))
        self._expected = max(start, end)
        return range(self.first + start, self.first + end)

    def share(self, block: int) -> None:
        if block != NO_BLOCK:
            if block not in self._references:
                del self._idle[block]
                self._idle_transient.pop(block, None)
            self._references[block] += 1

    def release(self, block: int) -> None:
        if block != NO_BLOCK and _count_down(self._references, block):
            if block in self.cached:
                self._idle[block] = None
                if block in self.transient:
                    self._idle_transient[block] = None
            else:
                heapq.heappush(self._free, block)

    def is_private(self, block: int) -> bool:
        return self._references[block] == 1 and block not in self.cached

    def uncache(self, block: int) -> None:
        self.cached.remove(block)
        self.transient.discard(block)
        self._idle_transient.pop(block, None)
        self.uncachings[block] += 1
        if block in self._idle:
            del self._idle[block]
            heapq.heappush(self._free, block)

    def audit_counts(self) -> None:
        """Checks the totals, quickly enough to run whenever a worker falls idle."""
        assert len(self._references) + len(self._idle) + len(self._free) == self.touched
        assert len(self._references) <= self.reserved <= self.total
        assert self._reservations or not self.reserved

    def _has_room(self, extra: int, is_alone: bool) -> bool:
        return self.reserved + extra <= (self.total if is_alone else self.limit)

    def _pin(self, block: int) -> None:
        self.share(block)
        if block in self._pins:
            self.reserved -= 1
        self._pins[block] += 1

    def _give_back(self, reservation: Reservation) -> None:
        self._reservations.remove(reservation)
        self.reserved -= reservation.size
        for table in list(reservation.tables.values()):
            reservation.drop_table(table)
        for block in reversed(reservation.pinned):
            if not _count_down(self._pins, block):
                self.reserved += 1
            self.release(block)


def _count_down(counts: Counter[int], block: int) -> bool:
    """Lowers the block's count, and returns whether it reached zero."""
    assert block in counts
    counts[block] -= 1
    if counts[block]:
        return False
    del counts[block]
    return True
