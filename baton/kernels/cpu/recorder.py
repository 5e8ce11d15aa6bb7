"""Records a model's forward pass as a table of operations, and gives each result a buffer."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numba
import numpy as np
import torch

from baton.kernels.cpu import memory, records
from baton.kernels.cpu.jit import inline_kernel
from baton.kernels.cpu.records import STRIP
from baton.kernels.cpu.vectors import Pointer
from baton.kernels.interface import Move, format_of
from baton.kernels.operations import OperationTable

OPERATIONS = OperationTable("CPU", "baton.kernels.cpu.ops")
Buffers = dict[tuple[int, int], list[torch.Tensor]]  # by shape
_ROWS_PER_TASK = 8
_BATCH_FIELDS = records.BATCH.names or ()
_BATCH_AND_TASK = numba.from_dtype(records.BATCH), numba.typeof(records.KernelTask(0, 0, 0, 0))


@dataclass(eq=False)
class RecordedRows:
    """Rows that an operation will produce."""

    width: int
    count_field: str = "rows"  # of the batch. Only the `logit_rows` or the `own_rows` may be left
    per_token: int = 1  # the products of experts have a row for each of a token's choices

    @property
    def stride(self) -> int:
        return max(STRIP, self.width + -self.width % STRIP)

    def resized(self, width: int) -> "RecordedRows":
        return RecordedRows(width, self.count_field, self.per_token)


class TaskGrid(NamedTuple):
    """An operation has ceil(batch[count_field] * items_each / per_task) * columns tasks."""

    count_field: str | int  # a field of the batch, or a result of `new_count`
    per_task: int = _ROWS_PER_TASK
    columns: int = 1
    items_each: int = 1


@inline_kernel
def task_rows(task: Any) -> Any:
    """Returns the rows of one task, for an operation that is recorded without a `grid`."""
    return range(task.number * _ROWS_PER_TASK, min(task.items, (task.number + 1) * _ROWS_PER_TASK))


@dataclass(frozen=True)
class Relay:
    """A Python call between two runs of compiled code."""

    move: Move
    source: torch.Tensor
    target: torch.Tensor
    count_fields: tuple[str, str]  # of the source and the target
    per_token: int


class _RecordedCall(NamedTuple):
    function: Any  # a task kernel, or a relay's move
    fields: dict[str, Any]
    data: torch.Tensor | None = None
    element: str = "float32"
    grid: TaskGrid | None = None  # None for a relay
    panel_bytes: int = 0
    is_optional: bool = False


class ProgramRecorder:
    """The state of the CPU's operations. It owns all the memory that its tables point into."""

    def __init__(self, threads: int) -> None:
        self.threads = threads  # an operation may size its tasks by this, and never its sums
        self.scratch_floats = 1
        self.batch_words = len(_BATCH_FIELDS)
        self.opcodes: dict[tuple[Any, Any], int] = {}  # by task kernel and signature
        self.kept: list[object] = []  # owners of memory that an operation finds by address
        self.turns = Counter[object]()  # for operations that take turns with some memory: how many so far, by its owner
        self.fresh_shares: dict[RecordedRows, torch.Tensor] = {}  # of the last all-gather, until the next barrier
        self.endings: list[Callable[[], None]] = []  # record what must follow the pass's last operation
        self._tenants: dict[object, RecordedRows] = {}  # the last rows that were placed in each such memory
        self._calls: list[_RecordedCall] = []
        self._buffers: dict[RecordedRows, torch.Tensor] = {}
        self._arguments: list[np.ndarray] = []

    def new_count(self) -> int:
        """Returns an index into the batch's `counts`, where one operation can leave the size of a later one.

        They are new for each pass, so that a thread that is late for one pass never sees the sizes of the next.
        """
        self.batch_words += 1
        return self.batch_words - 1

    def record(
        self,
        task_kernel: Any,
        target: RecordedRows,
        data: torch.Tensor | None = None,
        *,
        element: str | None = None,
        grid: TaskGrid | None = None,
        scratch_floats: int = 0,
        panel_bytes: int = 0,
        is_optional: bool = False,
        **fields: Any,
    ) -> RecordedRows:
        """Adds an operation whose tasks each run `task_kernel(op, batch, task, data)`, and returns `target`.

        `op` is a record of `target` and the `fields`, with tensors and rows as addresses and None as 0. `source` and
        `target` also get a `_width` and a `_stride`. `data` arrives as a `Pointer` to `element`, by default its dtype.
        An operation that `is_optional` is left out if nothing reads its target.
        """
        placed = (rows for rows in fields.values() if isinstance(rows, RecordedRows) and rows in self._buffers)
        assert all(rows in self._tenants.values() for rows in placed), "these rows have been overwritten"
        fields["target"] = target
        for name in ("source", "target"):
            if rows := fields.get(name):
                fields |= {f"{name}_width": rows.width, f"{name}_stride": rows.stride}
        self.scratch_floats = max(self.scratch_floats, scratch_floats)
        element = element or ("float32" if data is None else format_of(data))
        grid = grid or TaskGrid(target.count_field, items_each=target.per_token)
        self._calls.append(_RecordedCall(task_kernel, fields, data, element, grid, panel_bytes, is_optional))
        return target

    def can_place(self, rows: RecordedRows) -> bool:
        """Whether these rows come from the operation just recorded, and have no buffer yet."""
        return rows is self._calls[-1].fields["target"] and rows not in self._buffers

    def place(self, rows: RecordedRows, buffer: torch.Tensor, memory_name: object) -> None:
        """Has rows written into the caller's memory. They last until other rows are placed under the same name."""
        assert self.can_place(rows) and buffer.shape[1] == rows.stride
        self._buffers[rows], self._tenants[memory_name] = buffer, rows

    def record_relay(self, move: Move, source: RecordedRows | None, target: RecordedRows) -> RecordedRows:
        self._calls.append(_RecordedCall(move, {"source": source, "target": target}))
        return target

    def assemble(
        self, result: RecordedRows, max_tokens: int, max_logit_rows: int, buffers: Buffers
    ) -> tuple[list[np.ndarray | Relay], torch.Tensor]:
        """Returns the pass's tables and relays in order, and the buffer of `result`. It uses and adds to `buffers`."""
        for ending in self.endings:
            ending()
        placed = set(self._buffers)
        read = {
            id(result),
            *(id(each) for call in self._calls for name, each in call.fields.items() if name != "target"),
        }
        self._calls = [call for call in self._calls if not call.is_optional or id(call.fields["target"]) in read]
        used = [[rows for rows in call.fields.values() if isinstance(rows, RecordedRows)] for call in self._calls]
        last_use = {rows: index for index, each in enumerate(used) for rows in each} | {result: len(used)}
        spare = defaultdict(list, {shape: list(each) for shape, each in buffers.items()})

        def shape_of(rows: RecordedRows) -> tuple[int, int]:
            return (max_logit_rows if rows.count_field == "logit_rows" else max_tokens) * rows.per_token, rows.stride

        def view_of(rows: RecordedRows) -> torch.Tensor:
            return self._buffers[rows][:, : rows.width]

        for index, call in enumerate(self._calls):
            if (target := call.fields["target"]) not in placed:
                if not spare[shape := shape_of(target)]:
                    spare[shape].append(memory.zeros(shape, torch.float32))
                    buffers.setdefault(shape, []).extend(spare[shape])
                self._buffers[target] = spare[shape].pop()
            for rows in {rows for rows in used[index] if last_use[rows] == index} - placed:
                spare[shape_of(rows)].append(self._buffers[rows])
        program: list[np.ndarray | Relay] = []
        for are_relays, calls in itertools.groupby(self._calls, lambda call: call.grid is None):
            if not are_relays:
                program.append(self._table_of(list(calls)))
                continue
            for call in calls:
                source, target = call.fields["source"], call.fields["target"]
                given = view_of(source) if source else view_of(target)[:, :0]
                count_fields = (source or target).count_field, target.count_field
                program.append(Relay(call.function, given, view_of(target), count_fields, target.per_token))
        return program, view_of(result)

    def _table_of(self, calls: list[_RecordedCall]) -> np.ndarray:
        table = np.zeros(len(calls), records.OPERATION)
        self._arguments.append(words := np.zeros(sum(len(call.fields) for call in calls), np.int64))
        for index, call in enumerate(calls):
            assert call.grid
            kind = np.dtype([(name, "f8" if isinstance(value, float) else "i8") for name, value in call.fields.items()])
            own, words = words[: len(call.fields)].view(kind), words[len(call.fields) :]
            own[0] = tuple(map(self._number_of, call.fields.values()))
            signature = numba.void(numba.from_dtype(kind), *_BATCH_AND_TASK, Pointer(call.element))
            code = self.opcodes.setdefault((call.function, signature), len(self.opcodes))
            count, *sizes = call.grid
            grid = _BATCH_FIELDS.index(count) if isinstance(count, str) else count, *sizes
            table[index] = code, own.ctypes.data, self._number_of(call.data), *grid, call.panel_bytes, -1
        products = np.flatnonzero(table["panel_bytes"])
        table["next_product"] = np.append(products, -1)[np.searchsorted(products, range(len(table)), "right")]
        return table

    def _number_of(self, field: Any) -> float:
        held = self._buffers[field] if isinstance(field, RecordedRows) else field
        if isinstance(held, torch.Tensor):
            return held.data_ptr()
        return 0 if held is None else held
