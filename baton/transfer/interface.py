"""The interface of a transceiver, which moves KV blocks between two workers' pools, whole or a region of each."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from baton.kv_cache.layout import KVLayout
from baton.kv_cache.source import KVLoad
from baton.protocol.messages import ByteRegion, Offer, Peer


@dataclass(frozen=True)
class RegionPair:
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
    cut: RegionPair | None = None  # None moves whole blocks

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


def read_of(source: Peer, offer: Offer, load: KVLoad, layout: KVLayout) -> Read:
    groups = [min(group, layout.groups) for _, group in load.entries]  # a state's blocks are all of one group
    return Read(source, offer.blocks, load.blocks, offer.request_id, groups)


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


def fits(region: ByteRegion, block_bytes: int) -> bool:
    return (
        region.block_bytes == block_bytes
        and 0 <= region.first_byte < region.first_byte + region.bytes <= region.layer_bytes
        and 0 <= region.first_layer < region.first_layer + region.layers <= block_bytes // region.layer_bytes
    )


def view_of(region: ByteRegion, blocks: memoryview) -> np.ndarray:
    """Returns the region in each of these blocks as [blocks, layers, bytes], with no copy."""
    whole = np.frombuffer(blocks, np.uint8).reshape(-1, region.block_bytes)
    layers = whole[:, region.first_layer * region.layer_bytes :][:, : region.layers * region.layer_bytes]
    by_layer = layers.reshape(-1, region.layers, region.layer_bytes)
    return by_layer[:, :, region.first_byte : region.first_byte + region.bytes]


def spans_of(region: ByteRegion, other: ByteRegion, blocks: list[int]) -> list[tuple[int, int]]:
    """Returns (offset, bytes) pieces that pair up with `other`'s. Layers that both sides hold whole are joined."""
    are_joined = region.bytes == region.layer_bytes == other.layer_bytes
    layers, size = (1, region.layers * region.bytes) if are_joined else (region.layers, region.bytes)
    return [
        (block * region.block_bytes + (region.first_layer + layer) * region.layer_bytes + region.first_byte, size)
        for block in blocks
        for layer in range(layers)
    ]
