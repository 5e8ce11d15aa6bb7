"""Operations on each element alone."""

from typing import Any

from baton.kernels.cpu.elementary import tanh
from baton.kernels.cpu.jit import kernel
from baton.kernels.cpu.recorder import OPERATIONS, ProgramRecorder, RecordedRows, task_rows
from baton.kernels.cpu.vectors import LANES, floats_at, fma, load, splat, store


@OPERATIONS.register()
def scale_and_add(
    recorder: ProgramRecorder, x: RecordedRows, scale: float, residual: RecordedRows | None = None
) -> RecordedRows:
    return recorder.record(_scale_task, x.resized(x.width), source=x, residual=residual, scale=float(scale), first=0)


@OPERATIONS.register()
def take_columns(recorder: ProgramRecorder, x: RecordedRows, columns: range) -> RecordedRows:
    target = x.resized(len(columns))
    return recorder.record(_scale_task, target, source=x, residual=None, scale=1.0, first=columns.start)


@kernel
def _scale_task(op: Any, batch: Any, task: Any, _: Any) -> None:
    scale, target, residual = splat(op.scale), floats_at(op.target), floats_at(op.residual)
    for row in task_rows(task):
        source = floats_at(op.source) + (row * op.source_stride + op.first)
        for column in range(0, op.target_width, LANES):
            at, x = row * op.target_stride + column, load(source + column)
            store(target + at, fma(x, scale, load(residual + at)) if op.residual else x * scale)


@OPERATIONS.register()
def soft_cap(recorder: ProgramRecorder, x: RecordedRows, cap: float) -> RecordedRows:
    return recorder.record(_soft_cap_task, x.resized(x.width), source=x, cap=float(cap))


@kernel
def _soft_cap_task(op: Any, batch: Any, task: Any, _: Any) -> None:
    cap, inverse = splat(op.cap), splat(1.0 / op.cap)
    for row in task_rows(task):
        for at in range(row * op.source_stride, row * op.source_stride + op.source_width, LANES):
            store(floats_at(op.target) + at, tanh(load(floats_at(op.source) + at) * inverse) * cap)
