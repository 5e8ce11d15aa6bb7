"""The instruction set that the kernels are compiled for. It picks tile shapes, and never changes a result."""

import ctypes
import platform
import sys
from dataclasses import dataclass

from numba.core.registry import cpu_target

from baton.errors import SetupError


@dataclass(frozen=True)
class InstructionSet:
    name: str
    family: str
    accumulators: int  # 16-lane sums that fit in registers beside their operands
    bf16_dot: bool = False


@dataclass(frozen=True)
class IntegerSet:
    """The instructions for quantized weights."""

    name: str
    lanes: int  # 32-bit lanes of a register
    has_byte_dot: bool
    tile_rows: int
    tile_panels: int
    has_bf16_dot: bool = False
    has_amx: bool = False


AVX2 = InstructionSet("avx2", "x86", accumulators=6)
AVX512 = InstructionSet("avx512", "x86", accumulators=24)
AVX512_BF16 = InstructionSet("avx512_bf16", "x86", accumulators=24, bf16_dot=True)
NEON = InstructionSet("neon", "arm", accumulators=6)

# Numba's own view of the CPU, so that NUMBA_CPU_NAME and NUMBA_CPU_FEATURES are honoured.
TRIPLE, CPU_NAME, CPU_FEATURES = cpu_target.target_context.codegen().magic_tuple()
_FEATURES = {feature[1:] for feature in CPU_FEATURES.split(",") if feature.startswith("+")}
_REQUEST_TILES = 158, 0x1023, 18  # arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA
_IS_AMD = CPU_NAME.startswith(("znver", "bdver"))


def _detect() -> InstructionSet:
    if TRIPLE.startswith(("aarch64", "arm64")):
        return NEON
    if not {"avx2", "fma", "f16c"} <= _FEATURES:
        raise SetupError(f"the CPU kernels need AVX2 or NEON, which this CPU ({platform.machine()} {CPU_NAME}) lacks")
    if "avx512f" not in _FEATURES:
        return AVX2
    # Intel's cores have the bf16 dot too, but Sapphire Rapids multiplies half as fast with it as with FMA.
    return AVX512_BF16 if "avx512bf16" in _FEATURES and _IS_AMD else AVX512


def _may_use_amx() -> bool:
    """Asks Linux to save the tile registers for this process. Without that, their first use would end it."""
    return sys.platform == "linux" and ctypes.CDLL(None).syscall(*map(ctypes.c_long, _REQUEST_TILES)) == 0


def integers_for(floats: InstructionSet, features: set[str]) -> IntegerSet:
    if floats.family == "arm":
        has_dot = "dotprod" in features
        return IntegerSet("neon_dot" if has_dot else "neon", 4, has_dot, tile_rows=6, tile_panels=1)
    if "avx512bw" not in features:
        has_dot = "avxvnni" in features
        return IntegerSet("avx_vnni" if has_dot else "avx2", 8, has_dot, tile_rows=6, tile_panels=1)
    has_dot = "avx512vnni" in features
    has_amx = has_dot and "amx-int8" in features and _may_use_amx()
    name = "amx" if has_amx else "avx512_vnni" if has_dot else "avx512"
    return IntegerSet(name, 16, has_dot, tile_rows=5, tile_panels=4, has_bf16_dot=floats.bf16_dot, has_amx=has_amx)


TARGET = _detect()
INTEGERS = integers_for(TARGET, _FEATURES)
IS_INTEL = TARGET.family == "x86" and not _IS_AMD
