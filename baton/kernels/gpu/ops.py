"""The operations of a forward pass, as launches. They read nothing back from the card, so a graph can capture them."""

import math
from dataclasses import dataclass
from functools import partial

import torch

from baton.kernels.activation import Activation
from baton.kernels.gpu import attention, matmul, rowwise
from baton.kernels.gpu.batch import Batch
from baton.kernels.gpu.device import Device, power_of_two
from baton.kernels.gpu.matmul import Matrix
from baton.kernels.gpu.tiles import Tiles
from baton.kernels.interface import KVCache, Move, Rotary, Sees

_LOG2_E = math.log2(math.e)
_TILE_ELEMENTS = 2048  # of a row-wise kernel
_ENOUGH_PROGRAMS, _FEWEST_LANES = 512, 4  # a lane takes every nth split of a tile


@dataclass
class Rows:
    """A sum that is still to be made, by whichever kernel reads it next: the parts in order, then the residual."""

    parts: torch.Tensor  # [parts, rows, width]
    residual: torch.Tensor | None = None  # [rows, width], fp32

    @property
    def is_settled(self) -> bool:
        return self.residual is None and self.parts.shape[0] == 1


class TritonOps:
    """What only a product will read is rounded to the weights' dtype as it is written, and queries to the cache's."""

    def __init__(self, device: Device, dtype: torch.dtype, tiles: Tiles, batch: Batch) -> None:
        self._device = device
        self._dtype = dtype
        self._tiles = tiles
        self._batch = batch

    def embed(self, table: Matrix, scale: float = 1.0) -> Rows:
        batch, width = self._batch, table.weight.shape[1]
        rows = batch.tokens.shape[0]
        out, (grid, tile) = self._device.empty(1, rows, width), _cover(rows, width)
        self._device.launch(
            rowwise.embed, grid, table.weight, batch.tokens, batch.virtual, out, rows, scale, width, *tile
        )
        return Rows(out)

    def rms_norm(self, x: Rows, gain: torch.Tensor, eps: float, residual: Rows | None = None) -> Rows:
        normed = self._norm(x, gain, None, eps, self._dtype if residual is None else torch.float32)
        return Rows(normed, self._residual(residual))

    def layer_norm(self, x: Rows, gain: torch.Tensor, bias: torch.Tensor, eps: float) -> Rows:
        return Rows(self._norm(x, gain, bias, eps, torch.float32))  # it is the next residual too

    def norm_heads(self, x: Rows, gains: torch.Tensor, eps: float) -> Rows:
        source, (normed, dim) = self._parts(x), gains.shape
        parts, rows, width = source.shape
        out, (grid, tile) = self._device.empty(1, rows, width), _cover(rows * width // dim, dim, whole_rows=True)
        self._device.launch(
            rowwise.norm_heads, grid, source, gains, out, rows, eps, parts, width // dim, normed, dim, *tile
        )
        return Rows(out)

    def linear(self, x: Rows, weights: Matrix, residual: Rows | None = None) -> Rows:
        return Rows(self._multiply(x, weights, None), self._residual(residual))

    def activated_linear(self, x: Rows, weights: Matrix, activation: Activation) -> Rows:
        return Rows(self._multiply(x, weights, activation))

    def rope_and_store(self, qkv: Rows, rotary: Rotary, cache: KVCache, layer: int) -> Rows:
        batch, spec, source = self._batch, cache.layout.spec_of(layer), self._parts(qkv)
        (parts, rows, width), (group, _) = source.shape, cache.layout.place_of(layer)
        heads = width // spec.head_dim - 2 * spec.kv_heads
        queries = self._device.empty(1, rows, heads * spec.head_dim, dtype=cache.data.dtype)
        grid, tile = _cover(rows * width // spec.head_dim, spec.head_dim // 2, True, _TILE_ELEMENTS // 2)
        places = batch.positions, batch.table_starts, batch.tables, cache.of_layer(layer)
        args = (
            source,
            rotary.cos,
            rotary.sin,
            *places,
            queries,
            rows,
            group,
            parts,
            heads,
            *_geometry(cache, layer),
            *tile,
        )
        self._device.launch(rowwise.rope_and_store, grid, *args)
        return Rows(queries)

    def attend(
        self,
        queries: Rows,
        cache: KVCache,
        layer: int,
        scale: float,
        sees: Sees = "earlier",
        bias: torch.Tensor | None = None,
    ) -> Rows:
        device, batch, layout, spec = self._device, self._batch, cache.layout, cache.layout.spec_of(layer)
        source, (group, _) = self.settled(queries, cache.data.dtype), layout.place_of(layer)
        dim, columns = spec.head_dim, attention.padded_dim(spec.head_dim)
        heads, window = source.shape[1] // dim, spec.window
        out = device.empty(1, *source.shape, dtype=self._dtype)
        for shape, tiles in batch.tiles.items():
            count = tiles.shape[0] // attention.TILE_FIELDS
            programs, lanes = count * spec.kv_heads, 1
            target, stats = out, None
            if shape.is_split:
                target, stats = device.empty(batch.slots, heads, dim), device.empty(batch.slots, heads, 2)
                lanes = min(batch.most_splits, max(_FEWEST_LANES, _ENOUGH_PROGRAMS // programs))
            lines = power_of_two(heads // spec.kv_heads, least=shape.lines)
            args = source, cache.of_layer(layer), batch.tables, tiles, target, stats, bias, group, scale * _LOG2_E
            seen = window, layout.first_position, sees, 0 if bias is None else bias.shape[1] // 2
            sizes = heads, *_geometry(cache, layer), *seen, attention.keys_per_tile(dim, layout.dtype), lines, columns
            device.launch(attention.attend, (programs, lanes), *args, *sizes, warps=shape.warps, stages=shape.stages)
            if shape.is_split:
                merged = max(1, 512 // columns)
                grid = count, -(-heads // merged)
                device.launch(
                    attention.merge_splits, grid, target, stats, tiles, out, heads, dim, window, sees, merged, columns
                )
        device.mark()
        return Rows(out)

    def keep_logit_rows(self, x: Rows) -> Rows:
        chosen = self._batch.logit_rows
        out = self._device.empty(1, chosen.shape[0], x.parts.shape[2], dtype=x.parts.dtype)
        self.write(x, out[0], chosen)
        return Rows(out)

    def relay(self, x: Rows | None, width: int, move: Move) -> Rows:
        if x is None:
            source = self._device.empty(self._batch.tokens.shape[0], 0)
        else:
            source = self.settled(x, x.parts.dtype if x.is_settled else torch.float32)
        out = self._device.empty(1, source.shape[0], width, dtype=source.dtype)
        self._device.queue(partial(move, source, out[0]))
        return Rows(out)

    def settled(self, x: Rows, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """[rows, width]."""
        if x.is_settled and x.parts.dtype == dtype:
            return x.parts[0]
        return self.write(x, self._device.empty(*x.parts.shape[1:], dtype=dtype))

    def write(self, x: Rows, out: torch.Tensor, chosen: torch.Tensor | None = None) -> torch.Tensor:
        parts, source_rows, width = x.parts.shape
        rows = source_rows if chosen is None else chosen.shape[0]
        grid, tile = _cover(rows, width)
        self._device.launch(
            rowwise.settle, grid, x.parts, x.residual, chosen, out, rows, source_rows, parts, width, *tile
        )
        return out

    def _norm(
        self, x: Rows, gain: torch.Tensor, bias: torch.Tensor | None, eps: float, dtype: torch.dtype
    ) -> torch.Tensor:
        device, (parts, rows, width) = self._device, x.parts.shape
        out, sums = device.empty(1, rows, width, dtype=dtype), None if x.is_settled else device.empty(1, rows, width)
        grid, tile = _cover(rows, width, whole_rows=True)
        args = x.parts, x.residual, sums, gain, bias, out, rows, eps, parts, width, *tile
        device.launch(rowwise.add_and_norm, grid, *args, warps=min(16, max(4, tile[1] // 512)))
        if sums is not None:
            x.parts, x.residual = sums, None
        return out

    def _multiply(self, x: Rows, matrix: Matrix, activation: Activation | None) -> torch.Tensor:
        tile = self._tiles.for_product(matrix, activation, x.parts.shape[1])
        return matmul.multiply(self._device, self.settled(x, matrix.weight.dtype), matrix, activation, tile)

    def _residual(self, x: Rows | None) -> torch.Tensor | None:
        return None if x is None else self.settled(x)

    def _parts(self, x: Rows) -> torch.Tensor:
        return x.parts if x.residual is None else self.settled(x)[None]


def _geometry(cache: KVCache, layer: int) -> tuple[int, ...]:
    layout, spec = cache.layout, cache.layout.spec_of(layer)
    return spec.kv_heads, spec.head_dim, layout.tokens_per_block, layout.groups, cache.data.stride(0)


def _cover(
    rows: int, width: int, whole_rows: bool = False, elements: int = _TILE_ELEMENTS
) -> tuple[tuple[int, int], tuple[int, int]]:
    """A grid, and its tile's rows and columns."""
    columns = power_of_two(width if whole_rows else min(width, elements), least=2)
    height = max(1, elements // columns)
    return (-(-rows // height), -(-width // columns)), (height, columns)
