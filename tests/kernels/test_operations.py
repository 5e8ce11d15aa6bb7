"""Each tuned operation against the reference, and against itself in other batches."""

from functools import partial

import numpy as np
import pytest
import torch

from baton.kernels.cpu import memory
from baton.kernels.cpu.backend import CpuKernels
from baton.kernels.interface import DTYPES, TokenSpan, VirtualTokens
from baton.kernels.reference.backend import ReferenceKernels
from baton.kv_cache.layout import NO_BLOCK, KVLayout
from baton.kv_cache.spec import attention_spec
from baton.models.config import RopeConfig
from baton.models.layers.rotary import rotary_tables
from tests.support.tiny_model import noise

ROWS = 300


def program(kernels, inputs, body):
    """Runs `body(ops, x)`, where a token stands for that row of `inputs`."""
    table = kernels.pack(inputs)
    return kernels.prepare(lambda ops: body(ops, ops.embed(table)), 2 * ROWS, ROWS)


def rows(run, first, count):
    return run([TokenSpan(list(range(first, first + count)), 0, [], 0)]).clone()


def assert_close_and_invariant(build, tolerance):
    expected = rows(build(ReferenceKernels()), 0, ROWS)
    whole = rows(build(CpuKernels(1)), 0, ROWS)
    torch.testing.assert_close(whole, expected, atol=tolerance, rtol=tolerance)
    threaded = build(CpuKernels(3))
    for count in [*range(1, 15), 49, 97, 193]:
        assert torch.equal(rows(threaded, 5, count), whole[5 : 5 + count])


@pytest.mark.parametrize("dtype", DTYPES.values())
@pytest.mark.parametrize(("inputs", "outputs"), [(1, 1), (15, 17), (64, 64), (321, 130), (1001, 65)])
@pytest.mark.parametrize("activation", [None, "silu", "gelu_tanh"])
def test_linear_plain_and_gated(dtype, inputs, outputs, activation):
    x, packed_rows = noise(ROWS, inputs).to(dtype), outputs * (2 if activation else 1)
    weight, bias = (noise(packed_rows, inputs, seed=1) / inputs**0.5).to(dtype), noise(packed_rows, seed=2).to(dtype)

    def build(kernels):
        if activation:
            matrix = kernels.pack_gated(weight, bias)
            return program(kernels, x, lambda ops, x: ops.activated_linear(x, matrix, activation))
        matrix, other = kernels.pack(weight, bias), kernels.pack(weight.flip(0))
        return program(kernels, x, lambda ops, x: ops.linear(x, matrix, residual=ops.linear(x, other)))

    assert_close_and_invariant(build, 1e-5)


@pytest.mark.parametrize("width", [1, 16, 75, 576])
def test_rms_norm(width):
    x, gain = (noise(ROWS, width) * 50).bfloat16(), noise(width, seed=1)
    assert_close_and_invariant(lambda kernels: program(kernels, x, lambda ops, x: ops.rms_norm(x, gain, 1e-5)), 1e-5)


@pytest.mark.parametrize("dim", [2, 24, 64])
def test_norm_heads_then_a_norm_with_a_residual(dim):
    x, gains = (noise(ROWS, 4 * dim) * 50).bfloat16(), noise(4, dim, seed=1)

    def body(ops, x):
        return ops.rms_norm(ops.norm_heads(x, gains[:3], 1e-6), gains.flatten(), 1e-6, residual=x)

    assert_close_and_invariant(lambda kernels: program(kernels, x, body), 1e-5)


def test_virtual_tokens_bring_their_own_rows_unscaled():
    x, own = noise(10, 20).bfloat16(), noise(2, 20, seed=1)
    spans = [TokenSpan([3], 0, [], 0), TokenSpan([99, 4, 10], 0, [], 0, VirtualTokens([0, 2], own))]
    for kernels in (CpuKernels(2), ReferenceKernels()):
        run = kernels.prepare(partial(lambda table, ops: ops.embed(table, 2.0), kernels.pack(x)), 4, 4)
        assert torch.equal(run(spans), torch.stack([2 * x[3].float(), own[0], 2 * x[4].float(), own[1]]))


def test_swiglu_is_right_far_from_zero():
    gates = torch.linspace(-200, 200, ROWS)
    x, weight = torch.stack([gates, torch.ones(ROWS)], 1), torch.eye(2)
    kernels = CpuKernels(1)
    matrix = kernels.pack_gated(weight)
    result = rows(program(kernels, x, lambda ops, x: ops.activated_linear(x, matrix, "silu")), 0, ROWS)[:, 0]
    torch.testing.assert_close(result.double(), torch.nn.functional.silu(gates.double()), rtol=1e-6, atol=1e-30)


def test_denormals_are_flushed_inside_a_kernel_and_only_there():
    kernels = CpuKernels(1)
    matrix = kernels.pack(torch.full((1, 1), 1e-20))
    assert rows(program(kernels, torch.full((1, 1), 1e-20), lambda ops, x: ops.linear(x, matrix)), 0, 1).item() == 0
    assert np.float32(1e-20) * np.float32(1e-20) > 0


def attention(kernels, dtype, heads, kv_heads, dim, tokens_per_block, window=0):
    layout = KVLayout((attention_spec(kv_heads, dim), attention_spec(kv_heads, dim, window)), tokens_per_block, dtype)
    cache = kernels.allocate_cache(layout, 2 * layout.groups * layout.logical_blocks_for(ROWS))
    cache.data.fill_(float("nan"))  # a slot that no query may see must not reach an output
    rotary = rotary_tables(RopeConfig(10000.0), dim, ROWS)
    qkv = (noise(ROWS, (heads + 2 * kv_heads) * dim) * 2).to(DTYPES[dtype])
    run = program(kernels, qkv, lambda ops, x: ops.attend(ops.rope_and_store(x, rotary, cache, 1), cache, 1, dim**-0.5))
    return run, np.random.default_rng(0).permutation(len(cache.data)).reshape(2, -1).tolist()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("heads", "kv_heads", "dim"), [(9, 3, 64), (2, 2, 6), (8, 1, 100), (2, 1, 256)])
def test_attention(dtype, heads, kv_heads, dim):
    tokens = list(range(ROWS))

    def whole(kernels):
        run, (blocks, _) = attention(kernels, dtype, heads, kv_heads, dim, 32)
        return run([TokenSpan(tokens, 0, blocks, 0)]).clone()

    expected = whole(CpuKernels(1))
    torch.testing.assert_close(expected, whole(ReferenceKernels()), atol=2e-5, rtol=1e-4)
    for chunk, tokens_per_block, threads in [(1, 16, 1), (1, 128, 2), (2, 32, 1), (45, 64, 3), (127, 16, 2)]:
        run, (blocks, other_blocks) = attention(CpuKernels(threads), dtype, heads, kv_heads, dim, tokens_per_block)
        for step, start in enumerate(range(0, ROWS, chunk)):
            batch_mate = TokenSpan([7], step, other_blocks, 0)
            result = run([batch_mate, TokenSpan(tokens[start : start + chunk], start, blocks, 0)])
            assert torch.equal(result[1:], expected[start : start + chunk]), (chunk, start)


@pytest.mark.parametrize("window", [1, 2, 7, 16, 33, 127, 128, 129, 200])
def test_attention_in_a_sliding_window(window):
    tokens, shape = list(range(ROWS)), ("bfloat16", 4, 2, 24)

    def whole(kernels):
        run, (blocks, _) = attention(kernels, *shape, 32, window)
        return run([TokenSpan(tokens, 0, blocks, 0)]).clone()

    expected = whole(CpuKernels(1))
    torch.testing.assert_close(expected, whole(ReferenceKernels()), atol=2e-5, rtol=1e-4)
    for chunk, tokens_per_block in [(1, 16), (1, 128), (2, 32), (45, 64), (127, 16)]:
        run, (blocks, _) = attention(CpuKernels(2), *shape, tokens_per_block, window)
        for start in range(0, ROWS, chunk):
            for logical in range(max(0, start + 1 - window) // tokens_per_block):
                blocks[2 * logical + 1] = NO_BLOCK * 10**9  # reading it would crash
            result = run([TokenSpan(tokens[start : start + chunk], start, blocks, 0)])
            assert torch.equal(result, expected[start : start + chunk]), (chunk, start)


def test_committing_memory_changes_no_byte():
    data = memory.zeros((3, 5001), torch.float32)
    data[1, 7] = 5
    memory.commit(data[1:])
    assert data.nonzero().tolist() == [[1, 7]]


def test_only_the_rows_asked_for_are_kept():
    x = noise(ROWS, 20).bfloat16()
    spans = [TokenSpan([0, 1, 2], 0, [], 2), TokenSpan([3, 4], 0, [], 0), TokenSpan([5], 0, [], 1)]
    for kernels in (CpuKernels(2), ReferenceKernels()):
        run = program(kernels, x, lambda ops, x: ops.keep_logit_rows(x))
        assert torch.equal(run(spans), x[[1, 2, 5]].float())
        assert len(run(spans[1:2])) == 0
