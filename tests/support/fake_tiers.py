"""Tiers for the fake model. The real `Tier` drives them, and the host's store is the real one."""

from baton.kv_cache.host_tier import HostStore
from baton.protocol.request import DISK, HOST
from tests.support.fake_model import BLOCK


class FakeFolder(HostStore):
    """A disk tier that several workers share, and that outlives them. A block is read by its name, as a file is."""

    is_write_through = True

    def __init__(self, capacity, identity="folder"):
        super().__init__(capacity, 1, name=DISK)
        self.identity, self.files, self.drafts = identity, {}, {}

    def commit(self, places, written, then):
        self.files |= {name: self.drafts.pop(name) for name in written}
        super().commit(places, written, then)

    def drop(self, names):
        for name in names:
            self.files.pop(name, None)
        super().drop(names)


def stores_for(settings, folder):
    slots, pools = settings.tiers.host_bytes, range(settings.parallel.kv_ranks)  # here a block is one byte
    host = [[HostStore(slots, 1, pool * slots) for pool in pools]] if slots else []
    return host + ([[folder for _ in pools]] if folder else [])


def run_copy(copy, memory, slots, folder, fails=lambda: False):
    """Moves the blocks now, whatever they hold by now, and returns the faults."""
    faults = {}
    for position, (block, name, place) in enumerate(zip(copy.blocks, copy.names, copy.places, strict=True)):
        kept, key = (slots, place) if copy.store == HOST else (folder.files if copy.is_load else folder.drafts, name)
        if copy.store == DISK and (fails() or (copy.is_load and name not in kept)):
            faults[position] = "corrupt" if copy.is_load else "full", "as simulated"
            if copy.is_load:
                memory[block] = ["garbage"] * BLOCK
        elif copy.is_load:
            memory[block] = list(kept[key])
        else:
            kept[key] = list(memory[block])
    return faults
