import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from baton.kernels.interface import Forward, Kernels, Ops, Rows, SampleResult, SampleSpec, TokenSpan
from baton.kernels.noise import mix
from baton.kernels.operations import OperationTable

OPERATIONS = OperationTable("reference", "baton.kernels.reference.ops")


@dataclass
class ReferenceBatch:
    """The state of the reference's operations."""

    spans: Sequence[TokenSpan]
    device: torch.device = Kernels.torch_device
    is_on_logit_rows: bool = False  # the others have been dropped
    is_on_own_rows: bool = False  # between two `relay_rows`

    def by_span(self, x: torch.Tensor) -> Sequence[torch.Tensor]:
        return torch.split(x, [len(span.tokens) for span in self.spans])

    @property
    def own(self) -> "ReferenceBatch":
        """The spans whose KV is on this rank. The operations on the cache get only their rows."""
        return ReferenceBatch([span for span in self.spans if not span.is_foreign], self.device)


class ReferenceKernels(Kernels):
    family = instruction_set = "reference"
    find_operation = OPERATIONS.find
    progress = 0

    def __init__(self, device: torch.device = Kernels.torch_device) -> None:
        self.torch_device = device

    def prepare(self, forward: Callable[[Ops], Rows], max_tokens: int, max_logit_rows: int) -> Forward:
        def run(spans: Sequence[TokenSpan], meanwhile: Callable[[], None] | None = None) -> torch.Tensor:
            if meanwhile:
                meanwhile()
            self.progress += 1
            return forward(OPERATIONS.bind(ReferenceBatch(spans, self.torch_device)))

        return run

    def sample(self, logits: torch.Tensor, draws: Sequence[SampleSpec], num_tokens: int) -> list[SampleResult]:
        return [_sample_row(logits[draw.row].cpu().double(), draw, num_tokens) for draw in draws]


def _sample_row(logits: torch.Tensor, draw: SampleSpec, num_tokens: int) -> SampleResult:
    def ranked(values: torch.Tensor) -> list[int]:
        order = values[:num_tokens].argsort(descending=True, stable=True)
        return order[values[order].isfinite()].tolist()

    scores = logits if draw.processed is None else draw.processed.cpu().double()
    allowed = [i for i in ranked(scores) if draw.allowed is None or draw.allowed[i // 32] >> (i % 32) & 1]
    kept = allowed[: draw.top_k or None] if draw.given is None else [draw.given]
    if not kept:
        return SampleResult(None, None, [])
    token = kept[0]
    if draw.temperature > 0:
        chances = torch.softmax(scores[kept] / draw.temperature, 0)
        needed = (chances.cumsum(0) - chances < draw.top_p) & (chances >= draw.min_p * chances[0])
        needed[0] = True
        waits = torch.tensor([-math.log1p(-((mix(draw.noise_key, i) >> 12) + 0.5) / 2**52) for i in kept])
        token = kept[int(torch.where(needed, chances / waits, 0).argmax())]
    if draw.logprobs is None:
        return SampleResult(token, None, [])
    logprobs = torch.log_softmax(logits, 0).tolist()
    listed = allowed if draw.lists_candidates else ranked(logits)
    return SampleResult(token, logprobs[token], [(i, logprobs[i]) for i in listed[: draw.logprobs]])
