"""Accuracy and the same bits, on whole language models."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch

from baton.engine.executor import StepExecutor
from baton.gpu_check.context import TOLERANCE, Context, closeness, guarded, start_up
from baton.gpu_check.engines import Driven, load
from baton.gpu_check.parts import Finding
from baton.gpu_check.shapes import DECODERS, DENSE, Shape
from baton.kernels.dense import DenseMatrix
from baton.kernels.interface import DTYPES, Ops, TokenSpan
from baton.kernels.noise import some_tokens
from baton.kernels.reference.backend import OPERATIONS, ReferenceBatch, ReferenceKernels
from baton.kv_cache.span_state import trial_state
from baton.protocol.request import Request, Sampling, Token
from baton.runner.settings import EngineSettings

_SCORED = 16
_CHECKED_LAYERS = 2  # of the dense model, of which the card holds three copies


def check_dense(context: Context) -> Iterator[Finding]:
    """Checks Llama-3.1-8B's layers under every tile shape, in a full batch."""
    shape, place = DENSE.keys(context.options.is_tiny), context.device.place
    shape = shape | {"num_hidden_layers": min(shape["num_hidden_layers"], _CHECKED_LAYERS)}
    length, generated, batch = context.sized((750, 32, 64), (38, 2, 2))
    limits = {"max_batch_size": batch, "max_seq_len": 2 * length, "max_num_tokens": context.sized(4096, length)}
    settings = context.settings(shape, num_blocks=batch * (length // 32 + 3), **limits)
    runner = load(settings, context.kernels(sorted({1, batch // 2, batch}), every_tile=True), place)
    yield start_up(runner.forward, runner.warm_up)
    yield _accuracy(settings, runner, length)
    yield from _invariance(context, settings, runner, length, generated, batch - 1, (13, length // 2 + 1))


def check_cases(context: Context, *names: str) -> Iterator[Finding]:
    for name in names:
        yield from guarded(name, _check_case(context, DECODERS[name]))


def load_case(context: Context, shape: Shape) -> tuple[EngineSettings, StepExecutor]:
    kv_dtype = shape.kv_dtype or context.options.dtype
    settings = context.settings(shape.keys(context.options.is_tiny), kv_dtype=kv_dtype)
    return settings, load(settings, context.kernels(context.sized((1, 8), (2,))), context.device.place)


def prompt_span(runner: StepExecutor, length: int, logit_rows: int) -> TokenSpan:
    blocks = range(runner.layout.logical_blocks_for(length) * runner.layout.groups)
    state = trial_state(runner.layout, len(blocks), length)
    return TokenSpan(some_tokens(length, runner.vocab_size), 0, blocks, min(logit_rows, length), state=state)


def _check_case(context: Context, shape: Shape) -> Iterator[Finding]:
    settings, runner = load_case(context, shape)
    length, generated, mates = context.sized((300, 8, 5), (14, 2, 1))
    yield start_up(runner.forward, runner.warm_up)
    spans, reference = [prompt_span(runner, length, _SCORED)], load(settings, context.reference(), context.device.place)
    yield closeness(runner.forward(spans), reference.forward(spans), tolerance=TOLERANCE * (2 if shape.kv_dtype else 1))
    del reference
    yield from _invariance(context, settings, runner, length, generated, mates, (length // 2 + 1,))


def _accuracy(settings: EngineSettings, runner: StepExecutor, length: int) -> Finding:
    """Compares logits with the fp32 reference. The allowed error is what rounding does to the reference itself."""
    place, spans = runner.cache.data.device, [prompt_span(runner, length, _SCORED)]
    ours = runner.forward(spans).clone()
    kernels = _KeepsForward(place)
    load(replace(settings, num_blocks=len(spans[0].blocks), kv_dtype="float32"), kernels, place)
    exact, rounded = (kernels.forward(_rounding_ops(spans, dtype)) for dtype in (torch.float32, DTYPES[settings.dtype]))
    error, yardstick = (((logits - exact).norm() / exact.norm()).item() for logits in (ours, rounded))
    found = f"logits are off fp32 by {error:.2e}; torch in {settings.dtype} is off by {yardstick:.2e}"
    return Finding("accuracy", found, error <= 1.5 * yardstick + 1e-4, {"error": error, "torch_error": yardstick})


class _KeepsForward(ReferenceKernels):
    def prepare(self, forward: Callable[[Ops], Any], max_tokens: int, max_logit_rows: int) -> Any:
        self.forward = forward


def _rounding_ops(spans: list[TokenSpan], dtype: torch.dtype) -> Ops:
    """Returns the reference's operations with fp32 products, and each result rounded to `dtype`."""
    exact = OPERATIONS.bind(ReferenceBatch(spans))

    def call(name: str, /, *args: Any, **named: Any) -> torch.Tensor:
        wide = [replace(arg, weight=arg.weight.float()) if isinstance(arg, DenseMatrix) else arg for arg in args]
        return exact.call(name, *wide, **named).to(dtype).float()

    return Ops(call)


def _invariance(
    context: Context,
    settings: EngineSettings,
    runner: Any,
    length: int,
    generated: int,
    mates: int,
    chunks: tuple[int, ...],
) -> Iterator[Finding]:
    """Checks the bits across batches, chunks, a cache hit, and a handoff to an engine that has no graphs."""
    prompt = functools.partial(some_tokens, vocab_size=runner.vocab_size)
    params = Sampling(generated, temperature=0.9, top_p=0.95, seed=1, logprobs=5, generation_logits=True)
    request, replays = Request("ours", prompt(length), params), runner.forward.replays
    expected = Driven(settings, runner, reuses_blocks=False).generate([request])["ours"]
    replays = runner.forward.replays - replays
    yield Finding("graphs", f"{replays} of {generated - 1} decode steps were replays", replays >= generated - 1)

    def verdict(name: str, tokens: list[Token], how: str, happened: bool = True) -> Finding:
        same = sum(a == b for a, b in zip(tokens, expected, strict=True))
        return Finding(
            name, f"{same} of {generated} tokens have the same logits, {how}", happened and same == generated
        )

    others = [
        Request(f"mate {i}", prompt(1 + i * 37 % length, seed=i + 1), Sampling(generated + i % 3, 1.0, seed=i))
        for i in range(mates)
    ]
    batch = Driven(settings, runner).generate([*others[: mates // 2], request, *others[mates // 2 :]])
    yield verdict("batch", batch["ours"], f"among {mates} other requests")
    for chunk in chunks:
        chunked = Driven(settings, runner, max_num_tokens=chunk).generate([request])
        yield verdict("chunk", chunked["ours"], f"prefilled {chunk} at a time")

    if not runner.layout.state or length > settings.state_snapshot_interval:  # a state is cached only at snapshots
        cached = Driven(settings, runner)
        cached.generate([Request("earlier", [*request.prompt[:-3], 0], Sampling(1))])
        req_state = cached.engine.add(request)
        tokens, hit = cached.generate()["ours"], req_state.cached_tokens
        yield verdict("cache hit", tokens, f"with {hit} prompt tokens cached", bool(hit))

    second: Any = load(settings, context.kernels(), context.device.place)
    second.forward.tiles.dropped = runner.forward.tiles.dropped
    second.cache.data.view(torch.uint8).fill_(255)  # NaN, in every format
    context.device.wait()
    receiver = Driven(settings, second)
    tokens = Driven(settings, runner).hand_over(request, receiver)
    how = "decoded by a second engine without graphs"
    yield verdict("handoff", tokens, how, receiver.engine.prompt_tokens_computed == 0)
