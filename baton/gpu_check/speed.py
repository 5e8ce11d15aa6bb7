"""Times whole models and formats, beside torch."""

import gc
import importlib
import inspect
import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from baton.engine.executor import StepExecutor
from baton.errors import first_line
from baton.gpu_check import kernel_speed
from baton.gpu_check.context import Context, guarded
from baton.gpu_check.decoders import load_case, prompt_span
from baton.gpu_check.encoders import outputs
from baton.gpu_check.engines import TOKENS_PER_BLOCK, Driven, load
from baton.gpu_check.formats import ADAPTER_SLOTS, QUANTIZED_FORMATS, load_pass
from baton.gpu_check.kernel_speed import Timing
from baton.gpu_check.parts import Finding
from baton.gpu_check.shapes import DECODERS, DENSE, ENCODERS, VISION
from baton.gpu_check.vision import RandomTower, vision_settings
from baton.kernels.gpu.device import Device
from baton.kernels.interface import DTYPES, TokenSpan
from baton.kernels.noise import some_tokens
from baton.models.config import read_model_config
from baton.protocol.request import Request, Sampling
from baton.runner.settings import EngineSettings

# Bytes a second on NVIDIA's data sheets, by a part of the card's name. The first match counts.
_RATED_BANDWIDTH = {"H200": 4.8e12, "H100 NVL": 3.9e12, "H100 PCIe": 2.0e12, "H100": 3.35e12}
# Of the timed model at 16 bits: a layer with its KV, and the tables, activations and scratch memory.
_LAYER_BYTES, _OTHER_BYTES = 750 << 20, 7 << 30


def time_dense(context: Context) -> Iterator[Finding]:
    """Times Llama-3.1-8B beside the card's limits, each of its kernels beside torch's, and then `transformers`."""
    device, dtype = context.device, context.options.dtype
    batch, length, prompt, steps, square = context.sized((64, 1024, 4096, 32, 8192), (2, 8, 20, 2, 64))
    shape = DENSE.keys(context.options.is_tiny) | {"num_hidden_layers": _timed_layers(context)}
    limits = {"max_batch_size": batch, "max_num_tokens": prompt, "max_seq_len": 2 * prompt + TOKENS_PER_BLOCK}
    settings = context.settings(shape, num_blocks=batch * (-(-(length + 2 * steps) // TOKENS_PER_BLOCK) + 2), **limits)
    runner = load(settings, context.kernels(sorted({1, batch}), every_tile=not context.options.is_tiny), device.place)
    runner.warm_up()
    read_rate, peak = kernel_speed.limits(device, DTYPES[dtype], square)
    figures = {"read_bytes_per_second": read_rate, "flops_per_second": peak, "layers": shape["num_hidden_layers"]}
    text = f"a plain read {read_rate / 1e9:,.0f} GB/s; cuBLAS {peak / 1e12:,.1f} TFLOP/s; {figures['layers']} layer(s)"
    yield Finding("limits", text, None, figures)
    rated = next((rate for name, rate in _RATED_BANDWIDTH.items() if name in device.name), None)
    bandwidth, kind = (rated, "rated") if rated else (read_rate, "measured")

    def rate(name: str, tokens: int, seconds: float, least: float, limit: str) -> Finding:
        figures: dict[str, object] = {"tokens_per_second": tokens / seconds, "share_of_limit": least / seconds}
        return Finding(name, f"{tokens / seconds:,.1f} tokens/s, {least / seconds:.0%} of {limit}", None, figures)

    config, layout = read_model_config(Path(settings.model_folder)), runner.layout
    head = config.vocab_size * config.hidden_size
    weight_bytes = (config.parameters - head) * DTYPES[dtype].itemsize  # the embeddings are only looked up
    decodes = (1, length // 8), (batch, length)
    for streams, tokens in decodes:
        kv_bytes = streams * (tokens + steps // 2) * layout.block_bytes // layout.tokens_per_block
        seconds, least = (
            _decode_seconds(settings, runner, streams, tokens, steps),
            (weight_bytes + kv_bytes) / bandwidth,
        )
        yield rate(f"decode {streams} at {tokens}", streams, seconds, least, f"{kind} bandwidth")
    # What is really computed: the last layer does little more than write its KV.
    qkv = config.hidden_size * (config.heads + 2 * config.kv_heads) * config.head_dim
    products = (config.parameters - 2 * head) // config.layers * (config.layers - 1) + qkv
    flops = 2 * prompt * (products + config.layers * config.heads * config.head_dim * prompt)
    yield rate(f"prefill {prompt}", prompt, _prefill_seconds(settings, runner, prompt), flops / peak, "cuBLAS's peak")
    yield from guarded("", map(Timing.finding, kernel_speed.time_kernels(runner, batch, length, prompt)))

    del runner
    gc.collect()
    device.release_spare_memory()
    try:
        theirs = _transformers(shape, dtype, device)
        for streams, tokens, count in (*((*each, steps) for each in decodes), (1, prompt, 0)):
            name, speed = f"decode {streams} at" if count else "prefill", (streams if count else tokens)
            per_second = speed / theirs(streams, tokens, count)
            yield Finding(
                f"transformers {name} {tokens}", f"{per_second:,.1f} tokens/s", None, {"tokens_per_second": per_second}
            )
    except Exception as error:  # missing, broken, too large for the card, or too old
        yield Finding("transformers", f"left out: {first_line(error)}")


def _timed_layers(context: Context) -> int:
    most = DENSE.keys(context.options.is_tiny)["num_hidden_layers"]
    if context.options.layers or context.device.place.type != "cuda":
        return context.options.layers or most
    room = torch.cuda.mem_get_info(context.device.place)[0] * 2 // DTYPES[context.options.dtype].itemsize
    return max(1, min(most, (room - _OTHER_BYTES) // _LAYER_BYTES))


def time_formats(context: Context) -> Iterator[Finding]:
    """Times each format's product under the few tile shapes that its check has compiled."""

    def timed(name: str) -> Iterator[Finding]:
        ours = load_pass(context, name)[0]
        for rows in context.sized((1, ours.most_rows), (1,)):
            slot = ADAPTER_SLOTS[0] if name == "lora" else 0
            yield kernel_speed.time_product(ours.run, ours.product, ours.product_shape, rows, slot).finding()

    for name in *QUANTIZED_FORMATS, "lora":
        yield from guarded(name, timed(name))


def time_families(context: Context) -> Iterator[Finding]:
    """Times the other models' passes by the host's clock, beside the reference kernels, which are plain torch."""
    place = context.device.place

    def beside(name: str, *works: Callable[[], object]) -> Finding:
        def waited(work: Callable[[], object]) -> None:
            work()
            context.device.wait()

        ours, theirs = (_median_seconds(partial(waited, work), context.sized(3, 1)) for work in works)
        return Timing(name, ours, "torch", theirs).finding()

    def decoder(name: str) -> Iterator[Finding]:
        settings, runner = load_case(context, DECODERS[name])
        runner.forward.capture([1], pads=False)  # type: ignore[attr-defined]
        both, length = (runner, load(settings, context.reference(), place)), context.sized(1000, 8)
        prompt = prompt_span(runner, length, 1)
        token = TokenSpan(
            [0], length - 1, prompt.blocks, 1, state=prompt.state and replace(prompt.state, held=length - 1)
        )
        for work, span in (f"prefill {length}", prompt), ("decode", token):
            yield beside(work, *(partial(each.forward, [span]) for each in both))

    def encoder(name: str) -> Iterator[Finding]:
        settings, runner = load_case(context, ENCODERS[name])
        both = runner, load(settings, context.reference(), place)
        yield beside(
            "batch", *(partial(outputs, context, Driven(settings, each, reuses_blocks=False)) for each in both)
        )

    def tower(name: str) -> Iterator[Finding]:
        settings = vision_settings(context, name)
        both = [RandomTower(context, settings, each) for each in (context.kernels(), context.reference())]
        yield beside("tower", *(each.embeddings for each in both))

    for names, timed in (DECODERS, decoder), (ENCODERS, encoder), (VISION, tower):
        for name in names:
            yield from guarded(name, timed(name))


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


def _transformers(shape: dict[str, Any], dtype: str, device: Device) -> Callable[[int, int, int], float]:
    """Returns a function that times a decode step after a prompt or, with no steps, the prompt."""
    transformers = importlib.import_module("transformers")  # timed if it happens to be installed
    with device.place:
        model = transformers.AutoModelForCausalLM.from_config(transformers.LlamaConfig(**shape), dtype=DTYPES[dtype])
    keyword = "cache" if "cache" in inspect.signature(model.eval().forward).parameters else "past_key_values"

    def seconds(batch: int, length: int, steps: int) -> float:
        def step(count: int, cache: object = None) -> object:
            cache = transformers.DynamicCache() if cache is None else cache
            tokens = torch.zeros(batch, count, dtype=torch.long, device=device.place)
            model(tokens, use_cache=True, logits_to_keep=1, **{keyword: cache}).logits.argmax(-1).tolist()
            return cache

        cache = step(length)
        return _median_seconds(lambda: step(1, cache), steps) if steps else _median_seconds(lambda: step(length), 5)

    return seconds
