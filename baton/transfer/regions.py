"""Where a `ByteRegion` lies in a pool's bytes."""

import numpy as np

from baton.protocol.messages import ByteRegion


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
