"""LoRA adapters, other weights and sleep on the Triton back end."""

import pytest
import torch

from baton.errors import SetupError
from baton.kernels.gpu import attention, matmul
from baton.kernels.gpu.ops import lora
from baton.kernels.interface import TokenSpan
from baton.kernels.reference.backend import ReferenceKernels
from baton.runner.plan import StepPlan
from tests.kernels.gpu.devices import CheckedKernels
from tests.support.adapters import PROJECTIONS, fill_slots, with_adapters, write_lora
from tests.support.in_process import load_executor
from tests.support.tiny_model import some_tokens, write_tiny_model

LIMITS = {"num_blocks": 8, "max_seq_len": 32, "max_batch_size": 8, "max_num_tokens": 32}
SHAPE = {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2, "head_dim": 32}


def spans_of(*slots_and_lengths):
    return [
        TokenSpan(some_tokens(length, at), 0, [at], 1, adapter_slot=slot)
        for at, (slot, length) in enumerate(slots_and_lengths)
    ]


@pytest.fixture
def parts(tmp_path):
    model = write_tiny_model(tmp_path / "model", **SHAPE)
    shapes = [(4, PROJECTIONS), (20, ["k_proj", "v_proj", "up_proj"])]
    return model, [write_lora(model, tmp_path / str(seed), seed, *shape) for seed, shape in enumerate(shapes)]


def on_triton(device, parts, graph_sizes=(), **changes):
    kernels = CheckedKernels(device, changes.get("dtype", "bfloat16"), graph_sizes)
    return with_adapters(*parts, kernels, max_rank=32, **LIMITS, **changes)


@pytest.mark.parametrize(
    ("changes", "tolerance"),
    [
        ({}, 0.02),
        pytest.param({"quantization": "q4_0"}, 0.03, marks=pytest.mark.slow),
        pytest.param({"dtype": "float32"}, 1e-5, marks=pytest.mark.slow),
        pytest.param({"dtype": "float16"}, 0.003, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_a_mixed_batch_is_close_to_the_reference_and_each_row_is_as_alone(device, parts, changes, tolerance):
    executor, spans = on_triton(device, parts, **changes), spans_of((1, 19), (0, 2), (2, 3), (1, 1))
    together = executor.forward(spans).cpu()
    expected = with_adapters(*parts, ReferenceKernels(), **LIMITS, **changes).forward(spans)
    assert (together - expected).norm() < tolerance * expected.norm()
    assert torch.equal(together[2:], torch.cat([executor.forward([span]).cpu() for span in spans[2:]]))
    plain = load_executor(parts[0], CheckedKernels(device, changes.get("dtype", "bfloat16")), **LIMITS, **changes)
    same = (plain.forward(spans).cpu() == together).all(1)
    assert same.tolist() == [False, True, False, False]


def test_a_gated_product_keeps_its_bits_where_a_plain_one_would_be_cut_into_parts(device, tmp_path):
    model = write_tiny_model(
        tmp_path, **SHAPE | {"hidden_size": 1024, "intermediate_size": 32, "num_attention_heads": 2}
    )
    assert matmul.parts_of(64, 1024) > 1
    plain = load_executor(model, CheckedKernels(device, "bfloat16"), **LIMITS).forward(spans_of((0, 2))).cpu()
    assert torch.equal(on_triton(device, (model, [])).forward(spans_of((0, 2))).cpu(), plain)


def test_a_graph_serves_any_adapters_also_after_new_weights_and_a_sleep(device, parts, tmp_path):
    runner = on_triton(device, (parts[0], []), graph_sizes=[4]).runner
    steps = [spans_of((2, 1), (0, 1), (1, 1)), spans_of((1, 1))]

    def run(weights=0):
        with runner.watching(StepPlan(weights=weights)):
            return torch.cat([runner.forward(spans).cpu().clone() for spans in steps])

    expected = torch.cat(list(map(on_triton(device, parts).forward, steps))).cpu()
    runner.forward.tiles.dropped = {*matmul.tiles_for(torch.bfloat16)[1:], *attention.tiles_for(runner.layout)[2:]}
    runner.warm_up(runner.config.vocab_size)
    fill_slots(runner, parts[1])
    before = runner.forward.replays
    assert torch.equal(run(), expected) and runner.forward.replays == before + 2

    runner.load_weights(1, str(other := write_tiny_model(tmp_path / "other", seed=1, **SHAPE)))
    runner.drop_weights(0)
    runner.keep_pool(False)
    assert runner.cache.data.untyped_storage().nbytes() == 0
    runner.keep_pool(True)
    swapped = run(1)
    assert runner.forward.replays == 2
    fresh = on_triton(device, (other, parts[1]))
    assert torch.equal(swapped, torch.cat([fresh.forward(spans).cpu().clone() for spans in steps]))


def test_a_worker_whose_adapter_kernels_are_wrong_does_not_start(device, parts, monkeypatch):
    honest = lora.stack_terms
    monkeypatch.setattr(lora, "stack_terms", lambda terms, *sizes: honest([terms[0]._replace(scale=0.0)], *sizes))
    with pytest.raises(SetupError, match="linear disagrees with the reference"):
        on_triton(device, (parts[0], [])).runner.warm_up(0)
