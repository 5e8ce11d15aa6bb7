"""Packs quantized weights into strips of four panels, which lie as dense ones do."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F

from baton.kernels.cpu.backend import CpuKernels
from baton.kernels.cpu.memory import return_freed_memory
from baton.kernels.cpu.ops.packing import interleave_gate
from baton.kernels.cpu.quantized.panels import PanelLayout
from baton.kernels.cpu.recorder import OPERATIONS
from baton.kernels.cpu.records import STRIP
from baton.kernels.cpu.vectors import LANES
from baton.kernels.interface import Matrix
from baton.kernels.quantized import QUANTIZED, QuantFormat, QuantizedWeight, QuantRows

_PANELS = STRIP // LANES
_SLACK_BYTES = 64  # an embedding's lookup loads whole registers, from any lane on


@dataclass(frozen=True, eq=False)
class QuantizedPanels(Matrix):
    form: QuantFormat
    panels: torch.Tensor  # [panels in a strip, strips, bytes]
    bias: torch.Tensor  # fp32, one for each packed column
    outputs: int
    inputs: int
    blocks: int
    order: torch.Tensor | None
    skipped: int


@OPERATIONS.register(QUANTIZED)
def pack(
    kernels: CpuKernels, weight: QuantizedWeight, bias: torch.Tensor | None, whole_outputs: int = 0
) -> QuantizedPanels:
    def strips() -> Iterator[QuantRows]:
        for first, end in weight.chunks(STRIP):
            yield QuantRows(*(F.pad(each, (0, 0, 0, 0, 0, (first - end) % STRIP)) for each in weight.read(first, end)))

    return _pack(kernels, weight, weight.outputs, -(-weight.outputs // STRIP), strips, bias)


@OPERATIONS.register(QUANTIZED)
def pack_gated(kernels: CpuKernels, weight: QuantizedWeight, bias: torch.Tensor | None) -> QuantizedPanels:
    outputs = weight.outputs // 2
    gate, up = weight[:outputs], weight[outputs:]

    def strips() -> Iterator[QuantRows]:
        for chunk in gate.chunks(STRIP):
            pairs = zip(gate.read(*chunk), up.read(*chunk), strict=True)
            yield QuantRows(*(interleave_gate(torch.cat(pair)) for pair in pairs))

    bias = None if bias is None else interleave_gate(bias)
    return _pack(kernels, weight, outputs, -(-2 * outputs // STRIP), strips, bias)


def _pack(
    kernels: CpuKernels,
    weight: QuantizedWeight,
    outputs: int,
    count: int,
    strips: Callable[[], Iterator[QuantRows]],
    bias: torch.Tensor | None,
) -> QuantizedPanels:
    return_freed_memory()
    layout = PanelLayout(weight.form)
    size = _PANELS * count * layout.bytes_of(weight.blocks)
    taken = kernels.arena.take((size + _SLACK_BYTES,), torch.uint8, partial(_fill, layout, count, strips))
    padded_bias = torch.zeros(count * STRIP)
    if bias is not None:
        padded_bias[: len(bias)] = bias
    shape = outputs, weight.inputs, weight.blocks, weight.order, weight.skipped
    panels = taken[:size].view(_PANELS, count, -1)
    return QuantizedPanels(QUANTIZED[0], weight.outputs * weight.inputs, size, weight.form, panels, padded_bias, *shape)


def _fill(layout: PanelLayout, count: int, strips: Callable[[], Iterator[QuantRows]], taken: torch.Tensor) -> None:
    panels, done = taken[:-_SLACK_BYTES].view(_PANELS, count, -1), 0
    for rows in strips():
        arranged = layout.arrange(rows).unflatten(0, (-1, _PANELS))
        panels[:, done : done + len(arranged)] = arranged.transpose(0, 1)
        done += len(arranged)
