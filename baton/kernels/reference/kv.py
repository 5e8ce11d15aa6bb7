"""Writes and reads one layer's keys and values as fp32, whatever the cache's dtype."""

import torch

from baton.kernels.interface import KVCache
from baton.kernels.quantized_kv import dequantize, quantize
from baton.kv_cache.spec import LatentSpec


def write_kv(
    cache: KVCache, layer: int, blocks: list[int], slots: list[int], keys: torch.Tensor, values: torch.Tensor
) -> None:
    """Stores [rows, kv_heads, width] in each row's block and slot. Of a latent, `keys` is the part after the value."""
    scales = cache.scales_of(layer)
    for index, (stored, vectors) in enumerate(zip(_stored(cache, layer), (keys, values), strict=True)):
        if scales is not None:
            vectors, scales[:, :, index][blocks, :, slots] = quantize(vectors, cache.layout.dtype)
        stored[blocks, :, slots] = vectors.to(stored.dtype)


def read_kv(cache: KVCache, layer: int, blocks: list[int]) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns these blocks' keys and values, both [blocks, kv_heads, tokens_per_block, width]."""
    keys, values = (stored[blocks] for stored in _stored(cache, layer))
    if (scales := cache.scales_of(layer)) is not None:
        key_scales, value_scales = scales[blocks].unbind(2)
        keys = dequantize(keys, key_scales, cache.layout.dtype)
        values = dequantize(values, value_scales, cache.layout.dtype)
    if isinstance(cache.layout.specs[layer], LatentSpec):
        keys = torch.cat([values, keys], 3)
    return keys.float(), values.float()


def _stored(cache: KVCache, layer: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns views of what `write_kv` takes, for every block: [blocks, kv_heads, tokens_per_block, width]."""
    spec, tokens, own = cache.layout.specs[layer], cache.layout.tokens_per_block, cache.of_layer(layer)
    if isinstance(spec, LatentSpec):
        return own[..., spec.value_dim :], own[..., : spec.value_dim]
    keys, values = own.unbind(2)
    return keys.unflatten(2, (spec.head_dim, tokens)).transpose(2, 3), values.unflatten(2, (tokens, spec.head_dim))
