"""Programs that the instruction-set tests run in processes of their own, since a process has one target."""

import json
import sys
from unittest import mock

import numba
import numpy as np
import torch

from baton.kernels.cpu import target
from baton.kernels.interface import DTYPES


def emulate_dot(b, sums, left, right):
    """VDPBF16PS as Intel's manual gives it: the product of the high halves is added first."""
    from baton.kernels.cpu.vectors import FLOATS, INTS, emit_fma

    for half in (lambda words: b.and_(words, INTS(-65536)), lambda words: b.shl(words, INTS(16))):
        sums = emit_fma(b, b.bitcast(half(left), FLOATS), b.bitcast(half(right), FLOATS), sums)
    return sums


def run_with_tiles_of(name):
    """Returns the bf16 hash under a target's tile shapes and operand layout, in this CPU's instructions."""
    shapes = getattr(target, name.upper())
    target.TARGET = target.InstructionSet(
        f"emulated-{name}", target.TARGET.family, shapes.accumulators, shapes.bf16_dot
    )
    from baton.kernels.cpu import matmul
    from tests.kernels.golden import fingerprint

    matmul.emit_bf16_dot = emulate_dot
    return fingerprint("bfloat16")


def compile_and_run(can_run):
    """Returns the assembly of every kernel for bf16 and, if this CPU can run that, every golden hash."""
    from baton.kernels.cpu import jit
    from baton.kernels.cpu.backend import CpuKernels
    from tests.kernels.golden import family_fingerprints, fingerprint, kv_fingerprints, lora_fingerprints

    compiled, callback, assembly = {}, jit.callback, []

    def keep(*key):
        compiled[key] = callback(*key)
        return compiled[key]

    def only_compile(self, entry, *args):
        if not entry.overloads:
            signature = tuple(map(numba.typeof, (0, 1, np.zeros(1, np.int64), *args)))
            entry.compile(signature)
            assembly.append(entry.inspect_asm(signature))

    with (
        mock.patch.object(jit, "callback", keep),
        mock.patch.object(CpuKernels, "_load", only_compile),
        mock.patch("baton.kernels.cpu.threads.ThreadPool.run"),
    ):
        fingerprint("bfloat16")
        family_fingerprints()
        kv_fingerprints()
        lora_fingerprints()
        kernels, ones = CpuKernels(1), torch.ones(1, 16)
        table = kernels.pack(ones.bfloat16())

        def other_norms(ops):
            return ops.layer_norm(ops.norm_heads(ops.embed(table), ones, 1e-5), ones[0], ones[0], 1e-5)

        kernels.prepare(other_norms, 1, 1)([])
    assembly += [each._library.get_asm_str() for each in compiled.values()]
    hashes = None
    if can_run == "True":
        hashes = {dtype: fingerprint(dtype) for dtype in DTYPES} | family_fingerprints() | kv_fingerprints()
        hashes |= lora_fingerprints()
    return {"target": target.TARGET.name, "assembly": "".join(assembly), "hashes": hashes}


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
