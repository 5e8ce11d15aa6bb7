"""`Device`'s bookkeeping, with mocks for torch's CUDA calls, and the interpreter's stand-ins for it."""

import contextlib
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl
from triton.runtime.errors import InterpreterError
from triton.tools.tensor_descriptor import TensorDescriptor

from baton.kernels.gpu.backend import TritonKernels
from baton.kernels.gpu.device import MOST_MARKS, Device
from baton.kernels.gpu.interpreter import Interpreter
from baton.kernels.gpu.probe import has_code_for
from baton.kv_cache.layout import KVLayout
from baton.kv_cache.spec import attention_spec


class MockStream:
    def __init__(self):
        self.recorded = self.reached = 0
        self.events = weakref.WeakSet()

    def record_event(self):
        self.recorded += 1
        self.events.add(event := MockEvent(self, self.recorded))
        return event

    def synchronize(self):
        self.reached = self.recorded


class MockEvent:
    def __init__(self, stream, number):
        self.query = lambda: number <= stream.reached


@pytest.fixture
def stream():
    return MockStream()


@pytest.fixture
def card(monkeypatch, stream):
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: stream)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    for name in ("device", "Stream", "CUDAGraph", "empty_cache"):
        monkeypatch.setattr(torch.cuda, name, mock.MagicMock())
    monkeypatch.setattr(torch.cuda, "graph", lambda *_, **__: contextlib.nullcontext())
    return Device(torch.device("cuda", 0), "sm_90", "a mock")


def test_progress_follows_the_card_though_nothing_waits_for_it(card, stream):
    kernels, seen = TritonKernels(card, "bfloat16"), []
    for _ in range(4):
        card.mark()
    for stream.reached in (0, 1, 1, 3):
        seen.append(kernels.progress)
    assert seen == [0, 1, 1, 3] and len(stream.events) == 1
    card.wait()
    assert kernels.progress == 4 and not stream.events


def test_marks_that_nothing_reads_are_bounded(card, stream):
    for _ in range(3 * MOST_MARKS):
        card.mark()
    assert len(stream.events) == MOST_MARKS


def test_a_capture_holds_no_marks(card, stream, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    card.mark()
    assert not stream.recorded


def test_nothing_is_collected_during_a_capture(card):
    seen = []
    card.capture(lambda: seen.append(gc.isenabled()))
    with pytest.raises(ZeroDivisionError):
        card.capture(lambda: 1 / 0)
    assert seen == [False] and gc.isenabled()


def test_a_pool_fills_its_segment_also_after_a_sleep(card, monkeypatch):
    monkeypatch.setattr(card, "empty", lambda size, dtype: torch.empty(size, dtype=dtype))
    kernels = TritonKernels(card, "bfloat16")
    cache = kernels.allocate_cache(KVLayout((attention_spec(1, 16),), 16, "bfloat16"), 3)
    sizes = [cache.data.untyped_storage().nbytes()]
    for is_kept in (False, True):
        kernels.keep_cache(cache, is_kept)
        sizes.append(cache.data.untyped_storage().nbytes())
    assert len(cache.data) == 3 and sizes == [2 << 20, 0, 2 << 20]


def test_the_interpreters_capture_leaves_out_other_threads():
    device, done = Interpreter(), []
    with ThreadPoolExecutor(1) as other:
        replay = device.capture(lambda: other.submit(device.queue, lambda: done.append("copy")).result())
    assert done == ["copy"]
    replay()
    assert done == ["copy"]


@pytest.mark.parametrize(
    ("capability", "built", "runs"),
    [
        ((8, 9), ["sm_80", "sm_86", "sm_90"], True),
        ((12, 0), ["sm_80", "sm_90a", "sm_100"], False),
        ((12, 0), ["sm_90", "compute_90"], True),
        ((8, 0), ["sm_86", "compute_90"], False),
    ],
)
def test_a_card_needs_a_torch_that_has_code_for_it(capability, built, runs):
    assert has_code_for(capability, built) == runs


@triton.jit
def copy_tile(source, target):
    tl.store(target + 8 * tl.arange(0, 4)[:, None] + tl.arange(0, 8)[None, :], source.load([0, 0]))


def test_a_descriptor_is_read_only_within_its_tensor(device):
    if not isinstance(device, Interpreter):
        pytest.skip("a card checks no bounds")
    source, target = torch.rand(4, 8)[:3], torch.ones(4, 8)
    device.launch(copy_tile, (1,), TensorDescriptor.from_tensor(source, [4, 8]), target)
    assert torch.equal(target[:3], source) and not target[3].any()
    with pytest.raises(InterpreterError, match="out of bounds"):
        device.launch(copy_tile, (1,), TensorDescriptor(source, [4, 8], [8, 1], [4, 8]), target)
