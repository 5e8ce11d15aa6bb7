"""The interface of a transceiver, which moves KV blocks between two workers' pools."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from baton.protocol.messages import ByteRegion, Peer


@dataclass(frozen=True)
class Cut:
    """The part of each block that is read, and where it goes, between ranks that hold different layers or heads."""

    source: ByteRegion
    target: ByteRegion


@dataclass(frozen=True, eq=False)
class Read:
    source: Peer
    source_blocks: Sequence[int]
    target_blocks: Sequence[int]
    lease: str = ""
    groups: Sequence[int] = ()  # of each block; only a model with sliding layers has more than group 0
    cut: Cut | None = None  # None moves whole blocks

    def runs(self, max_blocks: int) -> list[tuple[int, int, int]]:
        """Returns (source block, target block, count) for each run of neighbours, since large pieces move faster."""
        merged: list[tuple[int, int, int]] = []
        for source, target in zip(self.source_blocks, self.target_blocks, strict=True):
            if merged:
                first_source, first_target, count = merged[-1]
                if count < max_blocks and (source, target) == (first_source + count, first_target + count):
                    merged[-1] = first_source, first_target, count + 1
                    continue
            merged.append((source, target, 1))
        return merged


# Called once for each read, from the transceiver's thread, with an error or None. Nothing is written after it.
OnReadEnd = Callable[[Read, str | None], None]
# Called from that thread too, with a reader's id, its lease and the blocks that it asks for.
MayRead = Callable[[str, str, range], bool]


class Transceiver(Protocol):
    """Serves this worker's pool to peers and reads theirs, on a thread of its own. No call blocks.

    A transceiver only copies bytes. The lease confirms that they were the right ones.
    """

    name: str
    description: bytes  # becomes `Peer.pool` for this worker

    def start(self, read: Read) -> None:
        """Begins a read. The target blocks belong to the transceiver until it reports the read's end."""

    def abandon(self, read: Read) -> None:
        """Ends the read early if the back end can stop its writes. Otherwise the read runs to its end."""
