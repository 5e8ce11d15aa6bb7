"""Attention over 8-bit KV, and the checks that every back end must pass."""

import itertools
from dataclasses import dataclass

import numpy as np
import torch

from baton.kernels.interface import Rotary, TokenSpan
from baton.kernels.quantized_kv import LARGEST_LEVELS, quantize
from baton.kernels.reference.backend import ReferenceKernels
from baton.kv_cache.layout import NO_BLOCK, KVLayout
from baton.kv_cache.spec import CacheSpec, LatentSpec, attention_spec
from baton.models.config import RopeConfig
from baton.models.layers.rotary import rotary_tables
from tests.support.tiny_model import noise

ROWS = 300


@dataclass(frozen=True)
class Case:
    heads: int
    spec: CacheSpec
    has_extras: bool = False  # sinks and a position bias


CASES = {
    "grouped": Case(9, attention_spec(3, 64)),
    "narrow": Case(2, attention_spec(2, 6)),
    "wide": Case(8, attention_spec(1, 100)),
    "widest": Case(2, attention_spec(1, 336)),
    "window, sinks and bias": Case(4, attention_spec(2, 24, window=37), has_extras=True),
    "latent": Case(3, LatentSpec(1, 52, value_dim=40)),
}


def stale_pool(kernels, layout, blocks):
    """Returns a pool whose every fp8 code and every scale is NaN."""
    cache = kernels.allocate_cache(layout, blocks)
    cache.data.fill_(0xFF)
    return cache


def attending(kernels, case, dtype, tokens_per_block):
    """Returns a pass in which a token stands for a row of noise, its cache, and two block tables."""
    spec, heads, dim = case.spec, case.heads, case.spec.head_dim
    layout = KVLayout((spec, spec), tokens_per_block, dtype)
    cache = stale_pool(kernels, layout, 2 * layout.logical_blocks_for(ROWS))
    turned = dim - spec.value_dim if isinstance(spec, LatentSpec) else dim
    tables = rotary_tables(RopeConfig(1e4), turned, ROWS)
    rotary = Rotary(kernels.place(tables.cos), kernels.place(tables.sin))
    extras = [kernels.place(each) for each in (noise(heads, 19, seed=1), noise(heads, seed=2)) if case.has_extras]
    if isinstance(spec, LatentSpec):
        widths = [heads * turned, heads * spec.value_dim, spec.value_dim, turned]
    else:
        widths = [(heads + 2 * spec.kv_heads) * dim]
    sizes = 1.25 + noise(ROWS, 1, seed=3)  # so that a scale of the wrong token shows
    inputs = [kernels.pack((noise(ROWS, width, seed=4 + at) * sizes).bfloat16()) for at, width in enumerate(widths)]

    def forward(ops):
        rows = [ops.embed(each, 3.0 if at == 3 else 1.0) for at, each in enumerate(inputs)]
        if isinstance(spec, LatentSpec):
            queries = ops.rope_and_store_latent(*rows, rotary, cache, 1, False)
        else:
            queries = ops.rope_and_store(*rows, rotary, cache, 1)
        return ops.attend(queries, cache, 1, dim**-0.5, "earlier", *extras)

    order = np.random.default_rng(0).permutation(len(cache.data))
    return kernels.prepare(forward, 2 * ROWS, ROWS), cache, order.reshape(2, -1).tolist()


def in_one_pass(kernels, case, dtype):
    run, cache, (blocks, _) = attending(kernels, case, dtype, 32)
    return run([TokenSpan(range(ROWS), 0, blocks, 0)]).cpu().clone(), cache.data.cpu()


def in_chunks(kernels, case, dtype, tokens_per_block, ends):
    """Each chunk has a batch mate, and the blocks behind a window are gone."""
    run, _, (blocks, others) = attending(kernels, case, dtype, tokens_per_block)
    results = []
    for step, (start, end) in enumerate(itertools.pairwise([0, *ends, ROWS])):
        for logical in range(case.spec.first_block_read(start, tokens_per_block)):
            blocks[logical] = NO_BLOCK * 10**9  # reading it would crash
        spans = [TokenSpan([7], step, others, 0), TokenSpan(range(start, end), start, blocks, 0)]
        results.append(run(spans)[1:].cpu().clone())
    return torch.cat(results)


def assert_like_the_reference(kernels, case, dtype, tolerance):
    """Returns the result. The pools must be equal in every byte, those that nothing may write included."""
    (ours, our_pool), (expected, pool) = (in_one_pass(each, case, dtype) for each in (kernels, ReferenceKernels()))
    assert torch.equal(our_pool, pool)
    torch.testing.assert_close(ours, expected, atol=tolerance, rtol=0)
    return ours


def hard_vectors(dtype):
    """Returns rows of 16: every level, every tie and its neighbours, then zeros, extremes and what is not finite."""
    largest = LARGEST_LEVELS[dtype]
    levels = torch.arange(128.0) if dtype == "int8" else torch.arange(127).byte().view(torch.float8_e4m3fn).float()
    ties = (levels[1:] + levels[:-1]) / 2
    values = torch.cat([levels, ties, ties.nextafter(levels[1:]), ties.nextafter(levels[:-1])])
    values = torch.cat([values, -values[1:], torch.zeros(-(2 * len(values) - 1) % 15)]).view(-1, 15)
    # Just under the largest level, so that the scale is 1.
    rows = [torch.cat([values.clamp(-largest + 0.25, largest - 0.25), torch.full((len(values), 1), largest - 0.25)], 1)]
    rows += [torch.zeros(1, 16), *(noise(1, 16) * size for size in (1e-35, 1e-20, 1e20, 3e38))]
    return torch.cat([*rows, *(noise(1, 16).index_fill(1, torch.tensor(5), bad) for bad in (-torch.inf, torch.nan))])


def assert_hard_vectors_get_the_defined_codes(kernels, dtype):
    vectors, layout = hard_vectors(dtype), KVLayout((attention_spec(1, 16),), 128, dtype)
    count, cache = len(vectors), stale_pool(kernels, layout, 1)
    table = kernels.pack(torch.cat([noise(count, 32), vectors], 1))
    rotary = Rotary(kernels.place(torch.ones(count, 8)), kernels.place(torch.zeros(count, 8)))
    run = kernels.prepare(lambda ops: ops.rope_and_store(ops.embed(table), rotary, cache, 0), count, count)
    run([TokenSpan(range(count), 0, [0], 0)])
    codes, scales = quantize(vectors, dtype)
    assert torch.equal(cache.of_layer(0)[0, 0, 1].view(-1, 16)[:count].cpu(), codes)
    assert torch.equal(cache.scales_of(0)[0, 0, 1, :count].cpu(), scales)
