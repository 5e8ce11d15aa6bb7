"""Compiles the Triton kernels for cards that are not here, and prints each spill and each broken rule.

    python -m tests.kernels.gpu.compiler                       # every case for every architecture
    python -m tests.kernels.gpu.compiler -a 86 -c "head eagle" -k attend

Triton keeps what it compiles, so a second run takes only the kernels that changed.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
import traceback
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from baton.kernels.gpu.device import Device
from tests.kernels.gpu.compiled_cases import CASES, KINDS
from tests.kernels.gpu.compiled_rules import SHARED_BYTES, faults_of

_SHOWN = ("LINES", "DIM", "TILE_ROWS", "TILE_OUTPUTS", "WRITTEN", "TILE_INPUTS", "OUTPUTS", "WIDTH")


class Compiler(Device):
    """A device whose launches compile their kernels, and run nothing."""

    def __init__(self, architecture, only=()):
        super().__init__(torch.device("meta"), f"sm_{architecture}", "no card")
        self.target = GPUTarget("cuda", architecture, 32)
        self.backend = make_backend(self.target)
        self.reports = {}
        self.label = None
        self.only = set(only)  # the names of the kernels to compile, if not all

    def active(self):
        return contextlib.nullcontext()

    def _run(self, kernel, grid, args, options):
        """Specializes on the arguments just as a launch does."""
        assert grid[0] < 2**31 and all(size < 2**16 for size in grid[1:])
        if self.only and kernel.__name__ not in self.only:
            return
        bind = create_function_from_signature(kernel.signature, kernel.params, self.backend)
        bound, specialization, rest = bind(*args, **options)
        if (key := repr((kernel.__name__, specialization, options))) not in self.reports:
            parsed, *source = kernel._pack_args(self.backend, options, bound, specialization, rest)
            compiled = triton.compile(ASTSource(kernel, *source), self.target, parsed.__dict__)
            launch = {"architecture": self.target.arch, "kernel": kernel.__name__, "label": self.label}
            self.reports[key] = launch | describe_arguments(bound, options) | describe(compiled)


def describe_arguments(bound, options):
    x, is_attention = bound.get("x", bound.get("queries")), "VALUE_DIM" in bound
    shown = {name.lower(): bound[name] for name in _SHOWN if name in bound}
    shown |= {"warps": options["num_warps"], "stages": options["num_stages"]}
    if is_attention:
        shown |= {"kv": bound["KV"], "split": bound["stats"] is not None}
    if form := bound.get("FORM"):
        shown |= {"bits": form.bits, "levels": form.levels}
    return {
        "shape": shown,
        "is_fp32": isinstance(x, torch.Tensor) and x.dtype == torch.float32,
        "is_latent": is_attention and bound["VALUE_DIM"] < bound["DIM"],
        "has_bias": bound.get("bias") is not None,
        "has_8_bit_kv": is_attention and bound["scales"] is not None,
    }


def describe(compiled):
    ptx, ir = compiled.asm["ptx"], compiled.asm["ttgir"]
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
    reductions = re.findall(
        r'"tt\.reduce"\(.*?axis = (\d+).*?arith\.(\w+).*?\}\) : \(tensor<([\dx]+)x\w+', ir, re.DOTALL
    )
    return {
        "hash": compiled.hash,
        "shared_bytes": compiled.metadata.shared,
        "tensor_memory_columns": compiled.metadata.tmem_size or 0,
        "scratch_bytes": compiled.metadata.global_scratch_size,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled_bytes": int(re.search(r"STACK:(\d+)", usage)[1]),
        "instructions": sorted(set(re.findall(r"^\s*(?:@!?%\w+\s+)?([a-z]\w*\.[\w.:]+)", ptx, re.MULTILINE))),
        "async_copy_bytes": sorted({int(n, 0) for n in re.findall(r"cp\.async\.c[ag].*?\], (\w+)[,;]", ptx)}),
        "copies_left_running": max(map(int, re.findall(r"cp\.async\.wait_group\s+(\d+)", ptx)), default=0),
        "float_sum_terms": sorted({int(size.split("x")[int(axis)]) for axis, op, size in reductions if op == "addf"}),
    }


def compile_case(architecture, case, only=()):
    """Returns a report on each kernel that the case launches, or else a traceback."""
    device, (kind, *args) = Compiler(architecture, only), case.split()
    try:
        KINDS[kind](device, *args)
    except Exception:
        return traceback.format_exc()
    return [report | {"faults": list(faults_of(report))} for report in device.reports.values()]


def compile_matrix(architectures, cases, only, jobs):
    """Prints each case as it ends, and returns the number of faults."""
    pairs, kernels, faults = [(number, case) for case in cases for number in architectures], {}, 0
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
        results = pool.map(partial(compile_case, only=only), *zip(*pairs, strict=True))
        for (number, case), reports in zip(pairs, results, strict=True):
            if isinstance(reports, str):
                print(f"sm_{number} {case}: FAULT\n{reports}", flush=True)
                faults += 1
                continue
            most = max((report["shared_bytes"] for report in reports), default=0)
            print(f"sm_{number} {case}: {len(reports)} kernels, up to {most / 1024:.1f} KiB shared", flush=True)
            for report in reports:
                notes = [f"FAULT: {fault}" for fault in report["faults"]]
                notes += [f"{report['spilled_bytes']} bytes spilled"] if report["spilled_bytes"] else []
                if notes and (report["faults"] or report["hash"] not in kernels):
                    shape = " ".join(f"{name}={value}" for name, value in report["shape"].items())
                    print(f"    {report['kernel']} {shape}: {'; '.join(notes)}", flush=True)
                kernels[report["hash"]], faults = report["spilled_bytes"], faults + len(report["faults"])
    print(f"{len(kernels)} kernels compiled, {sum(map(bool, kernels.values()))} spill, {faults} faults")
    return faults


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("-a", "--architectures", nargs="+", type=int, choices=SHARED_BYTES, default=list(SHARED_BYTES))
    parser.add_argument("-c", "--cases", nargs="+", default=CASES, help=f"of: {'; '.join(CASES)}")
    parser.add_argument("-k", "--kernels", nargs="+", default=(), help="compile only those with these names")
    parser.add_argument("-j", "--jobs", type=int, help="processes; one for each core by default")
    parser.add_argument("--serve", action="store_true", help="answer each JSON line of [architecture, case] on stdin")
    args = parser.parse_args()
    if triton.knobs.runtime.interpret:
        parser.error("unset TRITON_INTERPRET: the interpreter compiles nothing")
    if unknown := [case for case in args.cases if case.partition(" ")[0] not in KINDS]:
        parser.error(f"{unknown[0]!r} is no case; each begins with one of {', '.join(KINDS)}")
    os.environ["TRITON_DEFAULT_FP_FUSION"] = "1"  # as in some releases, so that a launch has to turn it off
    if args.serve:
        for line in sys.stdin:
            print(json.dumps(compile_case(*json.loads(line))), flush=True)
    else:
        sys.exit(1 if compile_matrix(args.architectures, args.cases, args.kernels, args.jobs) else 0)


if __name__ == "__main__":
    main()
