"""Programs that the instruction-set tests run in processes of their own, since a process has one target."""

import json
import sys

import numba
import numpy as np

from baton.kernels.cpu import target


def emulate_dot(b, sums, left, right):
    """VDPBF16PS as Intel's manual gives it: the product of the high halves is added first."""
    from baton.kernels.cpu.vectors import FLOATS, INTS, emit_fma

    for half in (lambda words: b.and_(words, INTS(-65536)), lambda words: b.shl(words, INTS(16))):
        sums = emit_fma(b, b.bitcast(half(left), FLOATS), b.bitcast(half(right), FLOATS), sums)
    return sums


def run_with_tiles_of(name):
    """That target's tile shapes and operand layout, in this CPU's instructions."""
    shapes = getattr(target, name.upper())
    target.TARGET = target.InstructionSet(
        f"emulated-{name}", target.TARGET.family, shapes.accumulators, shapes.bf16_dot
    )
    from baton.kernels.cpu import matmul
    from tests.kernels.golden import fingerprint

    matmul.emit_bf16_dot = emulate_dot
    return fingerprint("bfloat16")


def compile_only():
    """The assembly of both entry points for NUMBA_CPU_NAME, which this CPU may be unable to run."""
    from baton.kernels.cpu import records
    from baton.kernels.cpu.forward import run_forward
    from baton.kernels.cpu.sampling import run_sampling
    from baton.kernels.cpu.vectors import DTYPE_TAGS

    numbers, tag = np.zeros(1, np.int64), DTYPE_TAGS["bfloat16"]
    operations, batch, draws = (np.zeros(1, kind) for kind in (records.OPERATION, records.BATCH, records.DRAW))
    calls = {
        run_forward: (0, 1, numbers, operations, batch, numbers, numbers, tag, tag),
        run_sampling: (0, 1, numbers, draws, 1, 1, numbers, np.zeros((1, 1), np.int64), np.zeros((1, 1), np.float32)),
    }
    assembly = ""
    for entry, args in calls.items():
        signature = tuple(map(numba.typeof, args))
        entry.compile(signature)
        assembly += entry.inspect_asm(signature)
    return {"target": target.TARGET.name, "assembly": assembly}


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
