"""Holds a layer's experts for one grouped product (see `row_blocks.py`), and adds up their results."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from baton.kernels.cpu.backend import CpuKernels
from baton.kernels.cpu.jit import kernel
from baton.kernels.cpu.recorder import OPERATIONS, ProgramRecorder, RecordedRows, task_rows
from baton.kernels.cpu.row_blocks import StackedPanels
from baton.kernels.cpu.vectors import LANES, floats_at, fma, load, splat, store
from baton.kernels.dense import DENSE_FORMATS
from baton.kernels.experts import stacked_orders
from baton.kernels.quantized import QUANTIZED


@OPERATIONS.register((*DENSE_FORMATS, *QUANTIZED))
def stack_experts(kernels: CpuKernels, parts: Sequence[Any]) -> StackedPanels:
    """Leaves each expert's panels where they were packed."""
    first, bias = parts[0], torch.stack([part.bias for part in parts])
    layout = replace(first, bias=bias if bias.any() else first.bias.expand_as(bias))
    if first.format in QUANTIZED:
        layout = replace(layout, order=stacked_orders(kernels, parts))
    panels = [part.panels for part in parts]
    return StackedPanels(layout, panels, torch.tensor([each.data_ptr() - first.panels.data_ptr() for each in panels]))


@OPERATIONS.register()
def add_experts(
    recorder: ProgramRecorder, y: RecordedRows, choices: RecordedRows, held: range, start: RecordedRows | None
) -> RecordedRows:
    return recorder.record(
        _add_task,
        choices.resized(y.width),
        source=y,
        start=start,
        choices=choices,
        choices_stride=choices.stride,
        top_k=choices.width // 2,
        first_expert=held.start,
        end_expert=held.stop,
    )


@kernel
def _add_task(op: Any, batch: Any, task: Any, _: Any) -> None:
    for row in task_rows(task):
        target, choices = floats_at(op.target) + row * op.target_stride, floats_at(op.choices) + row * op.choices_stride
        start, slots = floats_at(op.start) + row * op.target_stride, row * op.top_k * op.source_stride
        for column in range(0, op.target_width, LANES):
            total = load(start + column) if op.start else splat(0.0)
            for choice in range(op.top_k):
                if op.first_expert <= choices[choice] < op.end_expert:
                    y = load(floats_at(op.source) + (slots + choice * op.source_stride + column))
                    total = fma(splat(choices[op.top_k + choice]), y, total)
            store(target + column, total)
