"""The CPU's kernels for recurrent state and latent attention, in whole tiny models."""

from functools import partial

import pytest
import torch

from baton.kernels.reference.backend import ReferenceKernels
from tests.kernels.state_cases import assert_drafts_roll_back_and_snapshots_resume
from tests.models.test_saved_families import TOKENS
from tests.support.families import write_family
from tests.support.in_process import load_executor, span_after


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("qwen3_5", {}),
        ("qwen3_5", {"linear_conv_kernel_dim": 1, "linear_value_head_dim": 40}),
        ("granite_hybrid", {"mamba_d_conv": 7}),
    ],
    ids=str,
)
def test_drafts_roll_back_and_snapshots_resume(tmp_path, name, changes):
    folder = write_family(tmp_path, name, dtype="float32", **changes)
    assert_drafts_roll_back_and_snapshots_resume(load_executor(folder, threads=2), 41)
    is_close = partial(torch.allclose, atol=1e-4)
    assert_drafts_roll_back_and_snapshots_resume(load_executor(folder, ReferenceKernels()), 41, is_close)


@pytest.mark.parametrize("name", ["qwen3_5", "granite_hybrid", "deepseek_v3"])
def test_the_bits_depend_on_neither_the_threads_nor_the_block_size(tmp_path, name):
    """Both change how many heads go into one task, or how a state is cut into pieces."""
    folder, results = write_family(tmp_path, name), []
    for threads, size in (1, 16), (2, 128), (3, 32), (5, 64):
        executor = load_executor(folder, threads=threads, tokens_per_block=size)
        executor.forward([span_after(executor.layout, TOKENS[:-9], 0, len(TOKENS))])
        last = span_after(executor.layout, TOKENS[-9:], len(TOKENS) - 9, len(TOKENS), 9)
        results.append(executor.forward([last]).clone())
    assert all(torch.equal(each, results[0]) for each in results)
