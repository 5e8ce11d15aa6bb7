"""Operations and matrix formats are added from outside the source, and one that a back end lacks is an error."""

import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

import baton.kernels
from baton.errors import SetupError
from baton.kernels.cpu import recorder as cpu
from baton.kernels.cpu.backend import CpuKernels
from baton.kernels.cpu.jit import kernel, source_digest
from baton.kernels.cpu.vectors import floats_at
from baton.kernels.interface import Matrix, TokenSpan
from baton.kernels.reference import backend as reference
from baton.kernels.reference.backend import ReferenceKernels
from tests.support.tiny_model import noise

X = noise(20, 5).bfloat16()
SPANS = [TokenSpan(list(range(20)), 0, [], 0)]


def prepared(kernels, body):
    table = kernels.pack(X)
    return kernels.prepare(lambda ops: body(ops, ops.embed(table)), 20, 20)


@cpu.OPERATIONS.register()
def shift(recorder, x, amount):
    return recorder.record(shift_task, x.resized(x.width), source=x, amount=amount)


@kernel
def shift_task(op, batch, task, _):
    for row in cpu.task_rows(task):
        source, target = floats_at(op.source) + row * op.source_stride, floats_at(op.target) + row * op.target_stride
        for i in range(op.source_width):
            target[i] = source[i] + op.amount


def test_a_new_operation_runs_among_the_others_in_one_compiled_call(monkeypatch):
    kernels = CpuKernels(2)
    run = prepared(kernels, lambda ops, x: ops.shift(ops.shift(x, 0.5), amount=2.0))
    assert torch.equal(run(SPANS), X.float() + 0.5 + 2.0)
    calls = []
    monkeypatch.setattr(kernels._threads, "run", lambda entry, stages, *_, **__: calls.append(stages))
    run(SPANS)
    assert calls == [3]


def test_an_operation_that_a_back_end_lacks_is_named():
    with pytest.raises(SetupError, match="the reference kernels have no operation 'shift'"):
        prepared(ReferenceKernels(), lambda ops, x: ops.shift(x, 1.0))(SPANS)


def test_a_name_cannot_be_registered_twice():
    def shift(recorder):
        pass

    with pytest.raises(ValueError, match="already have the operation"):
        cpu.OPERATIONS.register()(shift)


@pytest.mark.parametrize("code", [-1, 2])
def test_an_opcode_that_nothing_dispatches_is_an_error(monkeypatch, code):
    tables, assemble = [], cpu.ProgramRecorder.assemble

    def keep_tables(*args):
        program, output = assemble(*args)
        tables.extend(program)
        return program, output

    monkeypatch.setattr(cpu.ProgramRecorder, "assemble", keep_tables)
    run = prepared(CpuKernels(2), lambda ops, x: ops.shift(x, 0.5))
    tables[0]["code"][1] = code
    with pytest.raises(ValueError, match="an opcode that no kernel implements"):
        run(SPANS)


@dataclass(frozen=True, eq=False)
class Integers(Matrix):
    values: torch.Tensor


@reference.OPERATIONS.register(["int16"])
def pack(kernels, weight, bias, whole_outputs):
    return Integers("int16", weight.numel(), weight.nbytes, weight)


@reference.OPERATIONS.register(["int16"])
def linear(batch, x, weights):
    return x @ weights.values.float().T


def test_a_new_format_brings_its_own_kernels():
    kernels, weight = ReferenceKernels(), torch.arange(25, dtype=torch.int16).view(5, 5)
    new, dense = kernels.pack(weight), kernels.pack(torch.eye(5))
    mixed = prepared(kernels, lambda ops, x: ops.linear(ops.linear(x, dense), new))
    torch.testing.assert_close(mixed(SPANS), X.float() @ weight.float().T)
    with pytest.raises(SetupError, match="no operation 'activated_linear' for int16 weights"):
        prepared(kernels, lambda ops, x: ops.activated_linear(x, new, "relu"))(SPANS)
    with pytest.raises(SetupError, match="the CPU kernels have no operation 'pack' for int16 weights"):
        CpuKernels(1).pack(weight)


def test_the_disk_cache_is_keyed_by_every_compiled_source(tmp_path):
    copy = shutil.copytree(Path(baton.kernels.__file__).parent, tmp_path / "kernels")
    names = ["noise.py", "cpu/matmul.py", "cpu/ops/norms.py", "cpu/ops/new.py"]
    digests = {source_digest(copy)}
    for name in names:
        with (copy / name).open("a") as source:
            source.write("# edited\n")
        digests.add(source_digest(copy))
    assert len(digests) == 1 + len(names)
