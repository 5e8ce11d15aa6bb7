"""The sampler's kernels, over a whole vocabulary."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch

from baton.gpu_check.context import Context
from baton.gpu_check.parts import Finding
from baton.gpu_check.shapes import DENSE
from baton.kernels.interface import SampleSpec
from baton.kernels.noise import mix
from baton.kernels.reference.backend import ReferenceKernels

_NEAR_TIES = 0.05  # the share of draws that rounding may decide otherwise


def check(context: Context) -> Iterator[Finding]:
    """Penalties are left to the check at start-up, which every model's part runs."""
    size, random = DENSE.keys(context.options.is_tiny)["vocab_size"], np.random.default_rng(0)
    allowed = random.integers(-(2**31), 2**31, -(-size // 32)).astype(np.int32)
    kinds = [
        SampleSpec(0, logprobs=5),
        SampleSpec(0, allowed=allowed),
        SampleSpec(0, 1.0, logprobs=0),
        SampleSpec(0, 0.7, top_k=40),
        SampleSpec(0, 0.8, top_p=0.9),
        SampleSpec(0, 1.2, top_k=50, top_p=0.8, min_p=0.02, allowed=allowed, logprobs=2),
    ]
    draws = [replace(kind, row=row, noise_key=mix(1, row)) for row, kind in enumerate(kinds * context.sized(10, 1))]
    logits, kernels = torch.from_numpy(random.normal(0, 3, (len(draws), size)).astype(np.float32)), context.kernels()
    on_card = kernels.place(logits)
    ours, expected = kernels.sample(on_card, draws, size), ReferenceKernels().sample(logits, draws, size)
    agree = sum(
        one.token == other.token and abs((one.logprob or 0) - (other.logprob or 0)) < 1e-3
        for one, other in zip(ours, expected, strict=True)
    )
    yield Finding(
        "accuracy", f"{agree} of {len(draws)} draws are the reference's", agree >= (1 - _NEAR_TIES) * len(ours)
    )
    same = sum(kernels.sample(on_card, [draw], size) == [drawn] for draw, drawn in zip(draws, ours, strict=True))
    yield Finding("batch", f"{same} of {len(draws)} draws have the same bits alone", same == len(draws))
