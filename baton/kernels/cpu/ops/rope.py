"""RoPE, fused with the write of keys and values to the cache."""

from typing import Any

from baton.kernels.cpu.jit import inline_kernel, kernel
from baton.kernels.cpu.ops.attention import cache_fields
from baton.kernels.cpu.quantized_kv import quantize, scales_of
from baton.kernels.cpu.recorder import OPERATIONS, ProgramRecorder, RecordedRows, task_rows
from baton.kernels.cpu.vectors import LANES, address_of, floats_at, integers_at
from baton.kernels.interface import AXES, KVCache, Rotary


@OPERATIONS.register()
def rope_and_store(
    recorder: ProgramRecorder, qkv: RecordedRows, rotary: Rotary, cache: KVCache, layer: int
) -> RecordedRows:
    task = _quantizing_rope_task if cache.layout.is_quantized else _rope_task
    return _record(recorder, task, qkv, rotary, cache_fields(cache, layer))


@OPERATIONS.register()
def rope(recorder: ProgramRecorder, queries: RecordedRows, rotary: Rotary, cache: KVCache, layer: int) -> RecordedRows:
    return _record(recorder, _rope_task, queries, rotary, cache_fields(cache, layer) | {"kv_heads": 0})


def _record(
    recorder: ProgramRecorder, task: Any, qkv: RecordedRows, rotary: Rotary, fields: dict[str, Any]
) -> RecordedRows:
    queries = qkv.resized(qkv.width - 2 * fields["kv_heads"] * fields["head_dim"])
    fields |= _rotary_fields(rotary)
    return recorder.record(task, queries, scratch_floats=_scratch_floats(fields), source=qkv, **fields)


def _scratch_floats(fields: dict[str, Any]) -> int:
    """Room for a key before it is quantized, then for its codes, and then for a row's angles."""
    return 3 * (fields["head_dim"] + LANES)


def _rotary_fields(rotary: Rotary) -> dict[str, Any]:
    tables = {"cos": rotary.cos, "sin": rotary.sin, "axes": rotary.axes}
    return tables | {"pairs": rotary.cos.shape[1], "short": rotary.short_positions}


@inline_kernel
def _line_of(op: Any, batch: Any, row: int, position: int) -> int:
    return op.pairs * (
        position + op.short if integers_at(batch.long_contexts)[row] or position >= op.short else position
    )


@inline_kernel
def _angles(op: Any, batch: Any, task: Any, row: int) -> Any:
    if not (op.axes and batch.has_axis_positions):
        line = _line_of(op, batch, row, integers_at(batch.positions)[row])
        return floats_at(op.cos) + line, floats_at(op.sin) + line
    cos = floats_at(task.scratch) + 2 * (op.head_dim + LANES)
    for i in range(op.pairs):
        line = _line_of(op, batch, row, integers_at(batch.axis_positions)[row * AXES + integers_at(op.axes)[i]])
        cos[i], cos[op.pairs + i] = floats_at(op.cos)[line + i], floats_at(op.sin)[line + i]
    return cos, cos + op.pairs


@inline_kernel
def _block_of(op: Any, batch: Any, row: int) -> int:
    entry = (integers_at(batch.positions)[row] >> op.block_shift) * op.groups + op.group
    return integers_at(batch.tables)[integers_at(batch.table_starts)[row] + entry]


@inline_kernel
def _rotate(op: Any, head: Any, angles: Any, target: Any, stride: int) -> None:
    (cos, sin), half = angles, op.pairs
    for i in range(half):
        x, y = head[i], head[half + i]
        target[i * stride] = x * cos[i] - y * sin[i]
        target[(half + i) * stride] = y * cos[i] + x * sin[i]
    for i in range(2 * half, op.head_dim):
        target[i * stride] = head[i]


@inline_kernel
def _rotate_queries(op: Any, row: int, angles: Any) -> Any:
    """Returns the row's keys, which follow its queries."""
    source, target = floats_at(op.source) + row * op.source_stride, floats_at(op.target) + row * op.target_stride
    for head in range(0, op.target_width, op.head_dim):
        _rotate(op, source + head, angles, target + head, 1)
    return source + op.target_width


@kernel
def _rope_task(op: Any, batch: Any, task: Any, cache: Any) -> None:
    dim, slots = op.head_dim, op.tokens_per_block
    for row in task_rows(task):
        slot, angles = integers_at(batch.positions)[row] & (slots - 1), _angles(op, batch, task, row)
        keys, block = _rotate_queries(op, row, angles), cache + _block_of(op, batch, row) * op.block_stride
        for head in range(op.kv_heads):
            cached, value = block + head * op.head_stride, keys + (op.kv_heads + head) * dim
            _rotate(op, keys + head * dim, angles, cached + slot, slots)
            cached_value = cached + (slots + slot) * dim
            for i in range(dim):
                cached_value[i] = value[i]


@kernel
def _quantizing_rope_task(op: Any, batch: Any, task: Any, cache: Any) -> None:
    dim, slots, key = op.head_dim, op.tokens_per_block, floats_at(task.scratch)
    spare = address_of(key + (dim + LANES))
    for row in task_rows(task):
        slot, angles = integers_at(batch.positions)[row] & (slots - 1), _angles(op, batch, task, row)
        keys, block = _rotate_queries(op, row, angles), cache + _block_of(op, batch, row) * op.block_stride
        for head in range(op.kv_heads):
            cached, value = block + head * op.head_stride, keys + (op.kv_heads + head) * dim
            _rotate(op, keys + head * dim, angles, key, 1)
            scales = scales_of(op, cached)
            scales[slot] = quantize(key, dim, cached + slot, slots, spare)
            scales[slots + slot] = quantize(value, dim, cached + (slots + slot) * dim, 1, spare)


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
    task, scratch = _quantizing_latent_task if cache.layout.is_quantized else _latent_task, _scratch_floats(fields)
    return recorder.record(
        task, target, scratch_floats=scratch, source=queries, heads=heads, step=step, gap=gap, **fields
    )


@inline_kernel
def _join_and_rotate(op: Any, begin: Any, end: Any, angles: Any, target: Any) -> None:
    (cos, sin), width = angles, op.output_dim
    for i in range(width):
        target[i] = begin[i]
    for i in range(op.pairs):
        x, y = end[i * op.step], end[i * op.step + op.gap]
        target[width + i] = x * cos[i] - y * sin[i]
        target[width + op.pairs + i] = y * cos[i] + x * sin[i]


@inline_kernel
def _join_row(op: Any, batch: Any, task: Any, row: int, joined_latent: Any) -> None:
    """Writes a row's queries to the target, and its latent and rotated key to `joined_latent`."""
    angles = _angles(op, batch, task, row)
    for head in range(op.heads):
        absorbed = floats_at(op.absorbed) + (row * op.absorbed_stride + head * op.output_dim)
        end = row * op.source_stride + (head + 1) * (op.source_width // op.heads) - 2 * op.pairs
        target = floats_at(op.target) + (row * op.target_stride + head * op.head_dim)
        _join_and_rotate(op, absorbed, floats_at(op.source) + end, angles, target)
    latent, key = floats_at(op.latent) + row * op.latent_stride, floats_at(op.key) + row * op.key_stride
    _join_and_rotate(op, latent, key, angles, joined_latent)


@kernel
def _latent_task(op: Any, batch: Any, task: Any, cache: Any) -> None:
    for row in task_rows(task):
        slot = integers_at(batch.positions)[row] & (op.tokens_per_block - 1)
        _join_row(op, batch, task, row, cache + (_block_of(op, batch, row) * op.block_stride + slot * op.head_dim))


@kernel
def _quantizing_latent_task(op: Any, batch: Any, task: Any, cache: Any) -> None:
    dim, width, slots, joined = op.head_dim, op.output_dim, op.tokens_per_block, floats_at(task.scratch)
    spare = address_of(joined + (dim + LANES))
    for row in task_rows(task):
        slot, block = (
            integers_at(batch.positions)[row] & (slots - 1),
            cache + _block_of(op, batch, row) * op.block_stride,
        )
        _join_row(op, batch, task, row, joined)
        scales = scales_of(op, block)
        scales[slot] = quantize(joined + width, dim - width, block + (slot * dim + width), 1, spare)
        scales[slots + slot] = quantize(joined, width, block + slot * dim, 1, spare)
