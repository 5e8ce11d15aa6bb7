"""RoPE, fused with the write of keys and values to the cache."""

from typing import Any

from baton.kernels.cpu.jit import kernel
from baton.kernels.cpu.ops.attention import cache_fields
from baton.kernels.cpu.recorder import OPERATIONS, ProgramRecorder, RecordedRows, task_rows
from baton.kernels.cpu.vectors import floats_at, integers_at
from baton.kernels.interface import KVCache, Rotary


@OPERATIONS.register()
def rope_and_store(
    recorder: ProgramRecorder, qkv: RecordedRows, rotary: Rotary, cache: KVCache, layer: int
) -> RecordedRows:
    return _record(recorder, qkv, rotary, cache_fields(cache, layer))


@OPERATIONS.register()
def rope(recorder: ProgramRecorder, queries: RecordedRows, rotary: Rotary, cache: KVCache, layer: int) -> RecordedRows:
    return _record(recorder, queries, rotary, cache_fields(cache, layer) | {"kv_heads": 0})


def _record(recorder: ProgramRecorder, qkv: RecordedRows, rotary: Rotary, fields: dict[str, Any]) -> RecordedRows:
    queries = RecordedRows(qkv.width - 2 * fields["kv_heads"] * fields["head_dim"], False)
    fields |= {"cos": rotary.cos, "sin": rotary.sin, "pairs": rotary.cos.shape[1], "short": rotary.short_positions}
    return recorder.record(_rope_task, queries, source=qkv, **fields)


@kernel
def _rope_task(op: Any, batch: Any, task: Any, cache: Any) -> None:
    dim, half, slots = op.head_dim, op.pairs, op.tokens_per_block
    for row in task_rows(task):
        position = integers_at(batch.positions)[row]
        line = position + op.short if integers_at(batch.long_contexts)[row] or position >= op.short else position
        cos, sin = floats_at(op.cos) + line * half, floats_at(op.sin) + line * half
        source, target = floats_at(op.source) + row * op.source_stride, floats_at(op.target) + row * op.target_stride
        for head in range(0, op.target_width, dim):
            for i in range(half):
                x, y = source[head + i], source[head + half + i]
                target[head + i] = x * cos[i] - y * sin[i]
                target[head + half + i] = y * cos[i] + x * sin[i]
            for i in range(head + 2 * half, head + dim):
                target[i] = source[i]

        table = integers_at(batch.table_starts)[row]
        block = integers_at(batch.tables)[table + position // slots * op.groups + op.group]
        for head in range(op.kv_heads):
            key = source + (op.target_width + head * dim)
            value = key + op.kv_heads * dim
            cached = cache + (block * op.block_stride + head * 2 * dim * slots)
            cached_key, cached_value = cached + position % slots, cached + (slots + position % slots) * dim
            for i in range(half):
                x, y = key[i], key[half + i]
                cached_key[i * slots] = x * cos[i] - y * sin[i]
                cached_key[(half + i) * slots] = y * cos[i] + x * sin[i]
            for i in range(2 * half, dim):
                cached_key[i * slots] = key[i]
            for i in range(dim):
                cached_value[i] = value[i]
