"""Where a `ByteRegion` lies in a pool's bytes."""

import numpy as np

from baton.protocol.messages import ByteRegion


def fits(box: ByteRegion, block_bytes: int) -> bool:
    return (
        box.block_bytes == block_bytes
        and 0 <= box.first_byte < box.first_byte + box.bytes <= box.layer_bytes
        and 0 <= box.first_layer < box.first_layer + box.layers <= block_bytes // box.layer_bytes
    )


def view_of(box: ByteRegion, blocks: memoryview) -> np.ndarray:
    """[blocks, layers, bytes], with no copy."""
    whole = np.frombuffer(blocks, np.uint8).reshape(-1, box.block_bytes)
    layers = whole[:, box.first_layer * box.layer_bytes :][:, : box.layers * box.layer_bytes]
    return layers.reshape(-1, box.layers, box.layer_bytes)[:, :, box.first_byte : box.first_byte + box.bytes]


def spans_of(box: ByteRegion, other: ByteRegion, blocks: list[int]) -> list[tuple[int, int]]:
    """(offset, bytes), one for each span of the `other` side's. Layers are joined where both sides have them whole."""
    are_joined = box.bytes == box.layer_bytes == other.layer_bytes
    layers, size = (1, box.layers * box.bytes) if are_joined else (box.layers, box.bytes)
    return [
        (block * box.block_bytes + (box.first_layer + layer) * box.layer_bytes + box.first_byte, size)
        for block in blocks
        for layer in range(layers)
    ]
