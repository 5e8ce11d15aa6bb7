"""Weights in the layout that the matrix product reads."""

from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F

from baton.kernels.cpu.arena import Arena
from baton.kernels.cpu.memory import return_freed_memory
from baton.kernels.cpu.records import STRIP
from baton.kernels.cpu.vectors import LANES

_ROWS_AT_ONCE = 1024  # bounds the temporary copies


@dataclass(frozen=True)
class PackedMatrix:
    """The nth panels of all strips lie together. Decoding then reads four long streams, which is what lets a core's
    prefetchers reach the memory's bandwidth."""

    panels: torch.Tensor  # [panels in a strip, strips, steps, 16, depths in a step]
    bias: torch.Tensor  # fp32, one for each packed column
    outputs: int
    inputs: int
    elements: int  # without the padding


def pack(arena: Arena, weight: torch.Tensor, bias: torch.Tensor | None) -> PackedMatrix:
    return_freed_memory()
    outputs, inputs = weight.shape
    depths = 2 if weight.dtype == torch.bfloat16 else 1
    columns, steps = outputs + -outputs % STRIP, -(-inputs // depths)
    shape = STRIP // LANES, columns // STRIP, steps, LANES, depths
    panels = arena.take(shape, weight.dtype, partial(_fill, weight))
    padded_bias = torch.zeros(columns)
    if bias is not None:
        padded_bias[:outputs] = bias
    return PackedMatrix(panels, padded_bias, outputs, inputs, weight.numel())


def _fill(weight: torch.Tensor, panels: torch.Tensor) -> None:
    """It writes final values alone, so workers that share the panels may all do it at once."""
    _, _, steps, _, depths = panels.shape
    for first in range(0, len(weight), _ROWS_AT_ONCE):
        rows = weight[first : first + _ROWS_AT_ONCE]
        rows = F.pad(rows, (0, -weight.shape[1] % depths, 0, -len(rows) % STRIP))
        strips = rows.view(-1, STRIP // LANES, LANES, steps, depths).permute(1, 0, 3, 2, 4)
        place = panels[:, first // STRIP :][:, : len(rows) // STRIP]
        for depth in range(depths):
            place[..., depths - 1 - depth] = strips[..., depth]


def pack_gated(arena: Arena, weight: torch.Tensor, bias: torch.Tensor | None) -> PackedMatrix:
    """Half of each strip is gate and half is up, so that one task has both factors of its outputs."""
    outputs, half = len(weight) // 2, STRIP // 2

    def interleave(rows: torch.Tensor) -> torch.Tensor:
        halves = F.pad(rows.view(2, outputs, -1), (0, 0, 0, -outputs % half))
        return halves.unflatten(1, (-1, half)).transpose(0, 1).flatten(0, 2)

    packed = pack(arena, interleave(weight), None if bias is None else interleave(bias).flatten())
    return PackedMatrix(packed.panels, packed.bias, outputs, packed.inputs, packed.elements)
