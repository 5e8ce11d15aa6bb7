"""RMS norms and the layer norm.

Order of a sum over a row: column i joins lane i % 16's chain, and the lanes then meet in a fixed tree.
"""

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from baton.kernels.cpu.jit import kernel
from baton.kernels.cpu.recorder import OPERATIONS, ProgramRecorder, RecordedRows, task_rows
from baton.kernels.cpu.vectors import LANES, first_lanes, floats_at, fma, lane_sum, load, splat, store


@kernel
def _inverse_rms(source: Any, width: int, eps: float) -> Any:
    squares = splat(0.0)
    for column in range(0, width, LANES):
        x = first_lanes(load(source + column), width - column, 0.0)
        squares = fma(x, x, squares)
    return np.float32(1.0 / math.sqrt(np.float64(lane_sum(squares)) / width + eps))


@OPERATIONS.register()
def rms_norm(
    recorder: ProgramRecorder, x: RecordedRows, gain: torch.Tensor, eps: float, residual: RecordedRows | None = None
) -> RecordedRows:
    gain = F.pad(gain.float(), (0, LANES))
    return recorder.record(_rms_norm_task, x.resized(x.width), gain, source=x, residual=residual, eps=float(eps))


@kernel
def _rms_norm_task(op: Any, batch: Any, task: Any, gains: Any) -> None:
    for row in task_rows(task):
        source, offset = floats_at(op.source) + row * op.source_stride, row * op.target_stride
        factor = splat(_inverse_rms(source, op.source_width, op.eps))
        for column in range(0, op.source_width, LANES):
            at, value = offset + column, load(source + column) * factor * load(gains + column)
            store(floats_at(op.target) + at, value + load(floats_at(op.residual) + at) if op.residual else value)


@OPERATIONS.register()
def layer_norm(
    recorder: ProgramRecorder, x: RecordedRows, gain: torch.Tensor, bias: torch.Tensor, eps: float
) -> RecordedRows:
    gain, bias = (F.pad(each.float(), (0, LANES)) for each in (gain, bias))
    return recorder.record(_layer_norm_task, x.resized(x.width), gain, source=x, bias=bias, eps=float(eps))


@kernel
def _layer_norm_task(op: Any, batch: Any, task: Any, gains: Any) -> None:
    for row in task_rows(task):
        source, target = floats_at(op.source) + row * op.source_stride, floats_at(op.target) + row * op.target_stride
        width, sums = op.source_width, splat(0.0)
        for column in range(0, width, LANES):
            sums = sums + first_lanes(load(source + column), width - column, 0.0)
        mean = splat(lane_sum(sums) / np.float32(width))
        for column in range(0, width, LANES):
            store(target + column, load(source + column) - mean)
        factor, biases = splat(_inverse_rms(target, width, op.eps)), floats_at(op.bias)
        for column in range(0, width, LANES):
            store(target + column, fma(load(target + column) * factor, load(gains + column), load(biases + column)))


@OPERATIONS.register()
def norm_heads(recorder: ProgramRecorder, x: RecordedRows, gains: torch.Tensor, eps: float) -> RecordedRows:
    fields: dict[str, Any] = {"normed_width": gains.numel(), "head_dim": gains.shape[1], "eps": float(eps)}
    return recorder.record(_norm_heads_task, x.resized(x.width), gains.float().contiguous(), source=x, **fields)


@kernel
def _norm_heads_task(op: Any, batch: Any, task: Any, gains: Any) -> None:
    for row in task_rows(task):
        source, target = floats_at(op.source) + row * op.source_stride, floats_at(op.target) + row * op.target_stride
        for head in range(0, op.normed_width, op.head_dim):
            factor = _inverse_rms(source + head, op.head_dim, op.eps)
            for i in range(head, head + op.head_dim):
                target[i] = source[i] * factor * gains[i]
        for i in range(op.normed_width, op.source_width):
            target[i] = source[i]
