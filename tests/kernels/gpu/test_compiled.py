"""What the interpreter cannot show, read from the code that the compiler makes for real cards."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.quantized_matrices import FORMATS

# Of one program. The first tile of each kernel must also fit sm_86 and sm_89, which have the least.
SHARED_BYTES = {80: 163 << 10, 90: 227 << 10, "least": 99 << 10}
# With no rounding mode, the assembler may fuse a product and a sum.
UNSAFE = r"(add|sub|mul)(\.ftz)?\.f(32|64)|(atom|red)\.|.*tf32|div\.full"
KERNELS = {
    *("look_up", "settle", "add_and_norm", "rotate_and_store", "product", "attend", "merge_splits", "copy_lines"),
    *("penalize", "apply_bitmask", "run_race", "choose", "write_logprobs"),
}
OF_EXPERTS = {"choose_experts", "list_slots", "add_slots"}
MORE_KERNELS = {"llama": set(), "phi3": set(), "gpt_oss": OF_EXPERTS, "glm": {*OF_EXPERTS, "norm_each_head"}}
MORE_KERNELS["gemma4"] = {"norm_each_head", "scale_columns", "gated"}
MORE_KERNELS["qwen3_5"] = {"run_recurrence", "store_lines", "norm_each_head", "gated"}
MORE_KERNELS["granite_hybrid"] = {*MORE_KERNELS["qwen3_5"], "scale_columns"}
MORE_KERNELS["deepseek"] = {"product_by_head", "rotate_and_store_latent", "scale_columns"}


@pytest.fixture(scope="module")
def compiled():
    """Asks one process for every case, since its imports take as long as a small case does."""

    def ask(*args):
        print(json.dumps(args), file=child.stdin, flush=True)
        reports = json.loads(child.stdout.readline())
        assert isinstance(reports, list), reports
        return reports

    command = [sys.executable, "-m", "tests.kernels.gpu.compiler"]
    env = {**os.environ, "TRITON_INTERPRET": "0", "TRITON_DEFAULT_FP_FUSION": "1"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=Path(__file__).parents[3], env=env, **pipes) as child:
        yield ask
        child.kill()


@pytest.mark.slow
@pytest.mark.parametrize("architecture", [80, 90])
def test_compiled_kernels_of_quantized_weights(compiled, architecture):
    reports = compiled(architecture)
    assert {report["kernel"] for report in reports} >= {"look_up_quantized", "reorder", "side_by_side", "gated"}
    assert {report["format"] for report in reports if "product" in report["kernel"]} == set(FORMATS)
    for report in reports:
        if report["is_fp32_product"] or report["kernel"] in OF_EXPERTS:  # the test below has those
            continue
        instructions, is_first = " ".join(report["instructions"]), report["label"] == "first"
        assert report["shared_bytes"] <= SHARED_BYTES["least" if is_first else architecture], report
        assert not re.search(rf"(^| )({UNSAFE}|fma\.rn\.f)", instructions) and not report["float_sum_terms"], report
        assert not (is_first and report["spilled_bytes"]), report
        if "product" in report["kernel"]:
            operand = "e4m3" if (report["format"], architecture) == ("fp8", 90) else "bf16"
            assert set(re.findall(r"mma\S+\.f32\.(\w+)\.", instructions)) == {operand}, report
            assert 16 in report["async_copy_bytes"], report


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "shape", "dtype", "tiles"),
    [
        (80, "llama", "bfloat16", "all"),
        (90, "llama", "bfloat16", "all"),
        (80, "gemma", "float16", "first"),
        (90, "awkward", "float32", "first"),
        (90, "gpt_oss", "bfloat16", "first"),
        (80, "glm", "bfloat16", "first"),
        (80, "gemma4", "bfloat16", "first"),
        (90, "qwen3_5", "bfloat16", "first"),
        (80, "granite_hybrid", "bfloat16", "first"),
        (90, "deepseek", "bfloat16", "first"),
        (90, "phi3", "float16", "first"),
        (90, "bert", "bfloat16", "first"),
        (80, "t5", "bfloat16", "first"),
        (80, "llama", "bfloat16 fp8", "first"),
        (80, "gpt_oss", "bfloat16 int8", "first"),  # its tiles of keys and values are square
        (90, "llama", "float16 int8", "first"),
        (90, "gemma4", "bfloat16 int8", "first"),
        (80, "deepseek", "bfloat16 int8", "first"),
        (90, "deepseek", "bfloat16 fp8", "first"),
        (90, "t5", "bfloat16 fp8", "first"),
    ],
)
def test_compiled_kernels(compiled, architecture, shape, dtype, tiles):
    dtype, *kv_dtype = dtype.split()
    reports = compiled(architecture, shape, dtype, tiles, *kv_dtype)
    kernels = {report["kernel"] for report in reports}
    if shape in ("bert", "t5"):
        assert kernels >= {"product", "attend", "rotate_and_store"}
    else:
        unused = {"rotate_and_store"} if shape == "deepseek" else set()
        assert kernels == KERNELS - unused | MORE_KERNELS.get(shape, {"norm_each_head"})
    for report in reports:
        kernel, label, instructions = report["kernel"], report["label"], report["instructions"]
        where = f"{kernel}, {label}"
        assert label != "compiled again", f"{kernel} would compile while a request waits"
        assert report["shared_bytes"] <= SHARED_BYTES["least" if label == "first" else architecture], where
        assert report["float_sum_terms"] in ([], [2]), f"{where} has a sum whose order follows its layout"

        def matching(pattern, instructions=instructions):
            return {found[0] for name in instructions if (found := re.match(pattern, name))}

        assert not matching(UNSAFE), where
        assert matching(r".*approx.*") <= {"ex2.approx.ftz.f32", "ex2.approx.f32"}, where
        has_dots = kernel in ("product", "product_by_head", "attend")
        is_fp32 = dtype == "float32" or report["is_fp32_product"]  # as a router's is
        # sm_80 has no bf16 product, so it scales an int8 code by an FMA that adds -0.
        assert bool(matching(r"fma\.(?!rn\.bf16)" if kv_dtype else r"fma\.")) == (has_dots and is_fp32), where
        family = {80: "mma.sync.aligned.m16n8k16", 90: "wgmma.mma_async.sync.aligned.m64"}
        family = family[80 if (shape, kernel) == ("deepseek", "attend") else architecture]  # few lines fit beside it
        used = matching(r"mma\.sync\.aligned\.\w+|wgmma\.mma_async\.sync\.aligned\.m\d+")
        assert used == ({family} if has_dots and not is_fp32 else set()), where
        if shape == "llama" and (kernel, label) != ("attend", "first"):  # what speed needs; that tile is the fallback
            assert report["spilled_bytes"] <= {80: 512, 90: 128}[architecture], where
            assert not has_dots or (16 in report["async_copy_bytes"] and report["copies_left_running"] > 0), where


@pytest.mark.slow
@pytest.mark.parametrize("architecture", [80, 90])
def test_compiled_kernels_of_adapters(compiled, architecture):
    reports = compiled(architecture, "lora")
    assert {report["kernel"] for report in reports} == {"shrink", "expand"}
    for report in reports:
        instructions = " ".join(report["instructions"])
        assert report["label"] == "first" and report["shared_bytes"] <= SHARED_BYTES["least"], report
        assert not re.search(rf"(^| )({UNSAFE}|fma\.rn\.f)", instructions) and not report["float_sum_terms"], report
        assert "mma.sync.aligned.m16n8k16" in instructions and not report["spilled_bytes"], report
        assert 16 in report["async_copy_bytes"], report


@pytest.mark.slow
@pytest.mark.parametrize(("architecture", "name"), [(80, "gemma3"), (90, "qwen3_5")])
def test_compiled_kernels_of_towers(compiled, architecture, name):
    reports = compiled(architecture, "tower", name)
    assert {report["kernel"] for report in reports} >= {"product", "attend", "rotate_and_store"}
    for report in reports:
        assert report["label"] == "first" and report["shared_bytes"] <= SHARED_BYTES[architecture], report
        assert not re.search(rf"(^| )({UNSAFE}|fma\.rn\.f)", " ".join(report["instructions"])), report
        assert report["float_sum_terms"] in ([], [2]), report
