"""Who holds which KV blocks."""

import heapq
from enum import Enum, auto


class Holder(Enum):
    SEQUENCE = auto()
    STEP = auto()  # a running step writes to them, even after a cancel
    LEASE = auto()  # another worker may be reading them
    PULL = auto()  # a read may be writing to them, even after it was given up


class Reservation:
    """Room for one request. It returns to the pool when its last holder lets go."""

    def __init__(self, pool: "BlockPool", size: int) -> None:
        self.size = size
        self.blocks: list[int] = []  # the block table, filled in as it is needed
        self.holders = {Holder.SEQUENCE}
        self._pool = pool

    def grow_to(self, count: int) -> None:
        assert self.holders and count <= self.size
        while len(self.blocks) < count:
            self.blocks.append(self._pool._take())

    def hold(self, holder: Holder) -> None:
        assert self.holders and holder not in self.holders
        self.holders.add(holder)

    def release(self, holder: Holder) -> None:
        self.holders.remove(holder)
        if not self.holders:
            self._pool._give_back(self)


class BlockPool:
    """Hands out the lowest free block, so that memory already touched is used again and neighbours stay together."""

    def __init__(self, total: int) -> None:
        self.total = total
        self.reserved = 0
        self._returned: list[int] = []  # a heap
        self._first_unused = 0
        self._reservations: set[Reservation] = set()

    def reserve(self, count: int) -> Reservation | None:
        if self.reserved + count > self.total:
            return None
        self.reserved += count
        reservation = Reservation(self, count)
        self._reservations.add(reservation)
        return reservation

    def audit(self) -> None:
        """Every block is in exactly one place."""
        held = [block for reservation in self._reservations for block in reservation.blocks]
        assert sorted(held + self._returned) == list(range(self._first_unused))
        assert self.reserved == sum(reservation.size for reservation in self._reservations) <= self.total

    def _take(self) -> int:
        if self._returned:
            return heapq.heappop(self._returned)
        self._first_unused += 1
        return self._first_unused - 1

    def _give_back(self, reservation: Reservation) -> None:
        self._reservations.remove(reservation)
        self.reserved -= reservation.size
        for block in reservation.blocks:
            heapq.heappush(self._returned, block)
