"""Operations that pass rows on: to Python between two runs of compiled code, or to other ranks within one.

In an all-gather through a `Staging`, the operation that makes a rank's share writes it straight into shared memory. A
barrier follows, and then each rank copies all the shares into its own result. A product reads the shares instead, and
if nothing else wants the result, it is never made.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from baton.kernels.all_gather import SLOT_BYTES, AllGather, Staging
from baton.kernels.cpu import threads as pool
from baton.kernels.cpu.jit import kernel
from baton.kernels.cpu.recorder import OPERATIONS, ProgramRecorder, RecordedRows, TaskGrid, task_rows
from baton.kernels.cpu.shares import copy_floats, copy_share, join_row
from baton.kernels.cpu.vectors import integers_at
from baton.kernels.interface import Move

_ONE_TASK = TaskGrid("rows", 1 << 30)  # even where no logit row is left, so that the buffers' turns are fixed


@OPERATIONS.register()
def relay(recorder: ProgramRecorder, x: RecordedRows | None, width: int, move: Move) -> RecordedRows:
    if x and isinstance(move, AllGather) and move.staging:
        shares, whole = _share(recorder, x, move.staging, move.widths), x.resized(width)
        recorder.fresh_shares = {whole: shares}
        return recorder.record(_join_columns_task, whole, is_optional=True, shares=shares, ranks=len(shares))
    return recorder.record_relay(move, x, x.resized(width) if x else RecordedRows(width))


@OPERATIONS.register()
def relay_rows(recorder: ProgramRecorder, x: RecordedRows, is_to_own: bool, move: Move) -> RecordedRows:
    if is_to_own:
        return recorder.record(_own_rows_task, RecordedRows(x.width, "own_rows"), grid=TaskGrid("rows"), source=x)
    if isinstance(move, AllGather) and (staging := move.staging):
        shares = _share(recorder, x, staging, [x.width] * staging.ranks)
        return recorder.record(_join_rows_task, RecordedRows(x.width), shares=shares, index=staging.index)
    return recorder.record_relay(move, x, RecordedRows(x.width))


def _share(recorder: ProgramRecorder, x: RecordedRows, staging: Staging, widths: Sequence[int]) -> torch.Tensor:
    """Shares `x` and waits for the other ranks. Returns the table of all their shares."""
    turn = recorder.turns[staging]
    buffers = [staging.buffer(index, turn, x.per_token, x.resized(each).stride) for index, each in enumerate(widths)]
    if width := widths[staging.index]:
        if width != x.width or not recorder.can_place(x):
            x = recorder.record(_copy_task, x.resized(width), source=x)
        recorder.place(x, buffers[staging.index], (staging, turn % 2))
    _record_barrier(recorder, staging)
    if not turn:
        recorder.endings.append(partial(_even_out_turns, recorder, staging))
    shares = torch.tensor([[each.data_ptr(), each.shape[1], at] for each, at in zip(buffers, widths, strict=True)])
    recorder.kept += staging, shares
    return shares


def _even_out_turns(recorder: ProgramRecorder, staging: Staging) -> None:
    """The next pass begins with the first buffers again, so this one must not end with them."""
    if recorder.turns[staging] % 2:
        _record_barrier(recorder, staging)


def _record_barrier(recorder: ProgramRecorder, staging: Staging) -> None:
    recorder.turns[staging] += 1
    recorder.fresh_shares = {}
    fields: dict[str, Any] = {"header": staging.header, "index": staging.index, "ranks": staging.ranks}
    recorder.record(_barrier_task, RecordedRows(1), grid=_ONE_TASK, **fields)


@kernel
def _barrier_task(op: Any, batch: Any, task: Any, _: Any) -> None:
    reached = pool.fetch_add(op.header + (1 + op.index) * SLOT_BYTES, 1) + 1
    for rank in range(op.ranks):
        pool.wait_for_process(op.header + (1 + rank) * SLOT_BYTES, reached, op.header)


@kernel
def _copy_task(op: Any, batch: Any, task: Any, _: Any) -> None:
    for row in task_rows(task):
        copy_floats(op.target + 4 * row * op.target_stride, op.source + 4 * row * op.source_stride, op.target_width)


@kernel
def _join_columns_task(op: Any, batch: Any, task: Any, _: Any) -> None:
    for row in task_rows(task):
        join_row(op.target + 4 * row * op.target_stride, op.shares, op.ranks, row)


@kernel
def _own_rows_task(op: Any, batch: Any, task: Any, _: Any) -> None:
    for row in task_rows(task):
        if integers_at(batch.foreign_ranks)[row] < 0:
            target = op.target + 4 * integers_at(batch.rank_places)[row] * op.target_stride
            copy_floats(target, op.source + 4 * row * op.source_stride, op.source_width)


@kernel
def _join_rows_task(op: Any, batch: Any, task: Any, _: Any) -> None:
    for row in task_rows(task):
        rank, place = integers_at(batch.foreign_ranks)[row], integers_at(batch.rank_places)[row]
        copy_share(op.target + 4 * row * op.target_stride, op.shares, op.index if rank < 0 else rank, place)
