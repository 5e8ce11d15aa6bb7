"""How layers are dealt into cache groups."""

import pytest
import torch

from baton.kernels.reference.backend import ReferenceKernels
from baton.kv_cache.layout import KVLayout
from baton.kv_cache.spec import LatentSpec, attention_spec

FULL, SLIDING = attention_spec(2, 8), attention_spec(2, 8, window=8)


@pytest.mark.parametrize(
    ("specs", "sizes"),
    [
        ([FULL] * 4 + [SLIDING] * 22, [4, 4, 4, 4, 4, 3, 3]),
        ([FULL] * 5 + [SLIDING] * 29, [5, 5, 5, 5, 5, 5, 4]),
        ([SLIDING] * 14 + [FULL] * 13, [7, 6, 7, 7]),
        ([SLIDING] * 8, [8]),
        ([SLIDING] * 8 + [attention_spec(2, 16)] * 2, [2, 4, 4]),
        ([FULL, attention_spec(1, 6), attention_spec(1, 6)], [1, 2]),
    ],
)
def test_layers_with_equal_specs_are_dealt_into_groups_with_little_waste(specs, sizes):
    layout = KVLayout(tuple(specs), 16, "float32")
    assert [len(layers) for layers in layout.layers_by_group] == sizes
    for group, layers in enumerate(layout.layers_by_group):
        (spec,) = {specs[layer] for layer in layers}
        assert spec.keeps_all == (group < layout.full_groups)


def test_layers_of_different_sizes_share_a_pool_without_overlap():
    specs = (FULL, attention_spec(1, 6), SLIDING, attention_spec(1, 6), attention_spec(4, 10), FULL)
    layout = KVLayout(specs, 16, "float32")
    cache = ReferenceKernels().allocate_cache(layout, layout.groups)
    views = [cache.of_layer(layer)[layout.place_of(layer)[0]] for layer in range(len(specs))]
    for layer, view in enumerate(views):
        view.fill_(layer)
    for layer, (spec, view) in enumerate(zip(specs, views, strict=True)):
        assert torch.equal(view, torch.full((spec.kv_heads, 2, spec.head_dim * 16), float(layer)))


def test_a_quantized_head_has_its_scales_within_its_own_bytes():
    """That is all that re-slicing between ranks knows of them."""
    specs = (FULL, LatentSpec(1, 20, value_dim=14), SLIDING, FULL)
    layout = KVLayout(specs, 16, "int8")
    cache = ReferenceKernels().allocate_cache(layout, 1)
    for layer, spec in enumerate(specs):
        size = (spec.head_elements + 4) * 16
        assert layout.layer_bytes(layer) == spec.kv_heads * size
        for head in range(spec.kv_heads):
            cache.data.zero_()
            cache.of_layer(layer)[0, head] = 1
            cache.scales_of(layer)[0, head] = -1.5  # which has no zero byte
            first = layout.place_of(layer)[1] * layout.layer_bytes(layer) + head * size
            assert cache.data[0].nonzero().flatten().tolist() == list(range(first, first + size))
    assert cache.data.nbytes == layout.block_bytes
