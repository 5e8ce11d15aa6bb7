"""What a compiled kernel must satisfy on a card: it fits, keeps its order of arithmetic, and spills little."""

import re

from tests.kernels.gpu.compiled_cases import AGAIN

# Of one program, from CUDA's programming guide.
SHARED_BYTES = {80: 163 << 10, 86: 99 << 10, 89: 99 << 10, 90: 227 << 10, 100: 227 << 10, 120: 99 << 10}
_TENSOR_MEMORY_COLUMNS = 512
_WARP_MMA = "mma.sync.aligned.m16n8"
_FAMILIES = {90: "wgmma.mma_async.sync.aligned.m64", 100: "tcgen05.mma.cta_group::1"}
_ANY_FAMILY = r"mma\.sync\.aligned\.m\d+n\d+|wgmma\.mma_async\.sync\.aligned\.m\d+|tcgen05\.mma\.cta_group::\d"
# With no rounding mode, the assembler may fuse a product and a sum.
_UNSAFE = r"(add|sub|mul)(\.ftz)?\.f(32|64)|(atom|red)\.|.*tf32|div\.full"
_PRODUCTS = ("product", "persistent_product", "quantized_product", "fp8_product", "product_by_head", "shrink", "expand")
_MOST_SPILLED_BYTES = 256  # of a thread
_MOST_SPILLED_BY_HEAVY_ATTENTION = 640  # which widens 8-bit KV, adds a bias, or has heads of over 256


def faults_of(report):
    """Yields a sentence for each rule that the kernel breaks."""
    architecture, kernel = report["architecture"], report["kernel"]
    if report["label"] == AGAIN:
        yield "would compile while a request waits"
    if report["shared_bytes"] > SHARED_BYTES[architecture]:
        yield f"needs {report['shared_bytes']} bytes of shared memory, of {SHARED_BYTES[architecture]}"
    if report["tensor_memory_columns"] > _TENSOR_MEMORY_COLUMNS:
        yield f"needs {report['tensor_memory_columns']} columns of tensor memory"
    if report["scratch_bytes"]:
        yield "needs an allocator for its scratch memory"
    is_heavy = kernel == "attend" and (report["has_8_bit_kv"] or report["has_bias"] or report["shape"]["dim"] > 256)
    if report["spilled_bytes"] > (_MOST_SPILLED_BY_HEAVY_ATTENTION if is_heavy else _MOST_SPILLED_BYTES):
        yield f"spills {report['spilled_bytes']} bytes"
    has_tma = bool(_matching(report, r"cp\.async\.bulk\.tensor"))
    if has_tma != (kernel == "persistent_product") or (has_tma and architecture < 90):
        yield "uses TMA" if has_tma else "does not use TMA"
    yield from _faults_of_arithmetic(report)
    yield from _faults_of_tensor_cores(report)


def _matching(report, pattern):
    return {found[0] for name in report["instructions"] if (found := re.match(pattern, name))}


def _has_dots(report):
    return report["kernel"] in (*_PRODUCTS, "attend")


def _faults_of_arithmetic(report):
    if report["float_sum_terms"] not in ([], [2]):
        yield "has a sum whose order follows its layout"
    if unsafe := _matching(report, _UNSAFE) | _matching(report, r"(?!ex2\.).*approx.*"):
        yield f"uses {sorted(unsafe)}"
    # Before sm_90 there is no bf16 product, so an int8 code is scaled by an FMA that adds -0.
    has_fma = bool(_matching(report, r"fma\.(?!rn\.bf16)"))
    if has_fma != (_has_dots(report) and report["is_fp32"]):
        yield "fuses a product and a sum" if has_fma else "has an fp32 dot without FMAs"


def _faults_of_tensor_cores(report):
    """All of a kernel's tiles must use the same instructions, which this function names without regard to the tile."""
    kernel, used = report["kernel"], _matching(report, _ANY_FAMILY)
    has_few_lines = kernel in ("shrink", "expand") or report["is_latent"]
    family = _WARP_MMA if has_few_lines else _FAMILIES.get(report["architecture"], _WARP_MMA)
    if used != ({family} if _has_dots(report) and not report["is_fp32"] else set()):
        yield f"uses the tensor-core instructions {sorted(used)}"
    steps = _matching(report, r"(wg)?mma\S*aligned\.m\d+n\d+k\d+|tcgen05\.mma\S*kind::\w+")
    if not all(step.endswith(("k32", "f8f6f4") if kernel == "fp8_product" else ("k16", "::f16")) for step in steps):
        yield f"takes steps of another depth or type: {sorted(steps)}"
