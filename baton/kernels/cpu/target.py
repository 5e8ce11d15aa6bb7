"""The instruction set that the kernels are compiled for. It picks tile shapes, and never changes a result."""

import platform
from dataclasses import dataclass

from numba.core.registry import cpu_target

from baton.errors import SetupError


@dataclass(frozen=True)
class InstructionSet:
    name: str
    family: str
    accumulators: int  # 16-lane sums that fit in registers beside their operands
    bf16_dot: bool = False


AVX2 = InstructionSet("avx2", "x86", accumulators=6)
AVX512 = InstructionSet("avx512", "x86", accumulators=24)
AVX512_BF16 = InstructionSet("avx512_bf16", "x86", accumulators=24, bf16_dot=True)
NEON = InstructionSet("neon", "arm", accumulators=6)

# Numba's own view of the CPU, so that NUMBA_CPU_NAME and NUMBA_CPU_FEATURES are honoured.
TRIPLE, CPU_NAME, CPU_FEATURES = cpu_target.target_context.codegen().magic_tuple()
_IS_AMD = CPU_NAME.startswith(("znver", "bdver"))


def _detect() -> InstructionSet:
    if TRIPLE.startswith(("aarch64", "arm64")):
        return NEON
    features = {feature[1:] for feature in CPU_FEATURES.split(",") if feature.startswith("+")}
    if not {"avx2", "fma", "f16c"} <= features:
        raise SetupError(f"the CPU kernels need AVX2 or NEON, which this CPU ({platform.machine()} {CPU_NAME}) lacks")
    if "avx512f" not in features:
        return AVX2
    # Intel's cores have the bf16 dot too, but Sapphire Rapids multiplies half as fast with it as with FMA.
    return AVX512_BF16 if "avx512bf16" in features and _IS_AMD else AVX512


TARGET = _detect()
IS_INTEL = TARGET.family == "x86" and not _IS_AMD
