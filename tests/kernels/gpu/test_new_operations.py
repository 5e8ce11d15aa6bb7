"""A Triton operation that is added from outside the source is surveyed, checked at start-up and captured."""

import pytest
import torch
import triton
import triton.language as tl

from baton.errors import SetupError
from baton.kernels.gpu import launcher as triton_back_end
from baton.kernels.gpu.backend import TritonKernels
from baton.kernels.interface import Rotary, TokenSpan
from baton.kernels.reference import backend as reference
from baton.kv_cache.layout import KVLayout
from baton.kv_cache.spec import attention_spec
from tests.support.tiny_model import noise


@triton.jit
def multiply_row(source, target, factor, WIDTH: tl.constexpr):
    at = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    tl.store(target + at, tl.load(source + at) * factor)


@triton_back_end.OPERATIONS.register()
def scale(gpu, x, factor):
    source = gpu.settled(x)
    out = gpu.device.empty(1, *source.shape)
    gpu.device.launch(multiply_row, (len(source),), source, out, factor, source.shape[1])
    return triton_back_end.LazySum(out)


def define_the_reference():
    @reference.OPERATIONS.register()
    def scale(batch, x, factor):
        return x * abs(factor)  # so that a negative factor stands for a wrong kernel


define_the_reference()


def warmed_up(device, body):
    kernels, x = TritonKernels(device, "float32"), noise(8, 16)
    table, cache = kernels.pack(x), kernels.allocate_cache(KVLayout((attention_spec(1, 4),), 16, "float32"), 1)
    rotary = Rotary(kernels.place(torch.ones(8, 2)), kernels.place(torch.zeros(8, 2)))
    program = kernels.prepare(lambda ops: ops.rope_and_store(body(ops, ops.embed(table)), rotary, cache, 0), 8, 8)
    kernels.warm_up(program, cache, 0)
    return program, x[:, :8]


def test_a_new_operation_runs_in_a_graph(device):
    program, queries = warmed_up(device, lambda ops, x: ops.scale(x, factor=2.0))
    program.capture([1], pads=False)
    assert torch.equal(program([TokenSpan([3], 0, [0], 0)]).cpu(), 2 * queries[3:4]) and program.replays == 1


def test_a_new_operation_is_checked_against_its_reference(device):
    with pytest.raises(SetupError, match="scale disagrees with the reference"):
        warmed_up(device, lambda ops, x: ops.scale(x, -2.0))


def test_a_missing_operation_is_named_before_anything_is_launched(device):
    with pytest.raises(SetupError, match="the Triton kernels have no operation 'convolve'"):
        warmed_up(device, lambda ops, x: ops.convolve(x))
    assert device.launches == 0
