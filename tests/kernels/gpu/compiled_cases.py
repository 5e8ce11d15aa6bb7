"""What is compiled for cards that are not here: each case launches some kernels at a published model's shapes.

A case labels its launches. A kernel that is compiled under `AGAIN` would compile while a request waits.
The tensors have no memory, so a step that read anything back from the card would fail.
"""

import copy
import json
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from baton.gpu_check.engines import LLAMA_8B, RandomWeights, load, settings_for
from baton.kernels.gpu import draws, matmul, tiles
from baton.kernels.gpu.backend import TritonKernels
from baton.kernels.interface import Penalties, SampleSpec, TokenSpan
from baton.kernels.joined import JoinedMatrix
from baton.kv_cache.layout import KVLayout
from baton.kv_cache.span_state import trial_state
from baton.models.config import read_model_config
from baton.models.heads.config import EagleConfig, read_mtp_config
from baton.models.heads.eagle import EagleHead
from baton.models.heads.mtp import MtpHead
from baton.models.layers.rotary import shared_rotaries
from baton.models.weights.loader import Loader
from baton.runner.image_encoder import ImageEncoder
from baton.runner.settings import LoraSettings
from baton.runner.spans import split_sources
from benchmarks.state_models import GRANITE_H_350M, LATENT_LAYERS, QWEN_0_8B
from tests.kernels.expert_cases import CLAMPED, mixture
from tests.support.encoder_shapes import TINY_SCORER, TINY_T5
from tests.support.families import keys_of
from tests.support.quantized_matrices import FORMATS, random_weight
from tests.support.tiny_model import CONFIG, FAMILIES
from tests.support.vision_models import MODELS

AGAIN = "compiled again"
_QWEN3_32B = {"hidden_size": 5120, "intermediate_size": 25600, "num_attention_heads": 64, "vocab_size": 151936}
_GEMMA_12B = {"hidden_size": 3840, "intermediate_size": 15360, "head_dim": 256, "sliding_window": 1024}
_GPT_OSS_20B = {"hidden_size": 2880, "intermediate_size": 2880, "head_dim": 64, "num_attention_heads": 64}
_GPT_OSS_20B |= {"num_key_value_heads": 8, "num_local_experts": 32, "num_experts_per_tok": 4}
_GLM = {"n_routed_experts": 160, "num_experts_per_tok": 8, "moe_intermediate_size": 1408}
_GEMMA_4 = {"hidden_size": 2560, "intermediate_size": 10240, "head_dim": 256, "global_head_dim": 512}
SHAPES = {
    "llama": {**LLAMA_8B, "num_hidden_layers": 2},
    "qwen3": {**LLAMA_8B, **FAMILIES["qwen3"], **_QWEN3_32B, "num_hidden_layers": 2, "head_dim": 128},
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
    "t5_3b": {**TINY_T5, "d_model": 1024, "d_ff": 16384, "d_kv": 128, "num_heads": 32},
}
_LIMITS = {"num_blocks": 40000, "max_seq_len": 1024, "max_batch_size": 64, "max_num_tokens": 1024}
_TILES = matmul.tiles_for(torch.bfloat16)


def _loaded(device, shape, dtype="bfloat16", **changes):
    with tempfile.TemporaryDirectory() as folder:
        settings = settings_for(Path(folder), SHAPES[shape], dtype, **_LIMITS)
        return load(replace(settings, **changes), TritonKernels(device, dtype), device.place)


def _config_of(keys):
    with tempfile.TemporaryDirectory() as folder:
        settings_for(Path(folder), keys, "bfloat16")
        return read_model_config(Path(folder))


def _keep_first_product(program):
    """The cases `products` and `quantized` have the other tiles."""
    program.tiles.dropped = set(matmul.tiles_for(program.dtype)[1:])


def _each_attention_tile(device, program, layout, run):
    """Calls `run(lengths)` so that it reaches every tile of attention, and then with other batches."""
    _keep_first_product(program)
    _, *others = program.tiles.of_attention(layout)
    program.tiles.dropped |= set(others)
    device.label = "first"
    run([100])
    program.tiles.dropped -= set(others)
    device.label = "other"
    run([1, 99, 300])
    device.label = AGAIN
    for lengths in ([1], [16], [1] * 17, [3, 1, 40], [1, 1, 500]):
        run(lengths)


def decoder(device, shape, dtype="bfloat16", kv_dtype=None):
    executor = _loaded(device, shape, dtype, kv_dtype=kv_dtype or dtype)
    kernels, layout, pool = executor.kernels, executor.layout, executor.cache.data
    blocks, ids = range(32 * layout.groups), np.arange(3)

    def step(lengths):
        spans = [TokenSpan([1] * n, 500 * (n == 1), blocks, 1) for n in lengths]
        for span in spans:
            span.state = trial_state(layout, len(blocks), span.start + len(span.tokens))
        logits = executor.forward(spans)
        kernels.penalize(kernels.copy_rows(logits, [0]), {0: Penalties(ids, 2, ids, ids, 1, ids, ids)})
        specs = [SampleSpec(0, 1.0, logprobs=len(spans))] * len(spans)
        draws.start_sampling(device, logits, specs, executor.vocab_size)
        kernels.copy_lines(pool, range(len(spans)), pool, [39999] * len(spans))

    _each_attention_tile(device, executor.forward, layout, step)


def encoder(device, shape, kv_dtype="bfloat16"):
    runner = _loaded(device, shape, kv_dtype=kv_dtype).runner
    is_t5 = runner.config.kind == "encoder-decoder"
    for program, _ in runner.encoder.passes if is_t5 else ():
        program.tiles = runner.forward.tiles

    def run(spans):
        sources, spans = split_sources(spans) if runner.encoder else ([], spans)
        runner.encode(sources)
        runner.run_pass(spans, None)

    def step(lengths):
        run([TokenSpan([1] * (length + is_t5), 0, range(32), 1, source=length) for length in lengths])
        if is_t5:
            run([TokenSpan([1] * length, length + 1, range(32), 1, source=length) for length in lengths])

    _each_attention_tile(device, runner.forward, runner.cache.layout, step)


def tower(device, name):
    """A tower of the published width, whose heads have 72 columns: first as a worker starts, then on crops."""
    spec, keys = MODELS[name], copy.deepcopy(MODELS[name]["keys"])
    keys["vision_config"] |= {"hidden_size": 1152, "intermediate_size": 4304}
    keys["vision_config"] |= dict.fromkeys(["num_attention_heads", "num_heads"], 16)
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "preprocessor_config.json").write_text(json.dumps(spec["processor"][1]))
        settings_for(Path(folder), keys | {"architectures": [spec["architecture"]]}, "bfloat16")
        config = read_model_config(Path(folder))
    images = ImageEncoder(config, config.vision, TritonKernels(device, "bfloat16"), "bfloat16", 4096)
    for forward in images.load(RandomWeights("bfloat16", torch.device("cpu"))).passes:
        _keep_first_product(forward)
        images._inputs.tensors = [torch.empty(1)] * 2
        for device.label, count in ("first", 4), ("first", 144), ("other", 300), (AGAIN, 20), (AGAIN, 132):
            if count <= forward.max_tokens:
                forward([TokenSpan([0] * count, 0, range(10), 0, source=max(count, 144))])


def lora(device):
    program = _loaded(device, "llama", lora=LoraSettings()).forward
    device.only = device.only or {"shrink", "expand"}  # the others are Llama's
    for device.label, lengths in ("first", [100]), (AGAIN, [1] * 17), (AGAIN, [3, 1, 40]):
        program([TokenSpan([1] * n, 0, range(32), 1, adapter_slot=1 + at % 3) for at, n in enumerate(lengths)])


class _HeadWeights(RandomWeights):
    tensors = ()

    def has_module(self, module):
        return module == "mtp.fc"

    def read_ids(self, name, count):
        return torch.zeros(count, dtype=torch.int64)

    def warn_of_unread(self):
        pass


def head(device, kind):
    """A draft head with the tiles that a pass takes where none has been checked or timed."""
    kernels, weights = TritonKernels(device, "bfloat16"), _HeadWeights("bfloat16", device.place)
    target = _config_of(SHAPES["qwen3_5"] if kind == "mtp" else SHAPES["llama"] | {"num_hidden_layers": 1})
    table = kernels.pack(weights.read("embed", target.vocab_size, target.hidden_size))
    if kind == "mtp":
        loader = Loader(weights, kernels, target.whole_shard, shared_rotaries(kernels, 1024))
        model = MtpHead(read_mtp_config(target), loader, table, table)
    else:
        model = EagleHead(EagleConfig(target, (2, 16, 29), 32000), weights, kernels, table, 1024)
    spec = _loaded(device, "qwen3_5" if kind == "mtp" else "llama").layout.specs[-1]
    cache = kernels.allocate_cache(model.config.kv_layout(KVLayout((spec,), 32, "bfloat16")), 32)
    features = device.empty(1024, len(model.config.tapped_layers) * target.hidden_size)
    passes = (
        partial(model.project, features=features),
        partial(model.forward, cache=cache, states=device.empty(1024, target.hidden_size)),
    )
    device.label = "untuned"
    for forward in passes:
        for count in (1, 300):
            kernels.prepare(forward, 1024, 64)([TokenSpan([1] * count, 1, range(32), 1)])


def _under_tiles(device, matrix, activation, chosen, grouping=None):
    x = device.empty(7, matrix.shape[1], dtype=torch.bfloat16)
    for tile in chosen:
        device.label = "first" if tile == _TILES[0] else "other"
        tiles.multiply(device, x, matrix, activation, tile, grouping)


def products(device, *kinds):
    """Every dense tile: for Llama's product in parts, its gated one, and gpt-oss's experts, whose edges are ragged."""
    empty, pack = partial(device.empty, dtype=torch.bfloat16), TritonKernels(device, "bfloat16").pack
    if "parts" in kinds:
        _under_tiles(device, pack(empty(4096, 14336)), None, _TILES)
    if "gated" in kinds:
        _under_tiles(device, pack(empty(28672, 4096)), "silu", _TILES)
    if "experts" in kinds:
        grouping = matmul.Grouping(device.empty(7, 8), device.empty(32, 8, dtype=torch.int32), range(32))
        _under_tiles(device, pack(empty(32 * 5760, 2880), empty(32 * 5760)), CLAMPED, _TILES, grouping)


def formats(device, *names):
    """Each format's embedding and product at an 8B model's width, and a mixture of experts for some."""
    kernels, span = TritonKernels(device, "bfloat16"), TokenSpan([1] * 7, 0, [], 0)
    for name in names:
        device.label = "first"
        weight = random_weight(FORMATS[name], 256, 4096, order=torch.arange(4096).int() if name == "awq" else None)
        table = kernels.pack(random_weight(FORMATS[name], 256, 4096))
        joined = JoinedMatrix.of([kernels.pack(weight)] * 2)
        bodies = [
            lambda ops, x, joined=joined: ops.linear(x, joined),
            lambda ops, x, joined=joined: ops.activated_linear(x, joined, "silu"),
        ]
        if name in ("mxfp4", "awq", "fp8"):
            bodies.append(mixture(kernels, name, hidden=4096, inner=1024))
        for body in bodies:
            program = kernels.prepare(lambda ops, body=body, table=table: body(ops, ops.embed(table)), 64, 64)
            _keep_first_product(program)
            program([span])


def quantized(device, *names):
    """Every tile for these formats."""
    for name in names:
        matrix = TritonKernels(device, "bfloat16").pack(random_weight(FORMATS[name], 256, 4096))
        _under_tiles(device, matrix, None, _TILES)


KINDS = {case.__name__: case for case in (decoder, encoder, tower, lora, head, products, formats, quantized)}
_8_BIT = ("llama", "gpt_oss", "gemma4", "deepseek")
# A case is a kind and then its arguments.
CASES = [
    *(f"decoder {shape}" for shape in ("llama", "gpt_oss", "gemma4", "deepseek", "qwen3", "qwen3_5", "granite_hybrid")),
    *("decoder glm", "decoder gemma float16", "decoder phi3 float16", "decoder awkward float32"),
    *(f"decoder {shape} bfloat16 {kv_dtype}" for shape in _8_BIT for kv_dtype in ("int8", "fp8")),
    *("encoder bert", "encoder t5 fp8", "encoder t5_3b", "tower gemma3", "tower qwen3_5"),
    *("lora", "head eagle", "head mtp", "products parts gated experts"),
    " ".join(["formats", *FORMATS]),
    # The most registers, and the most shared memory in codes and in scales.
    "quantized q4_k q6_k q8_0 nvfp4 fp8",
]
