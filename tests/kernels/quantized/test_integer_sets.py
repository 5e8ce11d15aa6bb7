"""Quantized products have one set of bits, whichever dot instruction sums them."""

import hashlib
import re
from functools import cache
from unittest import mock

import pytest
from llvmlite import binding

from baton.kernels.cpu import jit, matmul, target
from baton.kernels.cpu.backend import CpuKernels
from baton.kernels.cpu.ops import quantized_linear
from baton.kernels.cpu.quantized import amx, routines
from baton.kernels.interface import NUMERICS_VERSION
from tests.kernels.other_cpu import emulate_dot
from tests.kernels.quantized.emulated import MatrixUnit, PortableEmitter
from tests.kernels.test_instruction_sets import AVX2, AVX512
from tests.kernels.test_operations import program, rows
from tests.support.quantized_matrices import FORMATS, random_weight
from tests.support.tiny_model import noise

# A change here is a change to users' answers: raise NUMERICS_VERSION with it.
GOLDEN = {1: "1b5407dddecd5796"}
X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
# Each set's floats, triple and features, and an instruction that only it may use for 4 bits.
SETS = {
    "avx2": (target.AVX2, X86, AVX2, r"vpmaddubsw.*%ymm"),
    "avx_vnni": (target.AVX2, X86, f"{AVX2},+avxvnni", r"\{vex\}\s+vpdpbusd.*%ymm"),
    "avx512": (target.AVX512, X86, AVX512, r"vpmaddubsw.*%zmm"),
    "avx512_vnni": (target.AVX512_BF16, X86, f"{AVX512},+avx512vnni,+avx512bf16", r"vpdpbusd.*%zmm"),
    "amx": (target.AVX512, X86, f"{AVX512},+avx512vnni,+amx-tile,+amx-int8", r"tdpbssd"),
    "neon": (target.NEON, ARM, "+neon", r"sadalp"),
    "neon_dot": (target.NEON, ARM, "+neon,+dotprod", r"sdot"),
}
# Between them they take every branch that a set has a say in.
SOME_FORMATS = ["q8_0", "q4_k", "q6_k", "iq4_xs", "fp8"]


def integer_set(name):
    floats, _, features, _ = SETS[name]
    with mock.patch.object(target, "_may_use_amx", return_value=True):
        return target.integers_for(floats, set(features.replace("+", "").split(",")))


def fingerprint(names):
    """Hashes products of every tile height. Some rows and matrices hold the largest values, which could saturate."""
    digest, kernels, x = hashlib.sha256(), CpuKernels(1), noise(40, 288)
    x[0], x[1], x[2] = 1, -1, 0
    for form in map(FORMATS.get, names):
        for code in (None, 0, 126 if form.levels == "fp8" else (1 << form.bits) - 1):
            matrix = kernels.pack(random_weight(form, 70, 288, code=code))
            run = program(kernels, x, lambda ops, x, matrix=matrix: ops.linear(x, matrix))
            for count in [*range(1, 14), 40] if code is None else [3, 7]:
                product = rows(run, 0, count)
                assert product.isfinite().all()
                digest.update(product.numpy().tobytes())
        table = kernels.pack(random_weight(form, 40, 288))
        digest.update(rows(kernels.prepare(lambda ops, table=table: ops.embed(table), 40, 40), 0, 40).numpy().tobytes())
    return digest.hexdigest()[:16]


def test_this_cpu_gives_the_golden_bits():
    assert fingerprint(FORMATS) == GOLDEN[NUMERICS_VERSION]


@pytest.mark.slow
@pytest.mark.parametrize("name", SETS)
def test_each_set_gives_the_same_bits_on_emulated_instructions(name, tmp_path, monkeypatch):
    expected, unit = fingerprint(SOME_FORMATS), MatrixUnit()
    monkeypatch.setattr(quantized_linear, "INTEGERS", integer_set(name))
    monkeypatch.setattr(routines, "Emitter", PortableEmitter)
    monkeypatch.setattr(routines, "_engine", cache(routines._engine.__wrapped__))
    monkeypatch.setattr(jit, "CACHE_DIRECTORY", tmp_path)
    monkeypatch.setattr(amx, "emit_instruction", unit.emit_instruction)
    monkeypatch.setattr(matmul, "emit_bf16_dot", emulate_dot)
    assert fingerprint(SOME_FORMATS) == expected
    assert len(list(tmp_path.glob("quantized-*.o"))) == len(SOME_FORMATS)
    assert not unit.faults and unit.tiles is None and bool(unit.products) == (name == "amx")


@pytest.mark.slow
@pytest.mark.parametrize("name", SETS)
def test_each_set_compiles_to_its_own_instructions(name):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    (_, triple, features, instruction), integers = SETS[name], integer_set(name)
    machine = routines.target_machine(triple, "generic", features)
    modules = {
        each: binding.parse_assembly(str(routines.write_routines(FORMATS[each], integers))) for each in SOME_FORMATS
    }
    assembly = {each: machine.emit_assembly(module) for each, module in modules.items()}
    assert integers.name == name and re.search(instruction, assembly["q4_k"])
    # An estimate or a library function would differ from CPU to CPU.
    assert not re.search(r"vrcp|frecpe|\bcallq?\b|\bblr?\b", "".join(assembly.values()))
