"""Chooses among tile shapes by speed alone: all that the start-up check keeps give the same bits."""

import functools
from collections.abc import Iterable

import torch

from baton.kernels.activation import Activation
from baton.kernels.gpu import attention, matmul, quantized_matmul
from baton.kernels.gpu.device import Device, power_of_two
from baton.kernels.gpu.matmul import PlainMatrix
from baton.kernels.quantized import QuantizedMatrix
from baton.kv_cache.layout import KVLayout

Tile = matmul.MatmulTile | attention.AttentionTile
_FEWEST_ROWS, _MOST_ROWS = 16, 4096  # batches are classed by the next power of two between these


def multiply(
    device: Device,
    x: torch.Tensor,
    matrix: PlainMatrix,
    activation: Activation | None,
    tile: matmul.MatmulTile,
    grouping: matmul.Grouping | None = None,
) -> torch.Tensor:
    if isinstance(matrix, QuantizedMatrix):
        return quantized_matmul.multiply(device, x, matrix, activation, tile, grouping)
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
                seconds = {
                    tile: device.seconds(functools.partial(multiply, device, x, matrix, activation, tile))
                    for tile in self._candidates(dtype, rows)
                }
                self.chosen[matrix.kind, activation, rows] = min(seconds, key=seconds.__getitem__)

    def _candidates(self, dtype: torch.dtype, rows: int) -> list[matmul.MatmulTile]:
        """Returns the tile shapes nearest the batch's height, nearest first."""
        wanted = min(rows, 256).bit_length()
        tiles = sorted(self.of_products(dtype), key=lambda tile: abs(tile.rows.bit_length() - wanted))
        return tiles[:6]


def _class_of(rows: int) -> int:
    return min(power_of_two(rows, _FEWEST_ROWS), _MOST_ROWS)
