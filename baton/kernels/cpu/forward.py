"""Replays a recorded forward pass in one compiled call, so that Python is not between its operations."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from baton.kernels.cpu import threads as pool
from baton.kernels.cpu.jit import entry_point, kernel
from baton.kernels.cpu.records import STRIP, KernelTask
from baton.kernels.cpu.vectors import I8, LANES, integers_at, prefetch

_LINE_BYTES, _MOST_FETCHED_BYTES = 64, 64 << 10  # of each of a strip's panels


@intrinsic
def _call_kernel(typing_context: Any, address: Any, arguments: Any, batch: Any, task: Any, data: Any) -> Any:
    def emit(context: Any, b: Any, signature: Any, args: Any) -> None:
        pointer = I8.as_pointer()
        values = [b.inttoptr(args[1], pointer), args[2], args[3], b.inttoptr(args[4], pointer)]
        function = ir.FunctionType(pointer, [value.type for value in values])
        b.call(b.inttoptr(args[0], function.as_pointer()), values)

    return types.none(address, arguments, batch, task, data), emit


@kernel
def _fetch_ahead(product: Any, thread: int, threads: int, fetched: int, stage: int, tasks: int) -> int:
    """Prefetches this thread's share of a product's weights until `stage` is finished. Returns how far it got."""
    first = product.data + (product.columns * thread + threads - 1) // threads * product.panel_bytes
    while fetched < _MOST_FETCHED_BYTES and not pool.is_finished(stage, tasks):
        for panel in range(STRIP // LANES):
            prefetch(first + panel * product.columns * product.panel_bytes + fetched)
        fetched += _LINE_BYTES
    return fetched


@entry_point
def run_forward(
    thread: int,
    threads: int,
    counters: Any,
    operations: Any,
    kernels: Any,
    batches: Any,
    scratches: Any,
    progress: Any,
    gates: Any,
) -> bool:
    """Runs the operations in order, and returns true if its gate stopped it. `kernels` has each opcode's address."""
    mode, counts = pool.flush_denormals(), integers_at(np.int64(batches.ctypes.data))
    fetched = np.int64(0)
    for index in range(len(operations)):
        op, stage = operations[index], pool.stage_counters(counters, index, threads)
        if not 0 <= op.code < len(kernels):
            pool.restore_float_mode(mode)
            if thread == 0:  # the helpers stop at the same place, and live on
                raise ValueError("a recorded operation has an opcode that no kernel implements")
            return False
        items = counts[op.count_field] * op.items_each
        tasks = (items + op.per_task - 1) // op.per_task * op.columns
        mine, previous = np.int64(0), -1
        while True:
            if pool.is_shut(gates, thread) and not pool.is_finished(stage, tasks):
                pool.report_tasks(stage, mine)
                pool.restore_float_mode(mode)
                return True
            task = pool.take_task(stage, tasks, thread, threads)
            if task < 0:
                break
            if thread == 0:  # counted by task, since one operation of a long prefill can outlast the watchdog's limit
                progress[0] += 1
            own = KernelTask(task, previous, items, scratches[thread])
            _call_kernel(kernels[op.code], op.arguments, batches[0], own, op.data)
            mine, previous = mine + 1, task
        pool.report_tasks(stage, mine)
        if op.next_product >= 0:
            begun = 0 if op.panel_bytes else fetched
            fetched = _fetch_ahead(operations[op.next_product], thread, threads, begun, stage, tasks)
        pool.wait_for(stage, tasks)
    pool.restore_float_mode(mode)
    return False
