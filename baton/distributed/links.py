"""Which ranks exchange tensors, and the sockets and memory that those on one host inherit for it."""

import contextlib
import itertools
import os
import socket
from dataclasses import dataclass, field

from baton.runner.settings import ParallelSettings

Ranks = tuple[int, ...]
_MEMORY_BYTES = 1 << 56  # sparse, with room for the staging of every group


@dataclass(frozen=True)
class RankLinks:
    """One rank's descriptors. Nothing listens and nothing has a name, so no other process can reach them."""

    sockets: dict[int, int] = field(default_factory=dict)  # by the rank at the other end
    memory: int | None = None

    @property
    def descriptors(self) -> list[int]:
        return [*self.sockets.values(), *([] if self.memory is None else [self.memory])]

    def close(self) -> None:
        for descriptor in self.descriptors:
            os.close(descriptor)


def open_links(parallel: ParallelSettings, ranks: range) -> dict[int, RankLinks]:
    """Returns the links among the `ranks` of one host. Each rank's are its own to close."""
    sockets: dict[int, dict[int, int]] = {rank: {} for rank in ranks}
    for one, other in itertools.combinations(ranks, 2):
        if one // parallel.tensor == other // parallel.tensor or other - one == parallel.tensor:
            sockets[one][other], sockets[other][one] = (end.detach() for end in socket.socketpair())
    # Without shared memory, as on macOS or under a limit on file sizes, the sockets carry everything.
    with contextlib.suppress(AttributeError, OSError), open(os.memfd_create("baton-ranks"), "rb") as memory:
        os.ftruncate(memory.fileno(), _MEMORY_BYTES)
        return {rank: RankLinks(sockets[rank], os.dup(memory.fileno())) for rank in ranks}
    return {rank: RankLinks(sockets[rank]) for rank in ranks}


def gathering_groups(parallel: ParallelSettings) -> list[Ranks]:
    """Returns the groups that make all-gathers: stages, expert groups, and pairs that pass the experts' sum on."""
    size, every = parallel.tensor // parallel.expert, range(parallel.ranks)
    groups = [tuple(every[first : first + count]) for count in (parallel.tensor, size) for first in every[::count]]
    groups += [(rank - size, rank) for rank in every if rank % parallel.tensor >= size]
    return [group for group in dict.fromkeys(groups) if len(group) > 1]
