"""The two halves of a cache tier: a store, which says what is kept where, and a copier, which moves the bytes.

A tier keeps single blocks, each under a name that is made of its prefix key and its cache group.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Protocol

from baton.kv_cache.source import Faults
from baton.protocol.prefix_keys import SHORT_KEY_BYTES

_KEY_BYTES = 20
Place = int | str  # a slot of host memory, or a file
Names = dict[bytes, bool]  # of stored blocks, each with whether routers are told of its key
CopyFaults = dict[int, tuple[str, str]]  # by position in a `Copy`: the kind of fault, and its detail


def block_name(key: bytes, group: int) -> bytes:
    return key[:_KEY_BYTES] + group.to_bytes(4)


class Store(ABC):
    """Keeps the blocks that were used last. Only the engine's loop calls it, and `then` is called there too."""

    is_write_through = True  # otherwise blocks are saved only when the pool will soon evict them

    def __init__(self, name: str, capacity: int, block_bytes: int) -> None:
        self.name, self.capacity, self.block_bytes = name, capacity, block_bytes
        self.held: Names = {}
        self.listeners: list[Callable[[bytes, bool], None]] = []  # told of each routing key that comes or goes
        self.faults = Faults(name)
        self.identity = ""  # equal for workers that see the same blocks in it; empty if no other does

    @abstractmethod
    def place_of(self, name: bytes) -> Place:
        """Returns where a block that is held is read from."""

    @abstractmethod
    def claim(self, names: Names, then: Callable[[dict[bytes, Place]], None]) -> None:
        """Makes room, and gives a place to write each block that fits and that no one holds or is writing."""

    @abstractmethod
    def commit(self, places: dict[bytes, Place], written: Names, then: Callable[[], None]) -> None:
        """Ends a claim. Only now can the blocks that were `written` be read; the other places are given back."""

    @abstractmethod
    def touch(self, names: Names, then: Callable[[], None]) -> None:
        """Notes a use of those blocks that are held, in this order. A routing key stays one."""

    @abstractmethod
    def drop(self, names: Collection[bytes]) -> None:
        """Forgets blocks at once."""

    @abstractmethod
    def clear(self, then: Callable[[str | None], None]) -> None:
        """Removes every block. `then` is told what prevented that, if anything did."""

    def close(self) -> None:  # noqa: B027
        """Ends any thread."""

    def routing_keys(self) -> list[bytes]:
        return [name[:SHORT_KEY_BYTES] for name, is_routing_key in self.held.items() if is_routing_key]

    def _note(self, name: bytes, is_routing_key: bool | None) -> None:
        """Makes a block the last of `held`, or with None removes it."""
        was_routing_key = self.held.pop(name, False)
        if is_routing_key is not None:
            self.held[name] = is_routing_key
        if was_routing_key != bool(is_routing_key):
            for listener in self.listeners:
                listener(name[:SHORT_KEY_BYTES], not was_routing_key)


@dataclass(frozen=True, eq=False)
class Copy:
    """Blocks to move between the pool and a store's places. It is plain data, since each rank moves its own part."""

    store: str
    is_load: bool
    blocks: list[int]
    names: list[bytes]
    places: list[Place]


class Copier(Protocol):
    """Moves blocks on other threads. No call blocks."""

    def start_copy(self, copy: Copy, on_end: Callable[[CopyFaults], None]) -> None:
        """`on_end` is called once, when nothing more will be written to the pool."""

    def abandon_copy(self, copy: Copy) -> None:
        """Ends a load soon, even if its store hangs."""
