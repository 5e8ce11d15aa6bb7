"""Packs dense weights into the layout that the matrix product reads."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from baton.kernels.cpu.backend import CpuKernels
from baton.kernels.cpu.memory import return_freed_memory
from baton.kernels.cpu.recorder import OPERATIONS
from baton.kernels.cpu.records import STRIP
from baton.kernels.cpu.vectors import LANES
from baton.kernels.dense import DENSE_FORMATS
from baton.kernels.interface import Matrix, format_of

_ROWS_AT_ONCE = 1024  # bounds the temporary copies


@dataclass(frozen=True, eq=False)
class PackedMatrix(Matrix):
    """A matrix cut into strips of four panels. The nth panels of all strips lie together, so that decoding reads four
    long streams, which lets a core's prefetchers reach the memory's bandwidth."""

    panels: torch.Tensor  # [panels in a strip, strips, steps, 16, depths in a step]
    bias: torch.Tensor  # fp32, one for each packed column
    outputs: int
    inputs: int

    @property
    def layout(self) -> dict[str, Any]:
        """The keywords of `ProgramRecorder.record` that tell a kernel how to read the panels."""
        _, strips, steps, _, depths = self.panels.shape
        element = "bfloat16_pairs" if depths == 2 else self.format
        return {"element": element, "strips": strips, "steps": steps, "step_depths": depths}


@OPERATIONS.register(DENSE_FORMATS)
def pack(kernels: CpuKernels, weight: torch.Tensor, bias: torch.Tensor | None, whole_outputs: int = 0) -> PackedMatrix:
    return_freed_memory()
    outputs, inputs = weight.shape
    depths = 2 if weight.dtype == torch.bfloat16 else 1
    columns, steps = outputs + -outputs % STRIP, -(-inputs // depths)
    shape = STRIP // LANES, columns // STRIP, steps, LANES, depths
    panels = kernels.arena.take(shape, weight.dtype, partial(_fill, weight))
    padded_bias = torch.zeros(columns)
    if bias is not None:
        padded_bias[:outputs] = bias
    return PackedMatrix(format_of(weight), weight.numel(), weight.nbytes, panels, padded_bias, outputs, inputs)


def _fill(weight: torch.Tensor, panels: torch.Tensor) -> None:
    """Writes only final values, so that workers which share the panels may all fill them at once."""
    _, _, steps, _, depths = panels.shape
    for first in range(0, len(weight), _ROWS_AT_ONCE):
        rows = weight[first : first + _ROWS_AT_ONCE]
        rows = F.pad(rows, (0, -weight.shape[1] % depths, 0, -len(rows) % STRIP))
        strips = rows.view(-1, STRIP // LANES, LANES, steps, depths).permute(1, 0, 3, 2, 4)
        place = panels[:, first // STRIP :][:, : len(rows) // STRIP]
        for depth in range(depths):
            place[..., depths - 1 - depth] = strips[..., depth]


@OPERATIONS.register(DENSE_FORMATS)
def pack_gated(kernels: CpuKernels, weight: torch.Tensor, bias: torch.Tensor | None) -> PackedMatrix:
    packed = pack(kernels, interleave_gate(weight), None if bias is None else interleave_gate(bias))
    return replace(packed, outputs=len(weight) // 2)


def interleave_gate(rows: torch.Tensor) -> torch.Tensor:
    """Puts gate rows into half of each strip and up rows into the other, so that one task has both factors."""
    outputs, half = len(rows) // 2, STRIP // 2
    halves = F.pad(rows.unflatten(0, (2, outputs)), (0, 0) * (rows.dim() - 1) + (0, -outputs % half))
    return halves.unflatten(1, (-(-outputs // half), half)).transpose(0, 1).flatten(0, 2)
