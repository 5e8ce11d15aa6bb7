"""Who holds what, what moves between layouts, and how steps are cut. No process is started."""

import itertools
import random
from dataclasses import replace

import numpy as np
import pytest
import torch

from baton.distributed.collectives import Collectives
from baton.distributed.links import RankLinks
from baton.distributed.rank import micro_batches
from baton.errors import SetupError
from baton.kernels.interface import KVCache, TokenSpan, VirtualTokens
from baton.kernels.reference.backend import ReferenceKernels
from baton.models.config import read_model_config
from baton.models.parts import divide
from baton.runner.model_runner import ModelRunner
from baton.runner.settings import ParallelSettings
from baton.transfer.interface import fits, spans_of, view_of
from baton.transfer.reslice import slices_between
from tests.support.in_process import engine_settings


@pytest.fixture(scope="module")
def config(tiny):
    sliding = tuple(layer for layer in range(13) if (layer + 1) % 4)
    return replace(
        read_model_config(tiny), layers=13, heads=9, kv_heads=3, head_dim=2, window=5, sliding_layers=sliding
    )


@pytest.mark.parametrize("tensor", range(1, 10))
def test_every_head_and_column_has_one_rank_and_every_query_its_keys(config, tensor):
    parts = divide(config, tensor)
    for name, size in {"heads": 9, "hidden": 72, "vocabulary": config.vocab_size}.items():
        assert [item for part in parts for item in getattr(part, name)] == list(range(size))
        assert all(getattr(part, name) for part in parts)
    assert [column for part in parts for column in part.columns(101)] == list(range(101))
    assert all({head // 3 for head in part.heads} == set(part.kv_heads(3)) for part in parts)


@pytest.mark.parametrize(("sizes", "named"), [((10, 1), "only 9 attention heads"), ((1, 14), "only 13 layers")])
def test_more_ranks_than_there_is_to_divide(config, sizes, named):
    with pytest.raises(SetupError, match=named):
        divide(config, *sizes)


def test_each_rank_holds_its_share_alone_and_together_they_hash_the_whole(tiny):
    class Counting(ReferenceKernels):
        packed = 0

        def pack(self, weight, *rest):
            self.packed += weight.numel()
            return super().pack(weight, *rest)

    settings, whole = (
        engine_settings(tiny, parallel=ParallelSettings(2, 2)),
        ModelRunner(engine_settings(tiny), Counting()),
    )
    shards = [
        ModelRunner(settings, Counting(), None, rank, Collectives(settings, rank, RankLinks())) for rank in range(4)
    ]
    assert [shard.kernels.packed for shard in shards] == [shard.model.parameters(shard.part) for shard in shards]
    assert sum(shard.kernels.packed for shard in shards) == whole.kernels.packed == whole.config.parameters
    assert all(4 * shard.cache.data.nbytes == whole.cache.data.nbytes for shard in shards)
    assert {name: digest for shard in shards for name, digest in shard.digests.items()} == whole.digests


@pytest.mark.parametrize("head_dims", [(2,), (2, 6, 2, 10)])
def test_any_layout_can_read_from_any_other(config, head_dims):
    whole = config.kv_layout(1, "float32")
    specs = (replace(spec, head_dim=dim) for spec, dim in zip(whole.specs, itertools.cycle(head_dims)))
    whole = replace(whole, specs=tuple(specs))

    def labelled(layout):
        """A block for each group, whose bytes name their layer and head."""
        cache = KVCache(layout, torch.zeros(layout.groups, layout.block_elements))
        for layer in range(len(layout.specs)):
            for index, head in enumerate(layout.heads_of(layer)):
                cache.of_layer(layer)[layout.place_of(layer)[0], index] = 1 + 3 * layer + head
        return cache.data.view(torch.uint8).numpy()

    every = [(1, 1), (2, 1), (1, 2), (2, 3), (3, 5), (4, 1), (7, 2), (1, 13)]
    layouts = [[shard.of_layout(whole) for shard in divide(config, *sizes)] for sizes in every]
    for sources, targets in itertools.product(layouts, repeat=2):
        theirs, expected = [labelled(part) for part in sources], [labelled(part) for part in targets]
        by_views, by_spans = ([np.zeros_like(blocks) for blocks in expected] for _ in range(2))
        for piece in slices_between(sources, targets):
            source, viewed, spanned = (
                theirs[piece.source_rank],
                by_views[piece.target_rank],
                by_spans[piece.target_rank],
            )
            if not (cut := piece.cut):
                viewed += source
                spanned += source
                continue
            assert fits(cut.source, source.shape[1]) and fits(cut.target, viewed.shape[1])
            view_of(cut.target, viewed[piece.group].data)[...] += view_of(cut.source, source[piece.group].data)
            spans = spans_of(cut.source, cut.target, [piece.group]), spans_of(cut.target, cut.source, [piece.group])
            for (read, size), (written, same) in zip(*spans, strict=True):
                spanned.reshape(-1)[written : written + same] += source.reshape(-1)[read : read + size]
        assert all(map(np.array_equal, by_views + by_spans, expected * 2))


def test_a_stage_holds_its_share_of_a_block_that_has_sliding_layers(config):
    whole = replace(config, layers=62, sliding_layers=tuple(n for n in range(62) if (n + 1) % 6))
    layout = whole.kv_layout(16, "bfloat16")
    assert all(part.of_layout(layout).block_bytes <= 0.67 * layout.block_bytes for part in divide(whole, 1, 2))


def test_micro_batches_keep_every_row_in_order():
    def rows_of(spans):
        for span in spans:
            own = dict(zip(span.virtual.offsets, span.virtual.rows.tolist(), strict=True)) if span.virtual else {}
            for at, token in enumerate(span.tokens):
                yield token, span.start + at, span.blocks, at >= len(span.tokens) - span.logit_rows, own.get(at)

    rng = random.Random(0)
    for _ in range(200):
        spans = []
        for number, length in enumerate(rng.choices([1, 1, 2, 9, 40], k=rng.randint(1, 6))):
            offsets = sorted(rng.sample(range(length), rng.randint(0, length)))
            virtual = VirtualTokens(offsets, torch.tensor(offsets)[:, None] + 0.5)
            spans.append(
                TokenSpan(rng.sample(range(99), length), number, [number], rng.choice([0, 1, length]), virtual)
            )
        batches, rows = micro_batches(spans, 2, 8), list(rows_of(spans))
        assert [row for batch in batches for row in rows_of(batch)] == rows
        assert min(len(rows) // 8, 7) <= len(batches) <= 8 and all(batches)
    assert micro_batches(spans, 1, 1) == [spans]
