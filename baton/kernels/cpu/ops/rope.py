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
    fields = cache_fields(cache, layer)
    queries = RecordedRows(qkv.width - 2 * fields["kv_heads"] * fields["head_dim"], False)
    return recorder.record(_rope_task, queries, source=qkv, cos=rotary.cos, sin=rotary.sin, **fields)


@kernel
def _rope_task(op: Any, batch: Any, task: Any, cache: Any) -> None:
    dim, half, slots = op.head_dim, op.head_dim // 2, op.tokens_per_block
    for row in task_rows(task):
        position = integers_at(batch.positions)[row]
        cos, sin = floats_at(op.cos) + position * half, floats_at(op.sin) + position * half
        source, target = floats_at(op.source) + row * op.source_stride, floats_at(op.target) + row * op.target_stride
        for head in range(0, op.target_width, dim):
            for i in range(half):
                x, y = source[head + i], source[head + half + i]
                target[head + i] = x * cos[i] - y * sin[i]
                target[head + half + i] = y * cos[i] + x * sin[i]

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
            for i in range(dim):
                cached_value[i] = value[i]
