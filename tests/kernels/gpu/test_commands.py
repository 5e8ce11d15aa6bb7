"""The GPU path as users start it."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from baton import LLM, SamplingParams
from tests.support.requests import EXACT, PERSON, bits, cached_tokens, guided_by
from tests.support.servers import BATON, Server
from tests.support.tiny_model import some_tokens, write_tiny_model

ABSENT = "ray zmq nixl xgrammar llguidance pydantic msgspec numba click yaml psutil safetensors tokenizers transformers"
ABSENT += " huggingface_hub jinja2 jsonschema starlette uvicorn gguf"


def on_a_bare_box(folder, *flags, absent=ABSENT):
    """Runs the command from the checkout, with packages missing in its child processes too."""
    (folder / "sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({absent.split()}))")
    command = [sys.executable, "-m", "benchmarks.gpu", "--report", folder / "report.json", *flags]
    env = {**os.environ, "PYTHONPATH": str(folder)}
    return subprocess.run(command, cwd=Path(__file__).parents[3], env=env, capture_output=True, text=True)


def verdicts_in(folder):
    return {part["name"]: part["verdict"] for part in json.loads((folder / "report.json").read_text())["parts"]}


@pytest.mark.slow
def test_the_check_command_runs_on_a_bare_box(tmp_path):
    parts = "dense", "serve-zmq", "drafts", "vision", "speed-dense"
    done = on_a_bare_box(tmp_path, "--shape", "tiny", *(f"--only={part}" for part in parts))
    assert done.returncode == 0, done.stdout + done.stderr
    for check in ("start-up", "accuracy", "graphs", "batch", "chunk", "cache hit", "handoff", "drafts", "slices"):
        assert re.search(f"ok  .* {check}:", done.stdout)
    for beside in ("cuBLAS", "SDPA", "transformers: left out", "decode 2 at 8", "prefill 20"):
        assert beside in done.stdout
    skipped = [name for name, verdict in verdicts_in(tmp_path).items() if verdict == "skipped"]
    assert skipped == ["serve-plain", "serve-zmq", "drafts-mtp"] and "not installed: safetensors" in done.stdout


@pytest.mark.slow
def test_the_check_command_serves_through_a_handoff(tmp_path):
    command = [*BATON, "check-gpu", "--shape", "tiny", "--only", "serve-nixl", "--report", tmp_path / "report.json"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert verdicts_in(tmp_path) == dict.fromkeys(["card", "serve-plain", "serve-nixl"], "passed")
    assert "blocks came over nixl" in done.stdout and "generation-0 reads context-0 at" in done.stdout


def test_without_a_gpu_the_check_command_says_so(monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    done = on_a_bare_box(tmp_path)
    assert done.returncode == 1 and done.stderr.startswith("error: GPU 0 cannot be used: torch")


def test_without_torch_the_check_command_says_so(tmp_path):
    done = on_a_bare_box(tmp_path, absent="torch")
    assert done.returncode == 1 and "ModuleNotFoundError: import of torch" in done.stderr
    assert verdicts_in(tmp_path)["card"] == "failed"


@pytest.fixture(scope="module")
def smallest(tmp_path_factory):
    shape = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    return write_tiny_model(tmp_path_factory.mktemp("smallest"), num_hidden_layers=1, head_dim=16, **shape)


KEYS = {"device": "cuda", "max_seq_len": 48, "max_batch_size": 4, "kv_cache_config": {"tokens_per_block": 16}}
BODIES = [
    {"temperature": 0.9, "top_p": 0.9, "n": 2, "repetition_penalty": 1.3, "logit_bias": {"5": 2.0}},
    {"temperature": 0, "response_format": guided_by(PERSON)},
    {"temperature": 0, "use_beam_search": True, "best_of": 2, "frequency_penalty": 0.5, "prompt_logprobs": 1},
]


@pytest.mark.slow
def test_two_workers_on_one_gpu_equal_one_plain_worker(smallest, tmp_path_factory):
    """Over NIXL. `test_transfer.py` takes a card's pool through ZMQ."""
    bodies = [{**EXACT, "prompt": some_tokens(21), "max_tokens": 3, "seed": 1, **body} for body in BODIES]
    keys = {**KEYS, "cuda_graph_config": None, "kv_cache_config": {"enable_block_reuse": False}}
    with Server.cluster(tmp_path_factory.mktemp("one"), smallest, context_servers={"num_instances": 0}, **keys) as one:
        one.ready()
        expected = [bits(one.complete(**body)) for body in bodies]
    keys = {
        "context_servers": {"max_num_tokens": 13, "cuda_graph_config": None},
        "generation_servers": {"cuda_graph_config": {"batch_sizes": [4]}},
        "cache_transceiver_config": {"backend": "nixl"},
    }
    with Server.cluster(tmp_path_factory.mktemp("two"), smallest, **KEYS, **keys) as split:
        split.ready()
        assert split.output.count("GPU ") >= 2 and "triton" in split.output
        answers = [split.complete(**body) for body in bodies]
        assert [bits(answer) for answer in answers] == expected
        assert cached_tokens(answers[1]) > 0
        assert split.total("blocks_received") > 0 and split.total("recomputed_requests") == 0


@pytest.mark.slow
def test_the_python_api_gives_processors_the_logits_on_the_device(smallest):
    def only_seven(request_id, logits, tokens):
        logits[7] = 1e4

    with LLM(smallest, **KEYS, use_cuda_graph=False) as llm:
        (result,) = llm.generate([[1, 2, 3]], SamplingParams(max_tokens=2, logits_processors=[only_seven]))
    assert result.outputs[0].token_ids == [7, 7]
