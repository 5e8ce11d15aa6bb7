"""Recurrent state, latent attention, attention data parallelism and MTP on the Triton kernels."""

import pytest
import torch

from baton.errors import SetupError
from baton.kernels.gpu import attention, matmul
from baton.kernels.gpu.ops import recurrent
from baton.kernels.reference.backend import ReferenceKernels
from baton.protocol.request import Request, Sampling
from baton.runner.settings import DeviceSettings, ParallelSettings, SpeculationSettings
from tests.kernels.gpu.devices import CheckedKernels
from tests.kernels.gpu.test_model import spoil
from tests.kernels.state_cases import assert_drafts_roll_back_and_snapshots_resume
from tests.support.families import write_family
from tests.support.in_process import generate, load_executor, span_after
from tests.support.prediction import write_predicting
from tests.support.tiny_model import some_tokens

_SMALL = {"num_hidden_layers": 2, "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
_HYBRID = _SMALL | {"layer_types": ["linear_attention", "full_attention"], "num_key_value_heads": 1}
SMALL = {
    "qwen3_5": _HYBRID | {"linear_num_key_heads": 1, "linear_num_value_heads": 2},
    "granite_hybrid": _HYBRID | {"mamba_n_heads": 2, "mamba_n_groups": 1, "mamba_expand": 1},
    "deepseek_v3": _SMALL | {"num_hidden_layers": 1, "num_key_value_heads": 2},
}
LIMITS = {"num_blocks": 24, "max_seq_len": 12, "max_batch_size": 4, "max_num_tokens": 16}


@pytest.mark.parametrize("name", ["qwen3_5", pytest.param("granite_hybrid", marks=pytest.mark.slow)])
def test_drafts_roll_back_and_snapshots_resume(device, tmp_path, name):
    executor = load_executor(write_family(tmp_path, name, **SMALL[name]), CheckedKernels(device, "bfloat16"))
    assert_drafts_roll_back_and_snapshots_resume(executor, 9)


@pytest.mark.slow
def test_a_latent_has_the_same_bits_under_every_tile_and_across_splits(device, tmp_path):
    folder, tokens = (
        write_family(tmp_path, "deepseek_v3", **SMALL["deepseek_v3"]),
        some_tokens(attention.SPLIT_KEYS + 5),
    )
    executor, reference = (
        load_executor(folder, CheckedKernels(device, "bfloat16")),
        load_executor(folder, ReferenceKernels()),
    )
    spans = [span_after(executor.layout, tokens[start:], start, len(tokens), 2) for start in (0, len(tokens) - 2)]
    whole, expected = (each.forward(spans[:1]).cpu().clone() for each in (executor, reference))
    assert (whole - expected).norm() < 0.03 * expected.norm()
    for tile in (every := attention.tiles_for(executor.layout)):
        executor.forward.tiles.dropped = set(every) - {tile}
        assert torch.equal(executor.forward(spans[1:]).cpu(), whole), tile


def test_a_worker_refuses_to_serve_with_a_wrong_recurrence(device, tmp_path, monkeypatch):
    runner = load_executor(
        write_family(tmp_path, "qwen3_5", **SMALL["qwen3_5"]), CheckedKernels(device, "bfloat16"), **LIMITS
    )
    runner.forward.tiles.dropped = set(matmul.tiles_for(torch.bfloat16)[1:])
    spoil(device, monkeypatch, recurrent.run_recurrence, lambda *_: True, lambda args: args[7].mul_(1.2))
    with pytest.raises(SetupError, match="recur disagrees with the reference"):
        runner.warm_up()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("qwen3_5", {"device": DeviceSettings(0, graph_sizes=(7,))}),
        ("deepseek_v3", {"device": DeviceSettings(0, other_gpus=(0,)), "parallel": ParallelSettings(2)}),
        ("qwen3_5", {"device": DeviceSettings(0, other_gpus=(0,)), "parallel": ParallelSettings(2, attention_dp=True)}),
    ],
    ids=["graphs", "tensor parallel", "attention_dp"],
)
def test_mtp_in_graphs_and_on_ranks_gives_the_plain_bits(tmp_path, name, changes):
    model = write_predicting(tmp_path, name, **SMALL[name])
    requests = [Request(str(at), some_tokens(3 + at, at), Sampling(3 + 2 * at, logprobs=2)) for at in range(2)]
    drafted = generate(model, requests, speculation=SpeculationSettings("MTP", 2, adapts=False), **changes, **LIMITS)
    assert drafted == generate(model, requests, device=DeviceSettings(0), **LIMITS)
