"""What the interpreter cannot show, read from the code that the compiler makes for real cards.

These are a part of the cases. `python -m tests.kernels.gpu.compiler` compiles them all for every architecture.
"""

import functools
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.kernels.gpu.compiled_rules import SHARED_BYTES, faults_of
from tests.support.quantized_matrices import FORMATS

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[3]
_FORMATS = list(FORMATS)
CHOSEN = [
    (80, "decoder llama"),
    (90, "decoder llama"),
    (80, "decoder llama bfloat16 fp8"),
    (90, "decoder llama float16 int8"),
    (80, "decoder gpt_oss bfloat16 int8"),  # its tiles of keys and values are square
    (100, "decoder gpt_oss"),
    (86, "decoder gemma float16"),
    (89, "decoder gemma4 bfloat16 int8"),
    (100, "decoder qwen3_5"),
    (120, "decoder glm"),
    (120, "decoder granite_hybrid"),
    (90, "decoder deepseek"),
    (90, "decoder deepseek bfloat16 fp8"),
    (90, "decoder phi3 float16"),
    (89, "decoder awkward float32"),
    (90, "encoder bert"),
    (86, "encoder t5_3b fp8"),
    (80, "tower gemma3"),
    (90, "tower qwen3_5"),
    (86, "head eagle"),
    (89, "lora"),
    (100, "lora"),
    (80, "products parts"),
    (90, "products parts gated"),
    (100, "products gated"),
    (120, "products parts"),
    (86, "products experts"),
    (80, " ".join(["formats", *_FORMATS[::2]])),  # fp8 is among them, without its tensor cores
    (90, " ".join(["formats", *_FORMATS[1::2], "fp8"])),
    (86, "quantized q4_k fp8"),
    (89, "quantized fp8"),
    (90, "quantized q4_k"),
    (100, "quantized fp8"),
]


@pytest.fixture(scope="module")
def compiled():
    """Asks one process for every case, since its imports take as long as a small case does."""

    @functools.cache
    def ask(architecture, case):
        print(json.dumps([architecture, case]), file=child.stdin, flush=True)
        reports = json.loads(child.stdout.readline())
        assert reports and isinstance(reports, list), reports
        return reports

    command = [sys.executable, "-m", "tests.kernels.gpu.compiler", "--serve"]
    env = {**os.environ, "TRITON_INTERPRET": "0"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=ROOT, env=env, **pipes) as child:
        yield ask
        child.kill()


def named(reports, *kernels):
    chosen = [report for report in reports if report["kernel"] in kernels]
    assert chosen
    return chosen


@pytest.mark.parametrize(("architecture", "case"), CHOSEN)
def test_compiled_kernels_keep_the_rules(compiled, architecture, case):
    assert not [
        (each["kernel"], each["shape"], each["faults"]) for each in compiled(architecture, case) if each["faults"]
    ]


def test_the_chosen_cases_reach_every_kernel_and_architecture(compiled):
    source = "".join(path.read_text() for path in (ROOT / "baton/kernels/gpu").rglob("*.py"))
    launched = set(re.findall(r"device\.launch\(\s*(?:\w+\.)?(\w+),", source))
    assert {report["kernel"] for case in CHOSEN for report in compiled(*case)} == launched
    assert {architecture for architecture, _ in CHOSEN} == set(SHARED_BYTES)


@pytest.mark.parametrize("architecture", [80, 90])
def test_llamas_loads_are_wide_and_overlap_its_arithmetic(compiled, architecture):
    model, products = compiled(architecture, "decoder llama"), "products parts" + " gated" * (architecture == 90)
    tuned = [report for report in named(model, "attend") if report["label"] != "first"]  # that tile is the fallback
    for report in tuned + named(model + compiled(architecture, products), "product"):
        assert 16 in report["async_copy_bytes"] and report["copies_left_running"] > 0, report
    # The tallest tile's merged sums may wait in memory from one split to the next.
    assert not [report for report in tuned if report["shape"]["lines"] == 64 and report["spilled_bytes"] > 16]


def test_quantized_weights_and_adapters_are_loaded_wide(compiled):
    reports = [report for case in CHOSEN if case[1].startswith(("formats", "lora")) for report in compiled(*case)]
    for report in named(reports, "quantized_product", "fp8_product", "shrink", "expand"):
        assert 16 in report["async_copy_bytes"] and not report["spilled_bytes"], report


@pytest.mark.parametrize(("architecture", "case"), [case for case in CHOSEN if case[1].startswith("products")])
def test_the_cards_with_tma_get_the_persistent_product(compiled, architecture, case):
    assert ("persistent_product" in {report["kernel"] for report in compiled(architecture, case)}) == (
        architecture >= 90
    )


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        ({"shared_bytes": 228 << 10}, "shared memory"),
        ({"spilled_bytes": 1024}, "spills"),
        ({"architecture": 100}, "tensor-core instructions"),
        ({"kernel": "product"}, "uses TMA"),
        ({"instructions": ["mul.f32"]}, "mul.f32"),
    ],
)
def test_the_rules_notice_a_fault(compiled, change, fault):
    report = named(compiled(90, "products parts gated"), "persistent_product")[0]
    assert fault in " ".join(faults_of(report | change))
