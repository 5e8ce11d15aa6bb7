"""Each Triton kernel against the reference, and against itself under other batches and tile shapes."""

import pytest
import torch

from baton.kernels.gpu import attention, batch, matmul
from baton.kernels.gpu.backend import TritonKernels
from baton.kernels.interface import DTYPES, Rotary, TokenSpan, VirtualTokens
from baton.kernels.reference.backend import ReferenceKernels
from baton.kv_cache.layout import NO_BLOCK, KVLayout
from baton.kv_cache.spec import attention_spec
from baton.models.config import RopeConfig
from baton.models.layers.rotary import rotary_tables
from tests.kernels.test_operations import ROWS, program
from tests.support.tiny_model import noise

# Twice the error of one rounding to the dtype.
CLOSE = {name: dict.fromkeys(["atol", "rtol"], max(1e-5, torch.finfo(dtype).eps)) for name, dtype in DTYPES.items()}


def rows(run, first, count):
    return run([TokenSpan(list(range(first, first + count)), 0, [], 0)]).cpu()


def close_and_invariant(build, device, dtype, count=37):
    run = build(TritonKernels(device, dtype))
    whole = rows(run, 0, count)
    torch.testing.assert_close(whole, rows(build(ReferenceKernels()), 0, count), **CLOSE[dtype])
    assert torch.equal(rows(run, 5, 1), whole[5:6])
    return run, whole


@pytest.mark.parametrize(
    ("dtype", "inputs", "outputs", "activation"),
    [
        ("bfloat16", 321, 70, None),
        ("bfloat16", 75, 37, "silu"),
        ("float16", 1152, 17, None),  # in two parts, which end inside a tile
        ("float16", 64, 64, "gelu_tanh"),
        ("float32", 1, 1, "silu"),
        ("float32", 2048, 3, None),  # in four
    ],
)
def test_products_under_every_tile(device, dtype, inputs, outputs, activation):
    x, height = noise(ROWS, inputs).to(DTYPES[dtype]), outputs * (2 if activation else 1)
    weight, bias = (noise(height, inputs, seed=1) / inputs**0.5).to(x.dtype), noise(height, seed=2).to(x.dtype)
    assert matmul.parts_of(outputs, inputs) == {1152: 2, 2048: 4}.get(inputs, 1)

    def build(kernels):
        matrix = kernels.pack(weight, bias)
        if activation:
            return program(kernels, x, lambda ops, x: ops.activated_linear(x, matrix, activation))
        return program(kernels, x, lambda ops, x: ops.linear(x, matrix))

    run, whole = close_and_invariant(build, device, dtype, 19)
    for tile in (tiles := matmul.tiles_for(x.dtype)):
        run.tiles.dropped = set(tiles) - {tile}
        assert torch.equal(rows(run, 2, 17), whole[2:]), tile


def test_a_product_of_more_row_tiles_than_a_band(device):
    x, weight = noise(150, 16).half(), noise(70, 16, seed=1).half()
    placed = TritonKernels(device, "float16").pack(weight)
    out = matmul.multiply(device, x.to(device.place), placed, None, matmul.MatmulTile(16, 64, 16, 4, 2))
    torch.testing.assert_close(out[0].cpu(), x.float() @ weight.float().T)


def test_swiglu_is_right_far_from_zero(device):
    gates, kernels = torch.linspace(-200, 200, 64), TritonKernels(device, "float32")
    matrix = kernels.pack_gated(torch.eye(2))
    run = program(
        kernels, torch.stack([gates, torch.ones(64)], 1), lambda ops, x: ops.activated_linear(x, matrix, "silu")
    )
    torch.testing.assert_close(rows(run, 0, 64)[:, 0], torch.nn.functional.silu(gates), rtol=2e-5, atol=1e-30)


@pytest.mark.parametrize(("dtype", "dim"), [("float32", 2), ("bfloat16", 24), ("float32", 64)])
def test_norms_of_a_product_and_its_residual(device, dtype, dim):
    x, gains = noise(ROWS, 4 * dim).to(DTYPES[dtype]), noise(4, dim, seed=1)
    weight = (noise(4 * dim, 4 * dim, seed=2) / dim**0.5).to(x.dtype)

    def build(kernels):
        matrix, placed = kernels.pack(weight), kernels.place(gains)

        def body(ops, x):
            summed = ops.linear(x, matrix, residual=x)
            heads = ops.norm_heads(ops.linear(x, matrix), placed[:3], 1e-6)
            ops.rms_norm(summed, placed.flatten(), 1e-5)  # it also makes the sum, for the next line to read
            return ops.rms_norm(ops.rms_norm(heads, placed.flatten(), 1e-5, residual=summed), placed.flatten(), 1e-5)

        return program(kernels, x, body)

    close_and_invariant(build, device, dtype, 7)


def test_virtual_tokens_and_the_rows_that_are_kept(device):
    x, own, kernels = noise(10, 20).bfloat16(), noise(3, 20, seed=1), TritonKernels(device, "bfloat16")
    table = kernels.pack(x)
    run = kernels.prepare(lambda ops: ops.keep_logit_rows(ops.embed(table, 2.0)), 9, 9)
    spans = [
        TokenSpan([3, 2], 0, [], 0),
        TokenSpan([99], 0, [], 1, VirtualTokens([0], own[:1])),
        TokenSpan([1, 99, 4, 10], 0, [], 3, VirtualTokens([1, 3], own[1:])),
    ]
    assert torch.equal(run(spans).cpu(), torch.stack([own[0], own[1], 2 * x[4].float(), own[2]]))
    assert len(run(spans[:1])) == 0


def attending(kernels, dtype, heads, kv_heads, dim, tokens_per_block, window=0, blocks=None):
    layout = KVLayout((attention_spec(kv_heads, dim), attention_spec(kv_heads, dim, window)), tokens_per_block, dtype)
    needed = layout.groups * layout.logical_blocks_for(ROWS)
    cache, tables = kernels.allocate_cache(layout, blocks or 2 * needed), rotary_tables(RopeConfig(1e4), dim, ROWS)
    cache.data[-2 * needed :] = torch.nan  # a slot that no query may see must not reach an output
    rotary = Rotary(kernels.place(tables.cos), kernels.place(tables.sin))
    qkv = (noise(ROWS, (heads + 2 * kv_heads) * dim) * 2).to(DTYPES[dtype])
    run = program(kernels, qkv, lambda ops, x: ops.attend(ops.rope_and_store(x, rotary, cache, 1), cache, 1, dim**-0.5))
    order = len(cache.data) - 1 - torch.randperm(2 * needed, generator=torch.Generator().manual_seed(0))
    return run, cache, order.view(2, -1).tolist()


@pytest.mark.parametrize(
    ("dtype", "heads", "kv_heads", "dim", "window"),
    [
        ("bfloat16", 3, 1, 24, 0),
        ("float16", 2, 2, 6, 37),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ("float32", 1, 1, 100, 0),
                ("bfloat16", 1, 1, 256, 0),
                ("bfloat16", 4, 1, 128, 0),
                *(("float16", 2, 1, 16, window) for window in (1, 2, 64, 65, 257)),
            ]
        ),
    ],
)
def test_prefill_decode_and_verification_share_one_attention(device, dtype, heads, kv_heads, dim, window):
    tokens, shape, results = list(range(ROWS)), (dtype, heads, kv_heads, dim), []
    for kernels in (TritonKernels(device, dtype), ReferenceKernels()):
        run, _, (blocks, _) = attending(kernels, *shape, 32, window)
        results.append(run([TokenSpan(tokens, 0, blocks, 0)]).cpu())
    whole, expected = results
    torch.testing.assert_close(whole, expected, atol=4 * CLOSE[dtype]["atol"], rtol=0)

    run, _, (blocks, others) = attending(TritonKernels(device, dtype), *shape, 16, window)
    start, edge = 0, attention.SPLIT_KEYS
    for step, end in enumerate([1, 200, edge - 3, edge + 2, edge + 3, ROWS - 1, ROWS]):
        for logical in range(max(0, start + 1 - window) // 16 if window else 0):
            blocks[2 * logical + 1] = NO_BLOCK
        result = run([TokenSpan([7], step, others, 0), TokenSpan(tokens[start:end], start, blocks, 0)])
        assert torch.equal(result[1:].cpu(), whole[start:end]), start
        start = end


def test_a_short_span_that_finds_no_slot_is_done_whole(device, monkeypatch):
    run, _, (blocks, _) = attending(TritonKernels(device, "float16"), "float16", 1, 1, 16, 128)
    whole = run([TokenSpan(list(range(ROWS)), 0, blocks, 0)]).clone()
    monkeypatch.setattr(batch, "MOST_SLOTS", 3)
    spans = [TokenSpan([position], position, blocks, 0) for position in (298, 299)]
    assert run.lay_out(spans[:1]).suits_a_graph and not run.lay_out(spans).suits_a_graph
    assert torch.equal(run(spans), whole[298:])


def test_blocks_beyond_32_bit_offsets(device):
    """The pool has 8 GiB of addresses, of which only the last few are touched."""
    kernels, results = TritonKernels(device, "float16"), []
    for count in (None, 2**32 // (2 * 2 * 16 * 16) + 64):
        run, cache, (blocks, _) = attending(kernels, "float16", 1, 1, 16, 16, blocks=count)
        results.append(
            torch.cat([run([TokenSpan(list(range(70)), 0, blocks, 0)]), run([TokenSpan([70], 70, blocks, 0)])])
        )
    assert torch.equal(*results)
    kernels.copy_block(cache, blocks[0], blocks[1])
    assert torch.equal(cache.of_layer(1)[blocks[0]], cache.of_layer(1)[blocks[1]])


def test_blocks_are_gathered_and_scattered_as_bytes(device):
    kernels = TritonKernels(device, "bfloat16")
    source = kernels.place((noise(5, 2, 4100) * 32767).short().view(torch.bfloat16))  # NaNs among them
    target = torch.zeros_like(source)
    kernels.copy_lines(source, [4, 0, 4], target, [1, 3, 0])
    expected = source[[4, 4, 0, 0, 0]].view(torch.int16)
    expected[[2, 4]] = 0
    assert torch.equal(target.view(torch.int16), expected)
