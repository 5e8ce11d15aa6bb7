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
from baton.kv_cache.block_files import FORMAT_VERSION
from tests.kernels.golden import (
    GOLDEN,
    GOLDEN_FAMILIES,
    GOLDEN_FILES,
    GOLDEN_KV,
    GOLDEN_LORA,
    block_file_fingerprint,
    family_fingerprints,
    fingerprint,
    kv_fingerprints,
    lora_fingerprints,
)

AVX2 = "+avx,+avx2,+fma,+f16c"
AVX512 = f"{AVX2},+avx512f,+avx512vl,+avx512bw,+avx512dq"
CPUS = {
    "avx2": ("znver2", f"{AVX2},-sse4a"),  # AMD's cores have the more involved loop over panels
    "avx512": ("skylake-avx512", AVX512),
    "avx512_bf16": ("znver4", f"{AVX512},+avx512bf16,-sse4a"),  # so that Intel's cores can run it
}
on_x86 = pytest.mark.skipif(TARGET.family != "x86", reason="compiles for x86")


def run(*args, cache, cpu=None):
    env = {**os.environ, "BATON_CACHE_DIR": str(cache)}
    if cpu:
        env.update(NUMBA_CPU_NAME=cpu[0], NUMBA_CPU_FEATURES=cpu[1])
    command = [sys.executable, "-m", "tests.kernels.other_cpu", *args]
    done = subprocess.run(command, env=env, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def can_run(name):
    return set(re.findall(r"\+\w+", CPUS[name][1])) <= set(CPU_FEATURES.split(","))


@pytest.mark.parametrize("dtype", DTYPES)
def test_this_cpu_gives_the_golden_bits(dtype):
    assert fingerprint(dtype) == GOLDEN[NUMERICS_VERSION][dtype]


def test_a_blocks_file_has_the_golden_bytes():
    expected = GOLDEN_FILES[NUMERICS_VERSION, FORMAT_VERSION]
    assert {dtype: block_file_fingerprint(dtype) for dtype in expected} == expected


def test_this_cpu_gives_the_golden_bits_of_states_and_latents():
    assert family_fingerprints() == GOLDEN_FAMILIES[NUMERICS_VERSION]


def test_this_cpu_gives_the_golden_bits_with_quantized_kv():
    assert kv_fingerprints() == GOLDEN_KV[NUMERICS_VERSION]


def test_this_cpu_gives_the_golden_bits_with_an_adapter():
    assert lora_fingerprints() == GOLDEN_LORA[NUMERICS_VERSION]


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in CPUS if not can_run(name)])
def test_the_tiles_of_a_target_that_this_cpu_cannot_run_give_the_golden_bits(name, tmp_path):
    assert run("run_with_tiles_of", name, cache=tmp_path) == GOLDEN[NUMERICS_VERSION]["bfloat16"]


@on_x86
@pytest.mark.slow
@pytest.mark.parametrize("name", CPUS)
def test_each_x86_target_compiles_to_its_own_instructions_and_the_golden_bits(name, tmp_path):
    runs = can_run(name) and name != TARGET.name  # this CPU's own target is tested above
    compiled = run("compile_and_run", str(runs), cache=tmp_path, cpu=CPUS[name])
    assembly = compiled["assembly"]
    golden = GOLDEN[NUMERICS_VERSION] | GOLDEN_FAMILIES[NUMERICS_VERSION] | GOLDEN_KV[NUMERICS_VERSION]
    assert compiled["hashes"] == (golden | GOLDEN_LORA[NUMERICS_VERSION] if runs else None)
    assert compiled["target"] == name
    assert set(re.findall(r"vfmadd\d+ps.*%([yz]mm)", assembly)) == {"ymm" if name == "avx2" else "zmm"}
    assert bool(re.search(r"vdpbf16ps.*%zmm", assembly)) == (name == "avx512_bf16")
    # An estimate or a library function would differ from CPU to CPU.
    assert not re.search(r"vrcp|vrsqrt|\$(exp|log|pow|sin|cos|fma)f?\b", assembly)


@on_x86
@pytest.mark.parametrize(
    ("cpu", "features", "printed"),
    [
        ("znver4", f"{AVX512},+avx512bf16", "name='avx512_bf16'"),
        ("sapphirerapids", f"{AVX512},+avx512bf16", "name='avx512'"),  # only AMD's cores use the bf16 dot
        ("nehalem", "+sse4.2", "need AVX2 or NEON"),
    ],
)
def test_a_cpu_gets_its_target_or_is_refused_by_name(cpu, features, printed):
    env = {**os.environ, "NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": features}
    command = [sys.executable, "-c", "from baton.kernels.cpu.target import TARGET; print(TARGET)"]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert printed in done.stdout + done.stderr
