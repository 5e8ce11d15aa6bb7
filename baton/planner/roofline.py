"""Estimates step costs for a GPU from its data sheet. No figure here was measured on one."""

import re
from dataclasses import dataclass
from functools import cache

from msgspec.structs import replace

from baton.errors import SetupError, did_you_mean
from baton.kv_cache.layout import head_token_bytes
from baton.models.config import ModelConfig
from baton.planner.costs import VERSION, Costs, Hardware, Steps, Work

# The shares of the data sheet's peaks that the kernels are assumed to reach.
_ARITHMETIC, _WEIGHT_READS, _KV_READS, _LINKS = 0.5, 0.75, 0.65, 0.8
_STEP_SECONDS, _SEQUENCE_SECONDS = 0.5e-3, 10e-6  # of the worker's CPU
_GATHERS_A_LAYER, _GATHER_SECONDS = 4, 10e-6
_NETWORK_BYTES_PER_SECOND = 200e9 / 8  # for each GPU
_REQUEST_SECONDS, _HANDOFF_SECONDS = 3e-3, 2e-3
_ROUTER = Work(request=1e-3, prompt_token=0.3e-6, report=80e-6, token=25e-6)
_CORES = 64
_ROWS = [2**power for power in range(15)]


@dataclass(frozen=True)
class Card:
    gibibytes: float  # that a process can use
    teraflops: float  # dense, with 16-bit inputs and fp32 sums
    fp32_teraflops: float
    memory_gb_per_second: float
    link_gb_per_second: float  # to another card of its machine, one way


CARDS = {
    "A10": Card(22, 125, 31, 600, 32),
    "A100-40GB": Card(39, 312, 19.5, 1555, 300),
    "A100-80GB": Card(79, 312, 19.5, 2039, 300),
    "B200": Card(178, 2250, 75, 7700, 900),
    "H100": Card(79, 989, 67, 3350, 450),
    "H100-PCIe": Card(79, 756, 51, 2000, 64),
    "H200": Card(139, 989, 67, 4800, 450),
    "L4": Card(22, 121, 30, 300, 32),
    "L40S": Card(44, 362, 91, 864, 32),
    "RTX-4090": Card(23, 165, 82, 1008, 32),
}
_OTHER_NAMES = {"a100": "A100-80GB", "h100sxm": "H100", "h10080gb": "H100", "4090": "RTX-4090"}


def card_named(given: str) -> str:
    """Returns a GPU's name in `CARDS`. `given` may be in any letter case, with or without its maker and hyphens."""

    def plain(name: str) -> str:
        return re.sub(r"nvidia|geforce|[\s_-]", "", name.lower())

    if name := (_OTHER_NAMES | {plain(name): name for name in CARDS}).get(plain(given)):
        return name
    hint = did_you_mean(given, map(str.lower, CARDS))
    raise SetupError(f"no GPU is named {given[:100]!r}; known: {', '.join(CARDS)}{hint}")


def estimate(
    gpu: str, name: str, model: ModelConfig, dtype: str, kv_dtype: str, ranks: int, quantization: str = ""
) -> Costs:
    """Returns costs in which a step takes the longer of its arithmetic and its weight reads, plus its attention."""
    card = CARDS[gpu := card_named(gpu)]
    flops = ranks * _ARITHMETIC * 1e12 * (card.fp32_teraflops if dtype == "float32" else card.teraflops)
    bandwidth = 1e9 * card.memory_gb_per_second
    head, body = model.vocab_size * model.hidden_size, model.layer_parameters_used(1)
    inner = model.intermediate_size
    if experts := model.experts:
        inner = experts.rule.top_k * experts.inner_size + experts.shared_size
    gathered = 4 * (2 * model.hidden_size + model.heads * model.head_dim + inner)  # bytes a row
    body_bytes = cache(lambda rows: model.layer_bytes_used(rows, dtype, quantization))

    # Quantized weights save reads. Their arithmetic is counted as 16-bit, even where FP8 cores would be faster.
    def product(weights: float, read_bytes: float, rows: int) -> float:
        return max(2 * weights * rows / flops, read_bytes / (ranks * _WEIGHT_READS * bandwidth))

    def step(rows: int, drawn: int) -> float:
        moved = rows * gathered * (ranks - 1) / ranks / (_LINKS * 1e9 * card.link_gb_per_second)
        gathers = model.layers * (_GATHERS_A_LAYER * _GATHER_SECONDS + moved) if ranks > 1 else 0
        products = product(body, body_bytes(rows), rows) + product(head, model.head_bytes(dtype, quantization), drawn)
        states = drawn * 2 * 4 * model.state_elements / (ranks * _KV_READS * bandwidth)  # read, and written back
        return _STEP_SECONDS + drawn * _SEQUENCE_SECONDS + products + gathers + states

    specs = model.specs_read
    key_bytes = sum(-(-spec.kv_heads // ranks) * head_token_bytes(spec, kv_dtype) for spec in specs)
    steps = Steps(
        prefill=[(rows, step(rows, 1)) for rows in _ROWS],
        decode=[(rows, step(rows, rows)) for rows in _ROWS],
        pair_seconds=2 * model.pair_products / flops,
        key_seconds=key_bytes / (_KV_READS * bandwidth),
    )
    hardware = Hardware(gpu, "cuda", _CORES, int(card.gibibytes * 2**30), 1, ranks)
    network = ranks * _LINKS * _NETWORK_BYTES_PER_SECOND
    fixed = _REQUEST_SECONDS, _HANDOFF_SECONDS, network, _ROUTER
    costs = Costs(VERSION, "estimate", name, model.identity, dtype, kv_dtype, hardware, steps, *fixed)
    return replace(costs, quantization=quantization, stored_weights=model.weights_name(""))
