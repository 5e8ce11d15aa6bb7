"""As a program: compiles what a model launches, for a card that is not here, and prints what came of each kernel.

Each line of its input is a JSON list of `compile_case`'s arguments, and gets a line of reports, or a traceback.
The model's tensors have no memory, so a step that read anything back from the card would fail.
"""

import contextlib
import copy
import json
import re
import subprocess
import sys
import tempfile
import traceback
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from baton.gpu_check.engines import LLAMA_8B, RandomWeights, load, settings_for
from baton.kernels.gpu import attention, draws, matmul
from baton.kernels.gpu.backend import TritonKernels
from baton.kernels.gpu.device import Device
from baton.kernels.interface import Penalties, SampleSpec, TokenSpan
from baton.kernels.joined import JoinedMatrix
from baton.kv_cache.span_state import trial_state
from baton.models.config import read_model_config
from baton.runner.image_encoder import ImageEncoder
from baton.runner.settings import LoraSettings
from baton.runner.spans import split_sources
from benchmarks.state_models import GRANITE_H_350M, LATENT_LAYERS, QWEN_0_8B
from tests.kernels.expert_cases import mixture
from tests.support.encoder_shapes import TINY_SCORER, TINY_T5
from tests.support.families import keys_of
from tests.support.quantized_matrices import FORMATS, random_weight
from tests.support.tiny_model import CONFIG, FAMILIES
from tests.support.vision_models import MODELS

_GEMMA_12B = {"hidden_size": 3840, "intermediate_size": 15360, "head_dim": 256, "sliding_window": 1024}
_GPT_OSS_20B = {"hidden_size": 2880, "intermediate_size": 2880, "head_dim": 64, "num_attention_heads": 64}
_GPT_OSS_20B |= {"num_key_value_heads": 8, "num_local_experts": 32, "num_experts_per_tok": 4}
_GLM = {"n_routed_experts": 160, "num_experts_per_tok": 8, "moe_intermediate_size": 1408}
_GEMMA_4 = {"hidden_size": 2560, "intermediate_size": 10240, "head_dim": 256, "global_head_dim": 512}
SHAPES = {
    "llama": {**LLAMA_8B, "num_hidden_layers": 2},
    "gemma": {**LLAMA_8B, **FAMILIES["gemma3"], **_GEMMA_12B, "num_attention_heads": 16, "attention_bias": True},
    "awkward": {**CONFIG, **FAMILIES["qwen3"], "attention_bias": True},
    "gpt_oss": {**keys_of("gpt_oss"), **_GPT_OSS_20B},
    "glm": {**keys_of("glm4_moe"), **_GLM, "hidden_size": 4096, "intermediate_size": 10944, "head_dim": 128},
    "gemma4": {**keys_of("gemma4"), **_GEMMA_4, "hidden_size_per_layer_input": 256},
    "qwen3_5": QWEN_0_8B | {"num_hidden_layers": 4},
    "granite_hybrid": GRANITE_H_350M | {"num_hidden_layers": 2, "layer_types": ["mamba", "attention"]},
    "deepseek": LATENT_LAYERS | {"num_hidden_layers": 2, "q_lora_rank": 1536, "num_attention_heads": 128},
    "phi3": keys_of("phi3"),
    "bert": {**TINY_SCORER, "hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12},
    "t5": {**TINY_T5, "d_model": 512, "d_ff": 2048, "d_kv": 64, "num_heads": 8},
}


class Compiler(Device):
    def __init__(self, architecture):
        super().__init__(torch.device("meta"), f"sm_{architecture}", "no card")
        self.target = GPUTarget("cuda", architecture, 32)
        self.backend = make_backend(self.target)
        self.reports = {}
        self.label = None

    def active(self):
        return contextlib.nullcontext()

    def _run(self, kernel, grid, args, options):
        """Specializes on the arguments just as a launch does."""
        assert grid[0] < 2**31 and all(size < 2**16 for size in grid[1:])
        bind = create_function_from_signature(kernel.signature, kernel.params, self.backend)
        bound, specialization, rest = bind(*args, **options)
        if (key := repr((kernel.__name__, specialization, options))) not in self.reports:
            parsed, *source = kernel._pack_args(self.backend, options, bound, specialization, rest)
            compiled = triton.compile(ASTSource(kernel, *source), self.target, parsed.__dict__)
            self.reports[key] = {"kernel": kernel.__name__, "label": self.label, **describe(compiled)}
            self.reports[key]["is_fp32_product"] = kernel is matmul.product and args[0].dtype == torch.float32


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
        "shared_bytes": compiled.metadata.shared,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled_bytes": int(re.search(r"STACK:(\d+)", usage)[1]),
        "instructions": sorted(set(re.findall(r"^\s*(?:@!?%\w+\s+)?([a-z]\w*\.[\w.:]+)", ptx, re.MULTILINE))),
        "async_copy_bytes": sorted({int(n, 0) for n in re.findall(r"cp\.async\.c[ag].*?\], (\w+)[,;]", ptx)}),
        "copies_left_running": max(map(int, re.findall(r"cp\.async\.wait_group\s+(\d+)", ptx)), default=0),
        "float_sum_terms": sorted({int(size.split("x")[int(axis)]) for axis, op, size in reductions if op == "addf"}),
    }


def compile_model(architecture, shape, dtype, tiles, kv_dtype=None):
    """`tiles` is "first" or "all"."""
    device = Compiler(architecture)
    kernels = TritonKernels(device, dtype)
    with tempfile.TemporaryDirectory() as folder:
        limits = {"num_blocks": 40000, "max_seq_len": 1024, "max_batch_size": 64, "max_num_tokens": 1024}
        settings = settings_for(Path(folder), SHAPES[shape], dtype, **limits)
        executor = load(replace(settings, kv_dtype=kv_dtype or dtype), kernels, device.place)
    if executor.runner.config.kind != "decoder":
        return compile_encoder(executor.runner, device)
    program, blocks, vocab_size = executor.forward, range(32 * executor.layout.groups), executor.vocab_size
    products = matmul.tiles_for(program.dtype)
    shapes = attention.tiles_for(executor.layout)

    def step(spans):
        for span in spans:
            span.state = trial_state(executor.layout, len(blocks), span.start + len(span.tokens))
        logits = program(spans)
        copies, ids = kernels.copy_rows(logits, [0]), np.arange(3)
        kernels.penalize(copies, {0: Penalties(ids, 2, ids, ids, 1, ids, ids)})
        draws.start_sampling(device, logits, [SampleSpec(0, 1.0, logprobs=len(spans))] * len(spans), vocab_size)
        kernels.copy_lines(executor.cache.data, range(len(spans)), executor.cache.data, [39999] * len(spans))

    program.tiles.dropped = {*products[1:], *shapes[1:]}
    device.label = "first"
    step([TokenSpan([1] * 100, 0, blocks, 1)])
    program.tiles.dropped = {*products[1:], *(shapes[2:] if tiles == "first" else ())}
    device.label = "other"
    step([TokenSpan([1], 500, blocks, 1), TokenSpan([1] * 99, 0, blocks, 1), TokenSpan([1] * 300, 0, blocks, 1)])
    device.label = "compiled again"
    for lengths in ([1], [16], [1] * 17, [3, 1, 40], [1, 1, 1023 - 1]):
        step([TokenSpan([1] * length, 0, blocks, 1) for length in lengths])
    device.label = "other"
    for tile in products[1:] if tiles == "all" else ():
        for matrix, activation, _ in list(program.survey.products.values())[1:3]:  # one in parts, and the gated one
            device.label = str(tile)
            matmul.multiply(
                device, device.empty(7, matrix.weight.shape[1], dtype=program.dtype), matrix, activation, tile
            )
    return list(device.reports.values())


def compile_quantized(architecture):
    """Compiles each format's kernels at an 8B model's width, and every tile for the commonest of each kind."""
    device, reports = Compiler(architecture), []
    device.has_fp8, kernels = architecture >= 89, TritonKernels(device, "bfloat16")
    for name, form in FORMATS.items():
        weight = random_weight(form, 256, 4096, order=torch.arange(4096).int() if name == "awq" else None)
        table, matrix = kernels.pack(random_weight(form, 256, 4096)), kernels.pack(weight)
        joined = JoinedMatrix.of([matrix, matrix])

        def forward(ops, table=table, joined=joined):
            return ops.linear(x := ops.embed(table), joined), ops.activated_linear(x, joined, "silu")

        program, products = (
            kernels.prepare(lambda ops, forward=forward: forward(ops)[1], 64, 64),
            matmul.tiles_for(torch.bfloat16),
        )
        for tile in products if name in ("q4_k", "fp8") else products[:1]:
            program.tiles.dropped, device.label = set(products) - {tile}, "first" if tile == products[0] else str(tile)
            program([TokenSpan([1] * 7, 0, [], 0)])
        if name in ("mxfp4", "awq", "fp8"):
            device.label, body = "experts", mixture(kernels, name, hidden=4096, inner=1024)
            kernels.prepare(lambda ops, body=body, table=table: body(ops, ops.embed(table)), 64, 64)(
                [TokenSpan([1] * 7, 0, [], 0)]
            )
        reports += [{**report, "format": name} for report in list(device.reports.values())[len(reports) :]]
    return reports


def compile_lora(architecture):
    """Compiles an 8B model's pass with adapters, for a prompt and then for other batches."""
    device = Compiler(architecture)
    with tempfile.TemporaryDirectory() as folder:
        limits = {"num_blocks": 400, "max_seq_len": 1024, "max_batch_size": 64, "max_num_tokens": 1024}
        settings = replace(settings_for(Path(folder), SHAPES["llama"], "bfloat16", **limits), lora=LoraSettings())
        program = load(settings, TritonKernels(device, "bfloat16"), device.place).forward
    for device.label, lengths in ("first", [100]), ("compiled again", [1] * 17), ("compiled again", [3, 1, 40]):
        program([TokenSpan([1] * n, 0, range(32), 1, adapter_slot=1 + at % 3) for at, n in enumerate(lengths)])
    return [report for report in device.reports.values() if report["kernel"] in ("shrink", "expand")]


def compile_tower(architecture, name):
    """Compiles a tower of the published width, whose heads have 72 columns: first as a worker starts, then on crops."""
    device, spec = Compiler(architecture), MODELS[name]
    kernels, keys = TritonKernels(device, "bfloat16"), copy.deepcopy(spec["keys"])
    keys["vision_config"] |= {
        "hidden_size": 1152,
        "intermediate_size": 4304,
        "num_attention_heads": 16,
        "num_heads": 16,
    }
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "preprocessor_config.json").write_text(json.dumps(spec["processor"][1]))
        settings_for(Path(folder), keys | {"architectures": [spec["architecture"]]}, "bfloat16")
        config = read_model_config(Path(folder))
    encoder = ImageEncoder(config, config.vision, kernels, "bfloat16", 4096)
    for forward in encoder.load(RandomWeights("bfloat16", torch.device("cpu"))).passes:
        forward.tiles.dropped = set(matmul.tiles_for(torch.bfloat16)[1:])
        encoder._inputs.tensors = [torch.empty(1)] * 2
        for device.label, count in ("first", 4), ("first", 144), ("compiled again", 20), ("compiled again", 132):
            if count <= forward.max_tokens:
                forward([TokenSpan([0] * count, 0, range(5), 0, source=144)])
    return list(device.reports.values())


def run(runner, spans):
    sources, spans = split_sources(spans) if runner.encoder else ([], spans)
    runner.encode(sources)
    runner.run_pass(spans, None)


def compile_encoder(runner, device):
    is_t5 = runner.config.kind == "encoder-decoder"
    products, shapes = matmul.tiles_for(runner.forward.dtype), attention.tiles_for(runner.cache.layout)
    for device.label, lengths in (("first", [100]), ("other", [1, 99, 300]), ("compiled again", [17, 3, 1, 40])):
        for program in [runner.forward, *(each for each, _ in (runner.encoder.passes if is_t5 else ()))]:
            program.tiles.dropped = {*products[1:], *shapes[1 if device.label == "first" else 2 :]}
        run(runner, [TokenSpan([1] * (length + is_t5), 0, range(32), 1, source=length) for length in lengths])
        if is_t5:
            run(runner, [TokenSpan([1], 2 * length, range(32), 1, source=length) for length in lengths])
    return list(device.reports.values())


def compile_case(architecture, *args):
    if args == ("lora",):
        return compile_lora(architecture)
    if args[:1] == ("tower",):
        return compile_tower(architecture, args[1])
    return (compile_model if args else compile_quantized)(architecture, *args)


if __name__ == "__main__":
    for line in sys.stdin:
        try:
            print(json.dumps(compile_case(*json.loads(line))), flush=True)
        except Exception:
            print(json.dumps(traceback.format_exc()), flush=True)
