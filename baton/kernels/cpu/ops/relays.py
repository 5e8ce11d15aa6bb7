"""Operations that pass rows on: to Python between two runs of compiled code, or to other ranks within one.

An all-gather through a `Staging` is two operations. In the first, a rank writes its share and adds the rows to its
count. In the second, it waits until the other ranks' counts have reached its own, and copies the whole.
"""

from typing import Any

from numba import types
from numba.core import cgutils

from baton.kernels.all_gather import SLOT_BYTES, AllGather, Staging
from baton.kernels.cpu import threads as pool
from baton.kernels.cpu.jit import kernel
from baton.kernels.cpu.recorder import OPERATIONS, ProgramRecorder, RecordedRows, TaskGrid, task_rows
from baton.kernels.cpu.vectors import I8, instruction, integers_at
from baton.kernels.interface import Move

# Words of a rank's slot, away from the count that the others poll. Each operation reads the one that the other sets,
# since its own tasks run in any order.
_WRITTEN_HALF, _READ_HALF = 16, 17


@OPERATIONS.register()
def relay(recorder: ProgramRecorder, x: RecordedRows | None, width: int, move: Move) -> RecordedRows:
    if x and isinstance(move, AllGather) and move.staging:
        return _record_all_gather(recorder, x, x.resized(width), move.staging, move.columns)
    return recorder.record_relay(move, x, x.resized(width) if x else RecordedRows(width))


@OPERATIONS.register()
def relay_rows(recorder: ProgramRecorder, x: RecordedRows, is_to_own: bool, move: Move) -> RecordedRows:
    if is_to_own:
        own = RecordedRows(x.width, "own_rows")
        return recorder.record(_own_rows_task, own, grid=TaskGrid("rows"), source=x)
    if isinstance(move, AllGather) and move.staging:
        return _record_all_gather(recorder, x, RecordedRows(x.width), move.staging, range(x.width))
    return recorder.record_relay(move, x, RecordedRows(x.width))


def _record_all_gather(
    recorder: ProgramRecorder, x: RecordedRows, whole: RecordedRows, staging: Staging, columns: range
) -> RecordedRows:
    recorder.kept.append(staging)
    even, odd = staging.halves(whole.per_token * whole.stride)
    shared: dict[str, Any] = {
        "even": even,
        "odd": odd,
        "slot": staging.header_address + (1 + staging.index) * SLOT_BYTES,
    }
    has_own_rows = x.count_field != whole.count_field
    recorder.record(
        _write_task, whole, source=x, first=columns.start, count=len(columns), has_own_rows=has_own_rows, **shared
    )
    return recorder.record(_read_task, whole, header=staging.header_address, ranks=staging.ranks, **shared)


@instruction(types.none, types.int64, types.int64, types.int64)
def _copy_floats(b: Any, target: Any, source: Any, count: Any) -> None:
    """Copies between addresses, and not a byte more: the next columns are another rank's."""
    cgutils.raw_memcpy(b, b.inttoptr(target, I8.as_pointer()), b.inttoptr(source, I8.as_pointer()), count, 4)


@kernel
def _own_rows_task(op: Any, batch: Any, task: Any, _: Any) -> None:
    for row in task_rows(task):
        place = integers_at(batch.own_places)[row]
        if place >= 0:
            source = op.source + 4 * row * op.source_stride
            _copy_floats(op.target + 4 * place * op.target_stride, source, op.source_width)


@kernel
def _write_task(op: Any, batch: Any, task: Any, _: Any) -> None:
    slot, rows = integers_at(op.slot), task_rows(task)
    half = op.odd if slot[_WRITTEN_HALF] else op.even
    for row in rows:
        place = integers_at(batch.own_places)[row] if op.has_own_rows else row
        if place >= 0:
            source = op.source + 4 * place * op.source_stride
            _copy_floats(half + 4 * (row * op.target_stride + op.first), source, op.count)
    if task.number == 0:
        slot[_READ_HALF] = slot[_WRITTEN_HALF]
    pool.fetch_add(op.slot, len(rows))


@kernel
def _read_task(op: Any, batch: Any, task: Any, _: Any) -> None:
    slot, rows = integers_at(op.slot), task_rows(task)
    if task.previous < 0:
        for rank in range(op.ranks):
            pool.wait_for_process(op.header + (1 + rank) * SLOT_BYTES, slot[0], op.header)
    half, at = op.odd if slot[_READ_HALF] else op.even, 4 * rows.start * op.target_stride
    _copy_floats(op.target + at, half + at, len(rows) * op.target_stride)
    if task.number == 0:
        slot[_WRITTEN_HALF] = 1 - slot[_READ_HALF]
