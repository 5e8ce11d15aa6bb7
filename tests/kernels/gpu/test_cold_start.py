"""Kernels are compiled ahead, in parallel, and kept. Triton's real compiler runs in a process of its own."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.families import write_family
from tests.support.prediction import write_predicting
from tests.support.vision_models import write_vision_model

pytestmark = pytest.mark.slow
WIDTHS = [8, 16, 32]


@pytest.fixture(scope="module")
def ask(tmp_path_factory):
    def ask(*args):
        print(json.dumps(args, default=str), file=child.stdin, flush=True)
        answer = json.loads(child.stdout.readline())
        assert not isinstance(answer, str), answer
        return answer

    folder, command = str(tmp_path_factory.mktemp("cache")), [sys.executable, "-m", "tests.kernels.gpu.cold_start"]
    env = {**os.environ, "TRITON_INTERPRET": "0", "BATON_CACHE_DIR": folder, "TMPDIR": folder}
    env.pop("TRITON_CACHE_DIR", None)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=Path(__file__).parents[3], env=env, **pipes) as child:
        yield ask
        child.kill()


def compiled_ahead(threads):
    """Returns how many kernels were compiled. None may have been left to its launch."""
    assert len(threads) == len(WIDTHS) and all(name == "disk" or name.startswith("compile") for name in threads)
    return len(threads) - threads.count("disk")


def test_kernels_are_compiled_ahead_once_and_again_if_their_files_are_damaged(ask, tmp_path):
    assert compiled_ahead(ask("copy_kernels", tmp_path, WIDTHS)) == 3
    assert compiled_ahead(ask("copy_kernels", tmp_path, WIDTHS)) == 0
    first, second, third = tmp_path.glob("gpu-v1/triton/*/copy_lines.cubin")
    first.write_bytes(first.read_bytes()[:100])
    second.with_suffix(".json").write_text("{")
    third.unlink()
    assert compiled_ahead(ask("copy_kernels", tmp_path, WIDTHS)) == 3
    assert compiled_ahead(ask("copy_kernels", tmp_path, WIDTHS)) == 0


def test_kernels_go_to_a_spare_folder_if_the_cache_cannot_be_written(ask, tmp_path):
    (tmp_path / "file").touch()
    assert compiled_ahead(ask("copy_kernels", tmp_path / "file" / "cache", WIDTHS)) == 3
    assert compiled_ahead(ask("copy_kernels", tmp_path / "file" / "cache", WIDTHS)) == 0


def assert_none_is_late(found):
    assert found["ahead"] and not found["late"], "\n".join(found["late"])


@pytest.mark.parametrize("drafter", ["Eagle3", "DraftTarget"])
def test_no_launch_compiles_with_a_drafter(ask, deep, drafters, drafter):
    assert_none_is_late(ask("late_kernels", deep, drafter, drafters[drafter]))


def test_no_launch_compiles_with_a_prediction_layer(ask, tmp_path):
    assert_none_is_late(ask("late_kernels", write_predicting(tmp_path, "deepseek_v3"), "MTP"))


def test_no_launch_compiles_with_adapters(ask, tiny):
    assert_none_is_late(ask("late_kernels", tiny, "", "", True))


@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_5", "gemma4"])
def test_no_launch_compiles_with_experts_states_or_unlike_layers(ask, tmp_path, family):
    assert_none_is_late(ask("late_kernels", write_family(tmp_path, family)))


def test_no_launch_compiles_with_a_tower(ask, tmp_path):
    assert_none_is_late(ask("late_kernels", write_vision_model(tmp_path, "qwen3_5", dtype="bfloat16")))
