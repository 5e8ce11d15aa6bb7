"""Launches paged attention, once for each tile shape in the batch."""

import torch

from baton.kernels.by_head import heads_together
from baton.kernels.gpu import attention
from baton.kernels.gpu.architecture import architecture_of
from baton.kernels.gpu.device import power_of_two
from baton.kernels.gpu.elementary import LOG2_E
from baton.kernels.gpu.launcher import OPERATIONS, Launcher, LazySum
from baton.kernels.interface import DTYPES, KVCache, MaskType
from baton.kv_cache.spec import LatentSpec

_ENOUGH_PROGRAMS, _FEWEST_LANES = 512, 4  # a lane takes every nth split of a tile


@OPERATIONS.register()
def attend(
    gpu: Launcher,
    queries: LazySum,
    cache: KVCache,
    layer: int,
    scale: float,
    sees: MaskType = "earlier",
    bias: torch.Tensor | None = None,
    sinks: torch.Tensor | None = None,
) -> LazySum:
    device, batch, layout, spec = gpu.device, gpu.batch, cache.layout, cache.layout.spec_of(layer)
    source, (group, _) = gpu.settled(queries, DTYPES[layout.float_dtype]), layout.place_of(layer)
    dim, columns = spec.output_dim, attention.padded_dim(spec.output_dim)
    heads, window, mixed = source.shape[1] // spec.head_dim, spec.window, min(columns, attention.MOST_VALUE_COLUMNS)
    kv_heads = heads // heads_together(heads, attention.LATENT_HEADS) if isinstance(spec, LatentSpec) else spec.kv_heads
    if survey := gpu.survey:
        survey.layout = layout
        survey.attention_masks.add(sees)
        survey.sharing_heads = max(survey.sharing_heads, heads // kv_heads)
    out = device.empty(1, len(source), heads * dim, dtype=gpu.dtype)
    geometry = kv_heads, spec.head_dim, dim, layout.tokens_per_block, layout.groups, cache.data.stride(0)
    head_size = 0 if isinstance(spec, LatentSpec) else layout.head_stride(layer)
    for shape, tiles in batch.tiles.items():
        count = tiles.shape[0] // attention.TILE_FIELDS
        programs, lanes = count * kv_heads, 1
        target, stats = out, None
        if shape.is_split:
            target, stats = device.empty(batch.slots, heads, dim), device.empty(batch.slots, heads, 2)
            lanes = min(batch.most_splits, max(_FEWEST_LANES, _ENOUGH_PROGRAMS // programs))
        lines = power_of_two(heads // kv_heads, least=shape.lines)
        fit = attention.fitted(shape._replace(lines=lines), architecture_of(device), layout, dim, bias is not None)
        args = (
            source,
            cache.of_layer(layer),
            cache.scales_of(layer),
            batch.tables,
            tiles,
            target,
            stats,
            bias,
            sinks,
            group,
            scale * LOG2_E.value,
        )
        seen = window, layout.first_position, sees, 0 if bias is None else bias.shape[1] // 2
        tile = (
            attention.keys_per_tile(dim, layout.float_dtype),
            lines,
            columns,
            attention.padded_dim(spec.head_dim - dim),
            mixed,
        )
        sizes = heads, *geometry, *seen, *tile, head_size, layout.dtype
        device.launch(
            attention.attend, (programs, lanes, -(-dim // mixed)), *args, *sizes, warps=fit.warps, stages=fit.stages
        )
        if shape.is_split:
            merged = max(1, 512 // columns)
            grid = count, -(-heads // merged)
            device.launch(
                attention.merge_splits,
                grid,
                target,
                stats,
                tiles,
                out,
                sinks,
                heads,
                dim,
                window,
                sees,
                merged,
                columns,
            )
    device.mark()
    return LazySum(out)
