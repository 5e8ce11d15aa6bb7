"""Operations that look up or select whole rows."""

from typing import Any

import numpy as np

from baton.kernels.cpu.jit import kernel
from baton.kernels.cpu.ops.packing import PackedMatrix
from baton.kernels.cpu.recorder import OPERATIONS, ProgramRecorder, RecordedRows, task_rows
from baton.kernels.cpu.records import STRIP
from baton.kernels.cpu.vectors import LANES, floats_at, integers_at, load, store
from baton.kernels.dense import DENSE_FORMATS


@OPERATIONS.register(DENSE_FORMATS)
def embed(recorder: ProgramRecorder, table: PackedMatrix, scale: float = 1.0, is_input: bool = True) -> RecordedRows:
    target = RecordedRows(table.inputs)
    return recorder.record(_embed_task, target, table.panels, scale=float(scale), is_input=is_input, **table.layout)


@kernel
def _embed_task(op: Any, batch: Any, task: Any, panels: Any) -> None:
    """Reads columns of a packed matrix, so that tied embeddings are held once."""
    for row in task_rows(task):
        target, virtual = floats_at(op.target) + row * op.target_stride, integers_at(batch.virtual_rows)[row]
        token, scale = 0 if virtual else integers_at(batch.tokens)[row], np.float32(op.scale)
        panel = panels + (token % STRIP // LANES * op.strips + token // STRIP) * op.steps * op.step_depths * LANES
        for i in range(op.target_width):
            if virtual and op.is_input:
                target[i] = floats_at(virtual)[i]
            elif op.step_depths == 1:
                target[i] = panel[i * LANES + token % LANES] * scale
            else:
                target[i] = panel[i // 2 * 2 * LANES + token % LANES * 2 + (1 - i % 2)] * scale


@OPERATIONS.register()
def keep_logit_rows(recorder: ProgramRecorder, x: RecordedRows) -> RecordedRows:
    return recorder.record(_keep_task, RecordedRows(x.width, "logit_rows"), source=x)


@kernel
def _keep_task(op: Any, batch: Any, task: Any, _: Any) -> None:
    for row in task_rows(task):
        source = floats_at(op.source) + integers_at(batch.logit_row_indices)[row] * op.source_stride
        for column in range(0, op.source_width, LANES):
            store(floats_at(op.target) + (row * op.target_stride + column), load(source + column))
