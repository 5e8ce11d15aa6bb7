"""What the Python API returns."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import torch

from baton.frontend.output_processor import OutputEvent

Ending = Literal["stop", "length", "cancelled", "error"]


@dataclass(frozen=True)
class Output:
    """One choice or, from a stream, the next part of one."""

    index: int
    text: str
    token_ids: list[int]
    finish_reason: Ending | None
    stop_reason: str | int | None  # the stop string or stop token that ended it
    logprobs: list[float] | None
    top_logprobs: list[dict[int, float]] | None
    generation_logits: torch.Tensor | None = field(repr=False, compare=False)  # [tokens, vocabulary]
    routed_experts: np.ndarray | None = field(repr=False, compare=False)  # [positions, layers with experts, top_k]

    @staticmethod
    def of(event: OutputEvent, has_logprobs: bool, ending: Ending | None = None) -> "Output":
        tokens = event.tokens
        return Output(
            event.choice,
            event.text,
            [token.id for token in tokens],
            event.finish_reason or ending,
            event.stop_reason,
            [token.logprob for token in tokens if token.logprob is not None] if has_logprobs else None,
            [dict(token.top_logprobs) for token in tokens] if has_logprobs else None,
            as_rows(bytearray().join(token.logits for token in tokens), len(tokens)),
            event.routed_experts,
        )


@dataclass(frozen=True)
class Result:
    """One prompt's outputs or error, and its statistics."""

    outputs: list[Output]
    error: str | None = None
    prompt_token_ids: list[int] = field(default_factory=list, repr=False)
    seed: int | None = None
    cached_tokens: int = 0
    # For each prompt token, its own log-probability and the likeliest; None for the first, and for virtual tokens.
    prompt_logprobs: list[dict[int, float] | None] | None = field(default=None, repr=False)
    context_logits: torch.Tensor | None = field(default=None, repr=False, compare=False)  # [prompt, vocabulary]
    first_token_seconds: float | None = field(default=None, compare=False)  # since the prompt was submitted
    seconds: float = field(default=0.0, compare=False)
    request_id: str | None = field(default=None, compare=False)  # the id that logits processors are given

    @property
    def text(self) -> str:
        """The first choice's text."""
        return self.outputs[0].text


def as_rows(data: bytearray, rows: int) -> torch.Tensor | None:
    return torch.frombuffer(data, dtype=torch.float32).view(rows, -1) if data else None
