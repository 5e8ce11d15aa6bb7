"""The Triton kernels of a mixture of experts, and whole families on them."""

from functools import partial

import pytest
import torch

from baton.errors import SetupError
from baton.kernels.gpu import matmul
from baton.kernels.gpu.backend import TritonKernels
from baton.kernels.gpu.ops import experts, route
from baton.kernels.interface import TokenSpan, VirtualTokens
from baton.kernels.reference.backend import ReferenceKernels
from baton.protocol.request import Request, Sampling
from baton.runner.plan import StepPlan
from baton.runner.settings import DeviceSettings, ParallelSettings
from tests.kernels.expert_cases import RULES, mixture
from tests.kernels.gpu.devices import CheckedKernels
from tests.kernels.gpu.test_model import spoil
from tests.kernels.gpu.test_operations import rows
from tests.kernels.test_experts import assert_keeps_the_ids_that_fit, routing
from tests.kernels.test_operations import program
from tests.support.families import SAVED_FAMILIES, write_family
from tests.support.in_process import generate, load_executor, span_after
from tests.support.tiny_model import noise, some_tokens

SMALL = {"num_hidden_layers": 2, "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
SMALL |= {"num_key_value_heads": 1, "num_local_experts": 4}
_LIKE_OTHERS = "qwen3_5_moe", "qwen3_next", "granite_hybrid_moe", "deepseek_v2"
LIMITS = {"num_blocks": 8, "max_seq_len": 20, "max_batch_size": 4, "max_num_tokens": 16}


@pytest.mark.parametrize("rule", RULES)
def test_route(device, rule):
    x = noise(150, 40)
    (run, router), (reference, counted) = (
        routing(each, x, rule) for each in (TritonKernels(device, "float32"), ReferenceKernels())
    )
    torch.testing.assert_close(whole := rows(run, 0, 150), rows(reference, 0, 150), atol=1e-5, rtol=0)
    assert torch.equal(router.load.cpu(), counted.load) and torch.equal(rows(run, 5, 1), whole[5:6])
    tied = routing(TritonKernels(device, "float32"), x, rule, torch.zeros(rule.experts, 40))[0]
    assert rows(tied, 0, 2)[:, : rule.top_k].tolist() == [list(range(rule.top_k))] * 2


def test_a_router_keeps_the_ids_that_fit(device):
    assert_keeps_the_ids_that_fit(TritonKernels(device, "float32"), RULES[0])


@pytest.mark.parametrize(("name", "error"), [("float16", 2e-3), ("mxfp4", 2e-3), ("awq", 2e-3), ("fp8", 0.08)])
def test_a_mixture_has_the_same_bits_in_any_batch_tile_and_groups(device, name, error):
    if device.place.type == "cpu":
        device.has_fp8 = True

    def build(kernels, groups=1):
        return program(kernels, noise(45, 96), mixture(kernels, name, groups))

    whole, expected = rows(build(TritonKernels(device, "float16")), 0, 45), rows(build(ReferenceKernels()), 0, 45)
    assert (whole - expected).norm() < error * expected.norm()
    run, every = build(TritonKernels(device, "float16"), 2), matmul.tiles_for(torch.float16)
    for tile, count in (every[1], 43), (every[5], 1):  # an expert then has more rows than a tile, or none
        run.tiles.dropped = set(every) - {tile}
        assert torch.equal(rows(run, 2, count), whole[2 : 2 + count]), tile


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "changes"),
    [
        *(
            (name, {})
            for name in SAVED_FAMILIES
            if name not in ("mixtral", "qwen3_moe", "smollm3", "granite", *_LIKE_OTHERS)
        ),
        ("gemma4", {"global_head_dim": 512, "num_attention_heads": 2, "quantization": "q8_0"}),
    ],
    ids=str,
)
def test_a_family_is_close_to_the_reference_and_the_same_in_chunks(device, tmp_path, name, changes):
    keys = {"quantization": changes.pop("quantization", "")}
    folder, tokens = write_family(tmp_path, name, dtype="float32", **changes), some_tokens(41)
    virtual = VirtualTokens([0], noise(1, 72))
    runner = load_executor(folder, CheckedKernels(device, "float32"), **keys)
    span = partial(span_after, runner.layout, length=42, is_long_context=True)
    spans = [span([400, *tokens[:end]], 0, virtual=virtual) for end in (41, 40)]
    whole, expected = (
        runner.forward(spans[:1]).cpu(),
        load_executor(folder, ReferenceKernels(), **keys).forward(spans[:1]),
    )
    assert (whole - expected).norm() < 1e-4 * expected.norm()
    runner.forward(spans[1:])
    assert torch.equal(runner.forward([span(tokens[40:], 41)]).cpu(), whole)


def test_a_graph_replays_any_routing_and_its_padding_uses_no_expert(device, tmp_path):
    runner = load_executor(
        write_family(tmp_path, "gpt_oss", **SMALL), CheckedKernels(device, "bfloat16"), **LIMITS
    ).runner
    steps = [
        [TokenSpan([token], 0, [2 * at, 2 * at + 1], 1) for at, token in enumerate(each)] for each in ([1, 2, 3], [9])
    ]

    def run():
        with runner.watching(StepPlan(iteration=0)):
            return [runner.forward(spans).clone() for spans in steps]

    expected = run()
    runner.kernels.finish()
    once = runner.expert_load()
    runner.forward.capture([4], pads=True)
    assert all(map(torch.equal, run(), expected)) and runner.forward.replays == 2
    runner.kernels.finish()
    assert runner.expert_load() == {layer: [2 * count for count in counts] for layer, counts in once.items()}
    assert [sum(counts) for counts in once.values()] == [4 * 2] * 2


@pytest.mark.parametrize(
    ("kernel", "output", "named"),
    [(route.choose_experts, 4, "route"), (experts.add_slots, 3, "add_experts")],
    ids=["route", "add"],
)
def test_a_worker_refuses_to_serve_with_a_wrong_kernel(device, tmp_path, monkeypatch, kernel, output, named):
    runner = load_executor(write_family(tmp_path, "mixtral", **SMALL), CheckedKernels(device, "bfloat16"), **LIMITS)
    runner.forward.tiles.dropped = set(matmul.tiles_for(torch.bfloat16)[1:])
    spoil(device, monkeypatch, kernel, lambda *_: True, lambda args: args[output][..., -1].zero_())
    with pytest.raises(SetupError, match=f"{named} disagrees with the reference"):
        runner.warm_up()


@pytest.mark.slow
def test_ranks_divide_the_experts_on_the_triton_kernels_too(tmp_path):
    model, requests = (
        write_family(tmp_path, "gpt_oss", **SMALL),
        [Request("a", some_tokens(9), Sampling(2, logprobs=2, return_routed_experts=True))],
    )
    graphs = () if torch.cuda.is_available() else (2,)  # ranks that share a real card cannot capture their gathers
    cards = DeviceSettings(0, graph_sizes=graphs, other_gpus=(0,))
    divided = generate(model, requests, device=cards, parallel=ParallelSettings(2, 1, 2), **LIMITS)
    assert divided == generate(model, requests, device=DeviceSettings(0), **LIMITS)
