"""Checks and times the GPU path with random weights: `python -m benchmarks.gpu`.

It needs torch, Triton and NumPy alone, and exits with 1 if a check fails. `transformers` is timed if it is there.
"""

import argparse
import inspect
import itertools
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from baton.engine.executor import StepExecutor
from baton.errors import SetupError, first_line
from baton.kernels.gpu.backend import TritonKernels, open_device
from baton.kernels.gpu.device import Device
from baton.kernels.interface import DTYPES
from baton.models.config import read_model_config
from baton.protocol.request import Request, Sampling
from baton.runner.settings import EngineSettings
from benchmarks import gpu_checks, gpu_kernels
from benchmarks.gpu_model import LLAMA_8B, TINY, TOKENS_PER_BLOCK, Driven, load, settings_for, some_tokens

# Bytes a second on NVIDIA's data sheets, by a part of the card's name. The first match counts.
_RATED_BANDWIDTH = {"H200": 4.8e12, "H100 NVL": 3.9e12, "H100 PCIe": 2.0e12, "H100": 3.35e12}


@dataclass(frozen=True)
class Scale:
    shape: dict[str, Any]
    batch: int
    context: int  # of a timed decode
    prompt: int  # of a timed prefill
    steps: int
    checked_prompt: int
    square: int  # the side of the product that finds cuBLAS's peak


_SCALES = {"llama-8b": Scale(LLAMA_8B, 64, 1024, 4096, 32, 750, 8192), "tiny": Scale(TINY, 2, 8, 20, 2, 38, 64)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=_SCALES, default="llama-8b", help="tiny suits TRITON_INTERPRET=1")
    parser.add_argument("--dtype", choices=DTYPES, default="bfloat16")
    parser.add_argument("--gpu", type=int, default=0)
    parser.add_argument("--layers", type=int, help="fewer than the shape's own, for a card with under 48 GB")
    parser.add_argument("--checks-only", action="store_true")
    flags = parser.parse_args()
    if flags.gpu < 0 or (flags.layers is not None and flags.layers < 1):
        parser.error("--gpu counts from 0, and --layers from 1")
    scale = _SCALES[flags.shape]
    scale = replace(scale, shape={**scale.shape, "num_hidden_layers": flags.layers or scale.shape["num_hidden_layers"]})
    try:
        device = open_device(flags.gpu)
        with tempfile.TemporaryDirectory() as folder, device.active(), torch.no_grad():
            return 0 if run(device, Path(folder), scale, flags.dtype, flags.checks_only) else 1
    except (SetupError, torch.OutOfMemoryError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1


def run(device: Device, folder: Path, scale: Scale, dtype: str, checks_only: bool) -> bool:
    print(f"{device.name}, {device.family}, torch {torch.__version__}, {dtype}", flush=True)
    if not device.can_time:
        print("The times below are the interpreter's, and say nothing about a GPU.")
    longest = scale.context + 2 * scale.steps + 2 * TOKENS_PER_BLOCK
    limits = {"max_batch_size": scale.batch, "max_num_tokens": max(scale.prompt, scale.checked_prompt)}
    limits |= {"max_seq_len": 2 * limits["max_num_tokens"], "num_blocks": scale.batch * -(-longest // TOKENS_PER_BLOCK)}
    settings = settings_for(folder, scale.shape, dtype, **limits)
    runner = load(settings, TritonKernels(device, dtype, sorted({1, scale.batch // 2, scale.batch})), device.place)
    runner.warm_up()
    print(f"\nChecks\n  ok      start-up: {len(runner.forward.tiles.dropped)} tile shape(s) dropped", flush=True)
    passed = True
    for name, found, passes in _checks(settings, runner, device, scale):
        print(f"  {'ok' if passes else 'FAILED':6}  {name}: {found}", flush=True)
        passed &= passes
    if not checks_only:
        device.release_spare_memory()
        _report_speed(settings, runner, device, scale)
    return passed


def _checks(
    settings: EngineSettings, runner: StepExecutor, device: Device, scale: Scale
) -> Iterator[gpu_checks.Verdict]:
    yield gpu_checks.accuracy(settings, runner, scale.checked_prompt)
    blocks = runner.layout.logical_blocks_for(scale.checked_prompt + scale.steps)
    second = load(replace(settings, num_blocks=blocks), TritonKernels(device, settings.dtype), device.place)
    second.forward.tiles.dropped = runner.forward.tiles.dropped
    yield from gpu_checks.invariance(settings, runner, second, scale.checked_prompt, scale.steps, scale.batch - 1)


def _report_speed(settings: EngineSettings, runner: StepExecutor, device: Device, scale: Scale) -> None:
    read_rate, peak = gpu_kernels.limits(device, DTYPES[settings.dtype], scale.square)
    rated = next((rate for name, rate in _RATED_BANDWIDTH.items() if name in device.name), None)
    bandwidth, kind = (rated, "rated") if rated else (read_rate, "measured")
    print(f"\nLimits\n  a plain read {read_rate / 1e9:,.0f} GB/s; cuBLAS {peak / 1e12:,.1f} TFLOP/s")
    print(f"\n{'Kernels':38}{'us':>10}{'GB/s':>8}{'TFLOP/s':>9}  {'beside':8}{'us':>10}  time ratio")
    for t in gpu_kernels.time_kernels(runner, scale.batch, scale.context, scale.prompt):
        rates = f"{t.bytes_moved / t.seconds / 1e9:8,.0f}{t.flops / t.seconds / 1e12:9,.1f}"
        beside = f"{t.peer:8}{t.peer_seconds * 1e6:10,.1f}  {t.seconds / t.peer_seconds:.2f}"
        print(f"  {t.name:36}{t.seconds * 1e6:10,.1f}{rates}  {beside}", flush=True)

    config, layout = read_model_config(Path(settings.model_folder)), runner.layout
    head = config.vocab_size * config.hidden_size
    weight_bytes = (config.parameters - head) * DTYPES[settings.dtype].itemsize  # the embeddings are only looked up
    theirs = _transformers(scale, settings.dtype, device)
    print(f"\n{'Whole model, tokens/s':30}{'Baton':>10}{'transformers':>14}{'limit':>10}  share of the limit")

    def line(name: str, tokens: int, seconds: float, peer: float | None, least: float, limit: str) -> None:
        beside = f"{tokens / peer:,.1f}" if peer else "-"
        print(
            f"  {name:28}{tokens / seconds:10,.1f}{beside:>14}{tokens / least:10,.0f}  {least / seconds:.0%} of {limit}"
        )

    for batch, context in ((1, scale.context // 8), (scale.batch, scale.context)):
        kv_bytes = batch * (context + scale.steps // 2) * layout.block_bytes // layout.tokens_per_block
        times = _decode_seconds(settings, runner, batch, context, scale.steps), theirs(batch, context, scale.steps)
        line(f"decode {batch} at {context}", batch, *times, (weight_bytes + kv_bytes) / bandwidth, f"{kind} bandwidth")
    # What is really computed: the last layer does little more than write its KV.
    qkv = config.hidden_size * (config.heads + 2 * config.kv_heads) * config.head_dim
    products = (config.parameters - 2 * head) // config.layers * (config.layers - 1) + qkv
    flops = 2 * scale.prompt * (products + config.layers * config.heads * config.head_dim * scale.prompt)
    times = _prefill_seconds(settings, runner, scale.prompt), theirs(1, scale.prompt, 0)
    line(f"prefill {scale.prompt}", scale.prompt, *times, flops / peak, "cuBLAS's peak")


def _median_seconds(work: Callable[[], object], repeats: int) -> float:
    """Returns the median time by the host's clock, so `work` must wait for the card."""
    marks = [time.perf_counter()]
    for _ in range(repeats):
        work()
        marks.append(time.perf_counter())
    return statistics.median(end - start for start, end in itertools.pairwise(marks))


def _decode_seconds(settings: EngineSettings, runner: StepExecutor, batch: int, context: int, steps: int) -> float:
    """Returns the time of a whole engine step: plan, pass, draw and apply."""
    driven, params = Driven(settings, runner, reuses_blocks=False), Sampling(2 * steps + TOKENS_PER_BLOCK)
    for index in range(batch):
        driven.engine.add(Request(str(index), some_tokens(context, runner.vocab_size, index), params))
    while len(driven.tokens) < batch:
        driven.step()
    return _median_seconds(driven.step, steps)


def _prefill_seconds(settings: EngineSettings, runner: StepExecutor, length: int) -> float:
    driven = Driven(settings, runner, reuses_blocks=False)
    request = Request("prefill", some_tokens(length, runner.vocab_size), Sampling(1))
    return _median_seconds(lambda: driven.generate([request]), 5)


def _transformers(scale: Scale, dtype: str, device: Device) -> Callable[[int, int, int], float | None]:
    """Returns a function that times a decode step after a prompt or, with no steps, the prompt."""
    try:
        import transformers

        config = transformers.LlamaConfig(**scale.shape)
        with device.place:
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=DTYPES[dtype]).eval()
    except (ImportError, RuntimeError, TypeError) as error:  # missing, broken, too large for the card, or too old
        print(f"\ntransformers is left out: {first_line(error)}")
        return lambda *_: None

    keyword = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"

    def seconds(batch: int, length: int, steps: int) -> float | None:
        def step(count: int, cache: object = None) -> object:
            cache = transformers.DynamicCache() if cache is None else cache
            tokens = torch.zeros(batch, count, dtype=torch.long, device=device.place)
            model(tokens, use_cache=True, logits_to_keep=1, **{keyword: cache}).logits.argmax(-1).tolist()
            return cache

        try:
            cache = step(length)
            return _median_seconds(lambda: step(1, cache), steps) if steps else _median_seconds(lambda: step(length), 5)
        except torch.OutOfMemoryError:
            return None

    return seconds


if __name__ == "__main__":
    sys.exit(main())
