"""One set of bits, whatever the vector width."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from baton.kernels.cpu.target import CPU_FEATURES, TARGET
from baton.kernels.interface import DTYPES, NUMERICS_VERSION
from tests.kernels.golden import GOLDEN, fingerprint

AVX2 = "+avx,+avx2,+fma,+f16c"
AVX512 = f"{AVX2},+avx512f,+avx512vl,+avx512bw,+avx512dq"
CPUS = {
    "avx2": ("haswell", AVX2),
    "avx512": ("skylake-avx512", AVX512),
    "avx512_bf16": ("znver4", f"{AVX512},+avx512bf16,-sse4a"),  # so that Intel's cores can run it
}
on_x86 = pytest.mark.skipif(TARGET.family != "x86", reason="compiles for x86")


def run(module, *args, cache, cpu=None, check=True):
    env = {**os.environ, "BATON_CACHE_DIR": str(cache)}
    if cpu:
        env.update(NUMBA_CPU_NAME=cpu[0], NUMBA_CPU_FEATURES=cpu[1])
    command = [sys.executable, "-m", f"tests.kernels.{module}", *args]
    done = subprocess.run(command, env=env, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    if not check:
        return done.stderr
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize("dtype", DTYPES)
def test_this_cpu_gives_the_golden_bits(dtype):
    assert fingerprint(dtype) == GOLDEN[NUMERICS_VERSION][dtype]


@on_x86
@pytest.mark.slow
@pytest.mark.parametrize("name", CPUS)
def test_other_x86_cpus_give_the_golden_bits(name, tmp_path):
    if not set(re.findall(r"\+\w+", CPUS[name][1])) <= set(CPU_FEATURES.split(",")):
        pytest.skip(f"this CPU cannot run {name}")
    assert run("golden", *DTYPES, cache=tmp_path, cpu=CPUS[name]) == GOLDEN[NUMERICS_VERSION]


@pytest.mark.slow
@pytest.mark.parametrize("name", CPUS)
def test_each_targets_tiles_give_the_golden_bits(name, tmp_path):
    assert run("other_cpu", "run_with_tiles_of", name, cache=tmp_path) == GOLDEN[NUMERICS_VERSION]["bfloat16"]


@on_x86
@pytest.mark.slow
@pytest.mark.parametrize("name", CPUS)
def test_each_x86_target_compiles_to_its_own_instructions(name, tmp_path):
    compiled = run("other_cpu", "compile_only", cache=tmp_path, cpu=CPUS[name])
    assembly = compiled["assembly"]
    assert compiled["target"] == name
    assert set(re.findall(r"vfmadd\d+ps.*%([yz]mm)", assembly)) == {"ymm" if name == "avx2" else "zmm"}
    assert bool(re.search(r"vdpbf16ps.*%zmm", assembly)) == (name == "avx512_bf16")
    # An estimate or a library function would differ from CPU to CPU.
    assert not re.search(r"vrcp|vrsqrt|\$(exp|log|pow|sin|cos|fma)f?\b", assembly)


@on_x86
@pytest.mark.parametrize(("cpu", "target"), [("znver4", "avx512_bf16"), ("sapphirerapids", "avx512")])
def test_only_amds_cores_use_the_bf16_dot(cpu, target):
    env = {**os.environ, "NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": f"{AVX512},+avx512bf16"}
    code = "from baton.kernels.cpu.target import TARGET; print(TARGET.name, end='')"
    assert subprocess.check_output([sys.executable, "-c", code], env=env, text=True) == target


@on_x86
@pytest.mark.slow
def test_a_cpu_without_avx2_is_refused_by_name(tmp_path):
    assert "need AVX2 or NEON" in run("golden", "float32", cache=tmp_path, cpu=("nehalem", "+sse4.2"), check=False)
