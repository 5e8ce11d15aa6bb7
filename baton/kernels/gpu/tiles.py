"""Chooses among tile shapes by speed alone: all that the start-up check keeps give the same bits.

A tile is fitted to the card as it is launched, so any of them runs on any card, whether or not it was checked there.
"""

import functools
from collections.abc import Iterable

import torch

from baton.kernels.activation import Activation
from baton.kernels.gpu import attention, matmul, persistent_matmul, quantized_matmul
from baton.kernels.gpu.architecture import architecture_of
from baton.kernels.gpu.device import Device, power_of_two
from baton.kernels.gpu.matmul import PlainMatrix
from baton.kernels.quantized import QuantizedMatrix
from baton.kv_cache.layout import KVLayout

Tile = matmul.MatmulTile | attention.AttentionTile
_FEWEST_ROWS, _MOST_ROWS = 16, 4096  # batches are classed by the next power of two between these
_MOST_TIMED = 6  # tiles, for each class
_SPARE_BYTES = 1024  # of shared memory, for barriers and alignment
_TRANSPOSED_BYTES = 32 << 10  # of shared memory, through which a persistent tile's result goes


def fitted(
    device: Device, x: torch.Tensor, matrix: PlainMatrix, tile: matmul.MatmulTile, is_grouped: bool = False
) -> matmul.MatmulTile:
    """Returns the nearest tile that this card can run for this product: in its registers, shared memory and TMA."""
    card = architecture_of(device)
    if isinstance(matrix, QuantizedMatrix):
        tile = quantized_matmul.narrowed(device, matrix, x.dtype, tile)._replace(is_persistent=False)
        each_buffer, beside = quantized_matmul.shared_bytes(device, matrix, x.dtype, tile)
    else:
        if tile.is_persistent and (is_grouped or not persistent_matmul.can_multiply(device, x, matrix)):
            tile = tile._replace(is_persistent=False)
        each_buffer = (tile.rows + tile.outputs) * tile.inputs * x.itemsize
        beside = _TRANSPOSED_BYTES if tile.is_persistent and card.has_async_mma else 0
    buffers = (card.shared_bytes - _SPARE_BYTES - beside) // each_buffer
    most_stages = buffers if card.has_async_mma else buffers + 1
    return tile if tile.stages <= most_stages else tile._replace(stages=most_stages)


def multiply(
    device: Device,
    x: torch.Tensor,
    matrix: PlainMatrix,
    activation: Activation | None,
    tile: matmul.MatmulTile,
    grouping: matmul.Grouping | None = None,
) -> torch.Tensor:
    tile = fitted(device, x, matrix, tile, grouping is not None)
    if isinstance(matrix, QuantizedMatrix):
        return quantized_matmul.multiply(device, x, matrix, activation, tile, grouping)
    if tile.is_persistent:
        return persistent_matmul.multiply(device, x, matrix, activation, tile)
    return matmul.multiply(device, x, matrix, activation, tile, grouping)


class Tiles:
    def __init__(self, dropped: Iterable[Tile] = ()) -> None:
        self.dropped = set(dropped)
        self.chosen: dict[tuple[object, ...], matmul.MatmulTile] = {}

    def of_attention(self, layout: KVLayout) -> list[attention.AttentionTile]:
        return [tile for tile in attention.tiles_for(layout) if tile not in self.dropped]

    def of_products(self, dtype: torch.dtype) -> list[matmul.MatmulTile]:
        return [tile for tile in matmul.tiles_for(dtype) if tile not in self.dropped]

    def for_product(
        self, matrix: PlainMatrix, dtype: torch.dtype, activation: Activation | None, rows: int
    ) -> matmul.MatmulTile:
        key = matrix.kind, activation, _class_of(rows)
        if key not in self.chosen or self.chosen[key] in self.dropped:
            self.chosen[key] = self._candidates(dtype, _class_of(rows))[0]
        return self.chosen[key]

    def tune(
        self, device: Device, matrix: PlainMatrix, dtype: torch.dtype, activation: Activation | None, most_rows: int
    ) -> None:
        """Times the likely tiles on this card, for each class of batch."""
        for rows in {_class_of(1 << power) for power in range(most_rows.bit_length() + 1)}:
            if rows <= _class_of(most_rows):
                inputs = matrix.shape[1]
                x = torch.linspace(-1, 1, inputs, dtype=dtype, device=device.place).repeat(rows, 1)
                distinct: dict[matmul.MatmulTile, matmul.MatmulTile] = {}
                for tile in self._candidates(dtype, rows):
                    distinct.setdefault(fitted(device, x, matrix, tile), tile)
                seconds = {
                    tile: device.seconds(functools.partial(multiply, device, x, matrix, activation, tile))
                    for tile in list(distinct.values())[:_MOST_TIMED]
                }
                self.chosen[matrix.kind, activation, rows] = min(seconds, key=seconds.__getitem__)

    def _candidates(self, dtype: torch.dtype, rows: int) -> list[matmul.MatmulTile]:
        """Returns the tile shapes, with those nearest the batch's height first."""
        wanted = min(rows, 256).bit_length()
        return sorted(self.of_products(dtype), key=lambda tile: abs(tile.rows.bit_length() - wanted))


def _class_of(rows: int) -> int:
    return min(power_of_two(rows, _FEWEST_ROWS), _MOST_ROWS)
