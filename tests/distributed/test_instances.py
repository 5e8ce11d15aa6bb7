"""Instances of several real processes, with no cluster around them."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from baton import LLM, SamplingParams
from baton.errors import SetupError
from baton.protocol.request import Request, Sampling
from baton.runner.settings import DeviceSettings, ParallelSettings
from tests.engine.test_invariance import by_choice, each_alone, family_requests
from tests.support.in_process import generate
from tests.support.servers import is_gone, listening, wait_until
from tests.support.tiny_model import FAMILIES, some_tokens, write_tiny_model


def own_ranks():
    return [
        child for child in psutil.Process().children() if not is_gone(child) and "baton.distributed" in child.cmdline()
    ]


@pytest.mark.parametrize(
    ("changes", "parallel"),
    [
        # Three ranks on two KV heads; four layers of two kinds on three stages.
        ({**FAMILIES["qwen2"], "num_hidden_layers": 1}, ParallelSettings(3, 1)),
        pytest.param(FAMILIES["gemma3"], ParallelSettings(2, 3), marks=pytest.mark.slow),
        pytest.param({**FAMILIES["qwen3"], "num_key_value_heads": 3}, ParallelSettings(2, 1), marks=pytest.mark.slow),
    ],
)
def test_uneven_layouts_with_reuse_in_a_small_pool(tmp_path, changes, parallel):
    model, requests = write_tiny_model(tmp_path, **changes), family_requests()
    settings = {"max_num_tokens": 140, "num_blocks": 120 if "sliding_window_pattern" in changes else 30}
    found = generate(model, requests, 2, overcommits=True, tokens_per_block=16, parallel=parallel, **settings)
    assert by_choice(found) == each_alone(model, requests)
    assert not own_ranks()


@pytest.mark.slow
def test_the_triton_kernels_divide_too(tmp_path):
    model, requests = write_tiny_model(tmp_path), [Request("a", some_tokens(9), Sampling(2, 1.0, logprobs=2))]
    expected = generate(model, requests, device=DeviceSettings(0))
    graphs = () if torch.cuda.is_available() else (2,)  # ranks that share a real card cannot capture their gathers
    assert (
        generate(
            model,
            requests,
            device=DeviceSettings(0, graph_sizes=graphs, other_gpus=(0, 0, 0)),
            parallel=ParallelSettings(2, 2),
        )
        == expected
    )


def test_the_python_api_divides_and_names_a_rank_that_dies(tiny, llm):
    prompts, params = [some_tokens(200), "Hello"], SamplingParams(max_tokens=9, temperature=1, seed=1, logprobs=1)
    with LLM(tiny, pipeline_parallel_size=2) as divided:
        assert [r.outputs for r in divided.generate(prompts, params)] == [
            r.outputs for r in llm.generate(prompts, params)
        ]
        (rank,) = own_ranks()
        os.kill(rank.pid, signal.SIGKILL)
        wait_until(lambda: is_gone(rank), "the rank has gone")
        assert "rank 0 was killed" in str(divided.generate(prompts, params)[0].error)


def test_ranks_listen_nowhere_and_a_frozen_one_fails_the_call(tiny):
    before = listening([psutil.Process()])
    with LLM(tiny, tensor_parallel_size=2, worker_timeout_seconds=2) as divided:
        (rank,) = own_ranks()
        assert listening([psutil.Process(), rank]) == before
        rank.suspend()
        assert "no progress for 2 s" in divided.generate("Hello")[0].error
        wait_until(lambda: is_gone(rank), "the rank has gone")


@pytest.mark.slow
def test_a_rank_that_is_frozen_while_starting_is_named(tiny, monkeypatch):
    monkeypatch.setattr("baton.distributed.leader._STOPPED_SECONDS", 0.2)
    with ThreadPoolExecutor(1) as thread:
        loading = thread.submit(LLM, tiny, tensor_parallel_size=2)
        wait_until(own_ranks, "the rank has started")[0].suspend()
        with pytest.raises(SetupError, match="rank 1 is frozen"):
            loading.result()


@pytest.mark.slow
def test_a_rank_that_cannot_load_is_named_and_none_is_left(tmp_path):
    file = write_tiny_model(tmp_path) / "model.safetensors"
    save_file({name: t.clone() for name, t in load_file(file).items() if "0.mlp.up" not in name}, file)
    with pytest.raises(SetupError, match=r"rank 0 failed: .* has no tensor model.layers.0.mlp.up_proj"):
        LLM(tmp_path, pipeline_parallel_size=2)
    assert not own_ranks()
