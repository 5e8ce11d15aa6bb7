import gc
import os
from pathlib import Path

import psutil
import pytest
import torch

from baton.kernels.cpu.ops import packing, quantized_packing
from baton.shared_memory import can_share
from tests.models.quantized.files import folder_for
from tests.support.in_process import last_logits, load_executor
from tests.support.tiny_model import some_tokens, write_tiny_model

pytestmark = pytest.mark.skipif(not can_share(), reason="needs huge pages in shared memory, as on Linux 6.1")


def weight_files(pid):
    """The inodes that it has mapped, and how."""
    lines = [line.split() for line in Path(f"/proc/{pid}/maps").read_text().splitlines() if "memfd:baton-" in line]
    return {(line[4], line[1]) for line in lines if "baton-cores" not in line[5]}


def test_the_workers_of_separate_commands_map_one_copy_that_none_can_write(split, plain):
    pids = {worker["pid"] for worker in [*split.workers(), *plain.workers()]}
    ((_, access),) = set.union(*map(weight_files, pids))
    assert len(pids) == 3 and all(map(weight_files, pids)) and access == "r--s"


def test_a_second_engine_packs_nothing_and_outlives_the_first(tmp_path, monkeypatch):
    gc.collect()
    model, before = write_tiny_model(tmp_path), (weight_files(os.getpid()), psutil.Process().num_fds())
    first = load_executor(model)
    expected = last_logits(first, some_tokens(20))
    monkeypatch.setattr(packing, "_fill", lambda *_: pytest.fail("it packed a matrix"))
    second = load_executor(model)
    del first
    gc.collect()
    assert torch.equal(last_logits(second, some_tokens(20)), expected)
    del second
    gc.collect()
    assert weight_files(os.getpid()) == before[0] and psutil.Process().num_fds() <= before[1]


@pytest.mark.parametrize("name", ["gguf", "gptq", "q4_0"])
def test_a_second_engine_shares_quantized_weights_too(name, tmp_path, monkeypatch):
    is_stored = name != "q4_0"
    model, keys = (
        (folder_for(name, tmp_path), {}) if is_stored else (write_tiny_model(tmp_path), {"quantization": name})
    )
    first = load_executor(model, **keys)
    monkeypatch.setattr(quantized_packing, "_fill", lambda *_: pytest.fail("it packed a matrix"))
    assert torch.equal(last_logits(load_executor(model, **keys), [5, 6]), last_logits(first, [5, 6]))


def test_other_weights_at_the_same_path_or_in_another_dtype_are_not_shared(tmp_path):
    old = load_executor(write_tiny_model(tmp_path / "a"))
    wide = load_executor(tmp_path / "a", dtype="float32")
    assert torch.allclose(last_logits(wide, [5, 6]), last_logits(old, [5, 6]), atol=0.2)
    other = load_executor(write_tiny_model(tmp_path / "b", seed=1))
    (tmp_path / "a/model.safetensors").write_bytes((tmp_path / "b/model.safetensors").read_bytes())
    assert torch.equal(last_logits(load_executor(tmp_path / "a"), [5, 6]), last_logits(other, [5, 6]))
    assert not torch.equal(last_logits(old, [5, 6]), last_logits(other, [5, 6]))


def test_a_loader_that_died_half_way_leaves_nothing_wrong(tmp_path, monkeypatch):
    model, honest, calls = write_tiny_model(tmp_path / "a"), packing._fill, []

    def dying(weight, panels):
        calls.append(panels)
        honest(weight, panels) if len(calls) < 3 else (panels.fill_(7), pytest.fail("killed"))

    with monkeypatch.context() as patch, pytest.raises(pytest.fail.Exception) as death:
        patch.setattr(packing, "_fill", dying)
        load_executor(model)
    twin = load_executor(write_tiny_model(tmp_path / "b"))
    assert death and torch.equal(last_logits(load_executor(model), [5, 6]), last_logits(twin, [5, 6]))
