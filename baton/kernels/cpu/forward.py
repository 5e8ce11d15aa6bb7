"""Runs a whole recorded forward pass in one call, so that Python is not between its operations."""

from typing import Any

import numpy as np

from baton.kernels.cpu.attention import attend
from baton.kernels.cpu.jit import entry_point
from baton.kernels.cpu.linear import fetch_ahead, linear, linear_tasks
from baton.kernels.cpu.records import ATTEND, EMBED, LAYER_NORM, LINEAR, NORM_HEADS, RMS_NORM, ROPE_AND_STORE
from baton.kernels.cpu.rowwise import embed, keep_logit_row, layer_norm, norm_heads, rms_norm, rope_and_store
from baton.kernels.cpu.threads import (
    flush_denormals,
    report_tasks,
    restore_float_mode,
    stage_counters,
    take_task,
    wait_for,
)
from baton.kernels.cpu.vectors import floats_at

_ROWS_PER_TASK = 8


@entry_point
def run_forward(
    thread: int,
    threads: int,
    counters: Any,
    operations: Any,
    batches: Any,
    scratches: Any,
    progress: Any,
    weight_tag: Any,
    kv_tag: Any,
) -> None:
    mode = flush_denormals()
    batch, scratch = batches[0], floats_at(scratches[thread])
    fetched = np.int64(0)
    for index in range(len(operations)):
        op, stage = operations[index], stage_counters(counters, index, threads)
        rows = batch.logit_rows if op.on_logit_rows else batch.rows
        is_product = op.code == LINEAR
        if is_product:
            tasks = linear_tasks(op, rows)
        elif op.code == ATTEND:
            tasks = batch.query_tiles * op.kv_heads
        else:
            tasks = (rows + _ROWS_PER_TASK - 1) // _ROWS_PER_TASK

        mine, staged_block = np.int64(0), np.int64(-1)
        while True:
            task = take_task(stage, tasks, thread, threads)
            if task < 0:
                break
            mine += 1
            if thread == 0:  # by task, since one operation of a long prefill can outlast a worker's patience
                progress[0] += 1
            if is_product:
                staged_block = linear(op, rows, task, staged_block, scratch, weight_tag)
            elif op.code == ATTEND:
                attend(op, batch, task, scratch, kv_tag)
            else:
                for row in range(task * _ROWS_PER_TASK, min(rows, (task + 1) * _ROWS_PER_TASK)):
                    if op.code == EMBED:
                        embed(op, batch, row, weight_tag)
                    elif op.code == RMS_NORM:
                        rms_norm(op, row)
                    elif op.code == LAYER_NORM:
                        layer_norm(op, row)
                    elif op.code == NORM_HEADS:
                        norm_heads(op, row)
                    elif op.code == ROPE_AND_STORE:
                        rope_and_store(op, batch, row, kv_tag)
                    else:
                        keep_logit_row(op, batch, row)
        report_tasks(stage, mine)
        if op.next_product >= 0:
            fetched = fetch_ahead(
                operations[op.next_product], (thread, threads), 0 if is_product else fetched, stage, tasks
            )
        wait_for(stage, tasks)
    restore_float_mode(mode)
