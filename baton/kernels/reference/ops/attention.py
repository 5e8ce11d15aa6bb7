"""RoPE, the write to the cache, and paged attention."""

import math
from dataclasses import replace

import torch
import torch.nn.functional as F

from baton.kernels.interface import AXES, KVCache, MaskType, Rotary, TokenSpan
from baton.kernels.reference.backend import OPERATIONS, ReferenceBatch
from baton.kernels.reference.kv import read_kv, write_kv
from baton.kv_cache.layout import KVLayout


@OPERATIONS.register()
def rope_and_store(
    batch: ReferenceBatch, qkv: torch.Tensor, rotary: Rotary, cache: KVCache, layer: int
) -> torch.Tensor:
    """Rotates queries and keys, writes keys and values to the cache, and returns the queries."""
    spec = cache.layout.spec_of(layer)
    heads, (blocks, slots) = qkv.unflatten(1, (-1, spec.head_dim)), _places(batch, cache.layout, layer)
    rotated = _rotated(batch, heads[:, : -spec.kv_heads], rotary)
    write_kv(cache, layer, blocks, slots, rotated[:, -spec.kv_heads :], heads[:, -spec.kv_heads :])
    return rotated[:, : -spec.kv_heads].flatten(1)


@OPERATIONS.register()
def rope(batch: ReferenceBatch, queries: torch.Tensor, rotary: Rotary, cache: KVCache, layer: int) -> torch.Tensor:
    """Rotates the queries of a layer that attends to the keys and values of another, `layer`."""
    return _rotated(batch, queries.unflatten(1, (-1, cache.layout.specs[layer].head_dim)), rotary).flatten(1)


@OPERATIONS.register()
def rope_and_store_latent(
    batch: ReferenceBatch,
    queries: torch.Tensor,
    absorbed: torch.Tensor,
    latent: torch.Tensor,
    key: torch.Tensor,
    rotary: Rotary,
    cache: KVCache,
    layer: int,
    is_interleaved: bool,
) -> torch.Tensor:
    """Stores each token's latent followed by its rotated `key`, and returns queries to match.

    Such a query is a head of `absorbed`, followed by the rotated end of that head in `queries`. RoPE's pairs are
    neighbours if they are interleaved. The results have them as halves either way.
    """
    absorbed, width = absorbed.unflatten(1, (-1, latent.shape[1])), key.shape[1]
    ends = torch.cat([queries.unflatten(1, (absorbed.shape[1], -1))[:, :, -width:], key[:, None]], 1)
    ends = torch.cat([ends[:, :, ::2], ends[:, :, 1::2]], 2) if is_interleaved else ends
    joined = torch.cat([torch.cat([absorbed, latent[:, None]], 1), _rotated(batch, ends, rotary)], 2)
    blocks, slots = _places(batch, cache.layout, layer)
    write_kv(cache, layer, blocks, slots, joined[:, -1:, -width:], latent[:, None])
    return joined[:, :-1].flatten(1)


def _places(batch: ReferenceBatch, layout: KVLayout, layer: int) -> tuple[list[int], list[int]]:
    """Returns the block and the slot of each row."""
    size = layout.tokens_per_block
    places = [
        (_table(span, layout, layer), span.start + i) for span in batch.own.spans for i in range(len(span.tokens))
    ]
    return [table[position // size] for table, position in places], [position % size for _, position in places]


def _rotated(batch: ReferenceBatch, heads: torch.Tensor, rotary: Rotary) -> torch.Tensor:
    short, pairs = rotary.short_positions, rotary.cos.shape[1]
    lines = [
        position + short if span.is_long_context or position >= short else position
        for span in batch.own.spans
        for position in (replace(span, axis_positions=()) if rotary.axes is None else span).positions_by_axis
    ]
    by_axis = torch.tensor(lines, dtype=torch.int64, device=rotary.cos.device).view(-1, AXES)
    by_pair = by_axis[:, [0] * pairs if rotary.axes is None else rotary.axes]
    cos, sin = rotary.cos.gather(0, by_pair)[:, None], rotary.sin.gather(0, by_pair)[:, None]
    first, second, rest = heads.tensor_split([pairs, 2 * pairs], dim=2)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=2)


@OPERATIONS.register()
def attend(
    batch: ReferenceBatch,
    queries: torch.Tensor,
    cache: KVCache,
    layer: int,
    scale: float,
    sees: MaskType = "earlier",
    bias: torch.Tensor | None = None,
    sinks: torch.Tensor | None = None,
) -> torch.Tensor:
    """Attends, within the layer's window, to the cache, which already holds the batch's own KV.

    A span that begins before its `source` sees ahead, as far as that.
    `bias` is [heads, 2 * reach + 1]. A score gains the entry for its key's position less its query's, clamped.
    `sinks` has a score for each head, which joins the softmax and has no value.
    """
    spec = cache.layout.spec_of(layer)
    outputs = [queries.new_empty(0, queries.shape[1] // spec.head_dim * spec.output_dim)]
    for span, rows in zip(batch.own.spans, batch.own.by_span(queries), strict=True):
        positions = torch.arange(span.start, span.start + len(rows))
        end = span.source if sees == "source" else max(span.source, span.start + len(rows))
        window = spec.window or span.start + len(rows)
        oldest = max(cache.layout.first_position, span.start + 1 - window, span.source * (sees == "target"))
        keys, values = (
            part.transpose(0, 1).flatten(1, 2)[:, oldest:end]
            for part in read_kv(cache, layer, _table(span, cache.layout, layer))
        )
        ages = positions[:, None] - torch.arange(oldest, end)
        heads = rows.view(len(rows), -1, spec.head_dim).transpose(0, 1)
        mask = (((ages >= 0) | (sees == "source" or span.is_source)) & (ages < window)).to(rows.device)
        if bias is not None:
            reach = bias.shape[1] // 2
            mask = torch.where(mask, bias[:, reach - ages.clamp(-reach, reach)], -math.inf)
        if sinks is not None:
            mask = torch.where(mask, 0.0, -math.inf) if bias is None else mask
            mask = torch.cat([mask.expand(len(heads), -1, -1), sinks[:, None, None].expand(-1, len(rows), 1)], 2)
            keys, values = (F.pad(part, (0, 0, 0, 1)) for part in (keys, values))
        mixed = F.scaled_dot_product_attention(heads, keys, values, mask, scale=scale, enable_gqa=True)
        outputs.append(mixed.transpose(0, 1).flatten(1))
    return torch.cat(outputs)


def _table(span: TokenSpan, layout: KVLayout, layer: int) -> list[int]:
    return list(span.blocks[layout.place_of(layer)[0] :: layout.groups])
