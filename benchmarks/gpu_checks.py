"""Accuracy and the same bits, on a whole model. Each check returns what it found, and whether that passes."""

import functools
from collections.abc import Iterator
from dataclasses import replace

import torch

from baton.engine.executor import StepExecutor
from baton.kernels.dense import DenseMatrix
from baton.kernels.interface import DTYPES, Ops, TokenSpan
from baton.kernels.reference.backend import OPERATIONS, ReferenceBatch, ReferenceKernels
from baton.protocol.request import Request, Sampling, Token
from baton.runner.settings import EngineSettings
from benchmarks.gpu_model import Driven, load, some_tokens

Verdict = tuple[str, str, bool]
_SCORED = 16


def accuracy(settings: EngineSettings, runner: StepExecutor, length: int) -> Verdict:
    """Compares logits with the fp32 reference. The allowed error is what rounding does to the reference itself."""
    place, tokens = runner.cache.data.device, some_tokens(length, runner.vocab_size)
    blocks = range(runner.layout.logical_blocks_for(length))
    spans = [TokenSpan(tokens, 0, blocks, min(_SCORED, length))]
    ours = runner.forward(spans).clone()
    kernels = _KeepsForward(place)
    load(replace(settings, num_blocks=len(blocks), kv_dtype="float32"), kernels, place)
    exact, rounded = (kernels.forward(_rounding_ops(spans, dtype)) for dtype in (torch.float32, DTYPES[settings.dtype]))
    error, yardstick = (((logits - exact).norm() / exact.norm()).item() for logits in (ours, rounded))
    found = f"logits are off fp32 by {error:.2e}; torch in {settings.dtype} is off by {yardstick:.2e}"
    return "accuracy", found, error <= 1.5 * yardstick + 1e-4


class _KeepsForward(ReferenceKernels):
    def prepare(self, forward, max_tokens, max_logit_rows):
        self.forward = forward


def _rounding_ops(spans: list[TokenSpan], dtype: torch.dtype) -> Ops:
    """Returns the reference's operations with fp32 products, and each result rounded to `dtype`."""
    exact = OPERATIONS.bind(ReferenceBatch(spans))

    def call(name, *args, **named):
        args = [replace(arg, weight=arg.weight.float()) if isinstance(arg, DenseMatrix) else arg for arg in args]
        return exact.call(name, *args, **named).to(dtype).float()

    return Ops(call)


def invariance(
    settings: EngineSettings, runner: StepExecutor, second: StepExecutor, length: int, generated: int, mates: int
) -> Iterator[Verdict]:
    """Checks the bits across batches, chunks, a cache hit and a handoff to `second`, which has no graphs or tuning."""
    prompt = functools.partial(some_tokens, vocab_size=runner.vocab_size)
    params = Sampling(generated, temperature=0.9, top_p=0.95, seed=1, logprobs=5, generation_logits=True)
    request = Request("ours", prompt(length), params)
    expected = Driven(settings, runner, reuses_blocks=False).generate([request])["ours"]

    def verdict(name: str, tokens: list[Token], how: str, happened: bool = True) -> Verdict:
        same = sum(a == b for a, b in zip(tokens, expected, strict=True))
        return name, f"{same} of {generated} tokens have the same logits, {how}", happened and same == generated

    others = [
        Request(f"mate {i}", prompt(1 + i * 37 % length, seed=i + 1), Sampling(generated + i % 3, 1.0, seed=i))
        for i in range(mates)
    ]
    batch = Driven(settings, runner).generate([*others[: mates // 2], request, *others[mates // 2 :]])
    yield verdict("batch", batch["ours"], f"among {mates} other requests")
    for chunk in (13, length // 2 + 1):
        chunked = Driven(settings, runner, max_num_tokens=chunk).generate([request])
        yield verdict("chunk", chunked["ours"], f"prefilled {chunk} at a time")

    cached = Driven(settings, runner)
    cached.generate([Request("earlier", [*request.prompt[:-3], 0], Sampling(1))])
    req_state = cached.engine.add(request)
    tokens = cached.generate()["ours"]
    yield verdict(
        "cache hit", tokens, f"with {req_state.cached_tokens} prompt tokens cached", bool(req_state.cached_tokens)
    )

    second.cache.data.fill_(torch.nan)
    receiver = Driven(settings, second, num_blocks=len(second.cache.data))
    tokens = Driven(settings, runner).hand_over(request, receiver)
    how = "decoded by a second engine without graphs"
    yield verdict("handoff", tokens, how, receiver.engine.prompt_tokens_computed == 0)
