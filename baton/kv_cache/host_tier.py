"""The cache tier in host memory. Each rank keeps its part of a block in the same slot of its own memory."""

from collections import OrderedDict
from collections.abc import Callable, Collection

import numpy as np

from baton.kv_cache.copier import Medium
from baton.kv_cache.pool_memory import PoolMemory
from baton.kv_cache.store import Names, Place, Store
from baton.protocol.request import HOST


class HostStore(Store):
    """Gives out the slots from `first` on. What the pool holds is mostly not here too, so their sizes add up."""

    is_write_through = False

    def __init__(self, capacity: int, block_bytes: int, first: int = 0, name: str = HOST) -> None:
        super().__init__(name, capacity, block_bytes)
        self.held = OrderedDict()  # least recently used first. A plain dict's first key gets slow to find
        self._slots: dict[bytes, Place] = {}  # held or claimed
        self._free: list[Place] = []
        self._unused = iter(range(first, first + capacity))

    def place_of(self, name: bytes) -> Place:
        return self._slots[name]

    def claim(self, names: Names, then: Callable[[dict[bytes, Place]], None]) -> None:
        places = {}
        for name in names:
            if name not in self._slots and (slot := self._take_slot()) is not None:
                places[name] = self._slots[name] = slot
        then(places)

    def commit(self, places: dict[bytes, Place], written: Names, then: Callable[[], None]) -> None:
        for name in places:
            if name in written:
                self._note(name, written[name])
            else:
                self._free.append(self._slots.pop(name))
        then()

    def touch(self, names: Names, then: Callable[[], None]) -> None:
        for name, is_routing_key in names.items():
            if name in self.held:
                self._note(name, is_routing_key or self.held[name])
        then()

    def drop(self, names: Collection[bytes]) -> None:
        for name in names:
            if name in self.held:
                self._note(name, None)
                self._free.append(self._slots.pop(name))

    def clear(self, then: Callable[[str | None], None]) -> None:
        self.drop(list(self.held))
        then(None)

    def _take_slot(self) -> Place | None:
        if not self._free and (slot := next(self._unused, None)) is not None:
            return slot
        if not self._free and self.held:
            self.drop([next(iter(self.held))])
        return self._free.pop() if self._free else None


class HostSlots(Medium):
    """One pool's part of the slots. Its copies run in order, so a slot is read before a later save reuses it."""

    def __init__(self, pool: PoolMemory, count: int) -> None:
        self._slots = pool.host_buffers(count, pool.block_bytes)

    def read(self, name: bytes, place: Place, spare: np.ndarray) -> np.ndarray:
        return self.buffer_for(place, spare)

    def buffer_for(self, place: Place, spare: np.ndarray) -> np.ndarray:
        return self._slots[int(place) % len(self._slots)]  # the instance numbers its pools' slots in one row
