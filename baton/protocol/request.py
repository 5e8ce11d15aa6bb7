"""A request and its answer, as plain data. The engine uses these too, so they import no messaging library."""

from dataclasses import dataclass, field
from typing import Literal

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class SamplingParams:
    max_tokens: int
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0  # 0 keeps all
    seed: int = 0
    ignore_eos: bool = False
    logprobs: int | None = None  # None: no log-probabilities; n: each token's own and the n likeliest


@dataclass(frozen=True)
class GrammarSpec:
    json_schema: str  # as text, since the order of its properties is the order of the output's


@dataclass(frozen=True)
class Request:
    """Everything that an answer depends on."""

    id: str
    prompt: list[int]
    params: SamplingParams
    grammar: GrammarSpec | None = None
    choice_index: int = 0


@dataclass(slots=True)
class Token:
    request_id: str
    index: int  # among the request's generated tokens
    id: int
    finish_reason: FinishReason | None = None
    logprob: float | None = None
    top_logprobs: list[tuple[int, float]] = field(default_factory=list)


@dataclass(slots=True)
class Failure:
    """Ends a request that no other worker would do better on."""

    request_id: str
    message: str
    status: int  # HTTP
