"""RoPE, fused with the write of keys and values to the cache."""

from typing import Any

from baton.kernels.cpu.jit import inline_kernel, kernel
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
    queries = qkv.resized(qkv.width - 2 * fields["kv_heads"] * fields["head_dim"])
    return recorder.record(_rope_task, queries, source=qkv, **fields, **_rotary_fields(rotary))


def _rotary_fields(rotary: Rotary) -> dict[str, Any]:
    return {"cos": rotary.cos, "sin": rotary.sin, "pairs": rotary.cos.shape[1], "short": rotary.short_positions}


@inline_kernel
def _angles(op: Any, batch: Any, row: int) -> Any:
    position = integers_at(batch.positions)[row]
    line = position + op.short if integers_at(batch.long_contexts)[row] or position >= op.short else position
    return floats_at(op.cos) + line * op.pairs, floats_at(op.sin) + line * op.pairs


@inline_kernel
def _block_of(op: Any, batch: Any, row: int) -> int:
    entry = (integers_at(batch.positions)[row] >> op.block_shift) * op.groups + op.group
    return integers_at(batch.tables)[integers_at(batch.table_starts)[row] + entry]


@kernel
def _rope_task(op: Any, batch: Any, task: Any, cache: Any) -> None:
    dim, half, slots = op.head_dim, op.pairs, op.tokens_per_block
    for row in task_rows(task):
        position, (cos, sin) = integers_at(batch.positions)[row], _angles(op, batch, row)
        source, target = floats_at(op.source) + row * op.source_stride, floats_at(op.target) + row * op.target_stride
        for head in range(0, op.target_width, dim):
            for i in range(half):
                x, y = source[head + i], source[head + half + i]
                target[head + i] = x * cos[i] - y * sin[i]
                target[head + half + i] = y * cos[i] + x * sin[i]
            for i in range(head + 2 * half, head + dim):
                target[i] = source[i]

        block = _block_of(op, batch, row)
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


@OPERATIONS.register()
def rope_and_store_latent(
    recorder: ProgramRecorder,
    queries: RecordedRows,
    absorbed: RecordedRows,
    latent: RecordedRows,
    key: RecordedRows,
    rotary: Rotary,
    cache: KVCache,
    layer: int,
    is_interleaved: bool,
) -> RecordedRows:
    fields, heads = cache_fields(cache, layer) | _rotary_fields(rotary), absorbed.width // latent.width
    for name, rows in {"absorbed": absorbed, "latent": latent, "key": key}.items():
        fields |= {name: rows, f"{name}_stride": rows.stride}
    step, gap = (2, 1) if is_interleaved else (1, key.width // 2)  # between two pairs, and within one
    target = queries.resized(heads * fields["head_dim"])
    return recorder.record(_latent_task, target, source=queries, heads=heads, step=step, gap=gap, **fields)


@inline_kernel
def _join_and_rotate(op: Any, begin: Any, end: Any, angles: Any, target: Any) -> None:
    (cos, sin), width = angles, op.output_dim
    for i in range(width):
        target[i] = begin[i]
    for i in range(op.pairs):
        x, y = end[i * op.step], end[i * op.step + op.gap]
        target[width + i] = x * cos[i] - y * sin[i]
        target[width + op.pairs + i] = y * cos[i] + x * sin[i]


@kernel
def _latent_task(op: Any, batch: Any, task: Any, cache: Any) -> None:
    for row in task_rows(task):
        angles = _angles(op, batch, row)
        for head in range(op.heads):
            absorbed = floats_at(op.absorbed) + (row * op.absorbed_stride + head * op.output_dim)
            end = row * op.source_stride + (head + 1) * (op.source_width // op.heads) - 2 * op.pairs
            target = floats_at(op.target) + (row * op.target_stride + head * op.head_dim)
            _join_and_rotate(op, absorbed, floats_at(op.source) + end, angles, target)
        slot = integers_at(batch.positions)[row] & (op.tokens_per_block - 1)
        latent, key = floats_at(op.latent) + row * op.latent_stride, floats_at(op.key) + row * op.key_stride
        _join_and_rotate(
            op, latent, key, angles, cache + (_block_of(op, batch, row) * op.block_stride + slot * op.head_dim)
        )
