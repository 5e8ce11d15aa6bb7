"""Operations that combine the products of two matrices."""

from typing import Any

from baton.kernels.activation import Activation
from baton.kernels.cpu.activations import activation_fields, gated
from baton.kernels.cpu.jit import kernel
from baton.kernels.cpu.recorder import OPERATIONS, ProgramRecorder, RecordedRows, task_rows
from baton.kernels.cpu.vectors import LANES, floats_at, load, store
from baton.kernels.joined import register_products

register_products(OPERATIONS)


@OPERATIONS.register()
def join_columns(recorder: ProgramRecorder, left: RecordedRows, right: RecordedRows) -> RecordedRows:
    target = left.resized(left.width + right.width)
    return recorder.record(_join_task, target, source=left, right=right, right_stride=right.stride)


@kernel
def _join_task(op: Any, batch: Any, task: Any, _: Any) -> None:
    for row in task_rows(task):
        target, width = floats_at(op.target) + row * op.target_stride, op.target_width - op.source_width
        left, right = floats_at(op.source) + row * op.source_stride, floats_at(op.right) + row * op.right_stride
        for column in range(0, op.source_width, LANES):
            store(target + column, load(left + column))
        for column in range(0, width - LANES + 1, LANES):
            store(target + (op.source_width + column), load(right + column))
        for column in range(width - width % LANES, width):  # a whole vector could reach the next row
            target[op.source_width + column] = right[column]


@OPERATIONS.register()
def gate(recorder: ProgramRecorder, gates: RecordedRows, ups: RecordedRows, activation: Activation) -> RecordedRows:
    return recorder.record(
        _gate_task, gates.resized(gates.width), source=gates, ups=ups, **activation_fields(activation)
    )


@kernel
def _gate_task(op: Any, batch: Any, task: Any, _: Any) -> None:
    for row in task_rows(task):
        for at in range(row * op.source_stride, row * op.source_stride + op.source_width, LANES):
            store(floats_at(op.target) + at, gated(op, load(floats_at(op.source) + at), load(floats_at(op.ups) + at)))
