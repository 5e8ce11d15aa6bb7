"""A request and its answer, as plain data. The engine uses these too, so they import no messaging library."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Literal

FinishReason = Literal["stop", "length"]
Generated = dict[int, list[int]]  # the tokens so far of each choice that has not ended
POOL, HOST, DISK, PEER = CACHE_SOURCES = "pool", "host", "disk", "peer"  # where a cache hit can come from

BATCH_PRIORITY = 2**63 - 1  # the lowest of all. Such a request runs only on what the others leave idle
OVERDUE_IN_TTFTS = 3  # after this many times its target, a late prompt gives way to no other
_AIM = 0.8  # the share of a target that a gap is planned to take, since steps vary
_STRETCH_FROM, _STRETCH_A_TTFT = 0.3, 12  # early, so that a burst of prompts still finds room


class Awaited(StrEnum):
    """What a request is waiting for. `docs/troubleshooting.md` explains each."""

    PREPARATION = "preparation"
    GRAMMAR = "grammar"
    BATCH_SLOT = "batch_slot"
    KV_BLOCKS = "kv_blocks"
    ADAPTER = "adapter"
    IMAGES = "images"
    TURN = "turn"
    WORKER = "worker"
    SILENT_WORKER = "silent_worker"
    CLIENT = "client"
    OPERATOR = "operator"


@dataclass(frozen=True)
class Targets:
    """The latencies that a router asks its workers to keep to."""

    ttft_seconds: float
    itl_seconds: float
    most_stretch: float = 1.0  # of the gaps, while prompts are late
    is_given: bool = False  # the user set `itl_seconds`
    is_ttft_given: bool = False

    def gap_seconds(self, stretch: float = 1.0) -> float:
        return _AIM * self.itl_seconds * min(stretch, self.most_stretch)

    def stretch_for(self, wait_seconds: float) -> float:
        """Returns how much longer gaps should be. They stretch before the prompts' wait reaches its target."""
        return max(1.0, 1 + _STRETCH_A_TTFT * (wait_seconds / self.ttft_seconds - _STRETCH_FROM))


@dataclass(frozen=True)
class Terms:
    """How a worker is to schedule a request. This changes no answer."""

    targets: Targets | None = None
    is_resumed: bool = False  # it was moved here from another worker, so it goes first
    waited_seconds: float = 0.0  # since it reached the router


@dataclass(frozen=True)
class Sampling:
    """How tokens are drawn and when a choice ends. No field may change KV, since none is in the prefix keys."""

    max_tokens: int
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0  # 0 keeps all
    seed: int = 0
    ignore_eos: bool = False
    logprobs: int | None = None  # None: no log-probabilities; n: each token's own and the n likeliest
    prompt_logprobs: int | None = None
    min_p: float = 0.0
    min_tokens: int = 0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: tuple[tuple[int, float], ...] = ()
    stop_token_ids: tuple[int, ...] = ()
    allowed_token_ids: tuple[int, ...] = ()  # empty allows all
    bad_words: tuple[tuple[int, ...], ...] = ()  # sequences of tokens that the output may not contain
    n: int = 1
    beam_width: int = 0  # 0 samples each choice by itself
    length_penalty: float = 1.0
    logits_processors: tuple[str, ...] = ()
    context_logits: bool = False
    generation_logits: bool = False
    return_routed_experts: bool = False

    @property
    def scores_prompt(self) -> bool:
        """Whether the answer needs each position of the prompt to run through the whole model, on one worker."""
        return self.prompt_logprobs is not None or self.context_logits or self.return_routed_experts


@dataclass(frozen=True)
class ThinkingBudget:
    """Reasoning that is still open after `tokens` generated tokens is closed, by forcing the text `end`."""

    tokens: int
    begin: str  # empty if the prompt has opened the reasoning
    end: str


@dataclass(frozen=True)
class GrammarSpec:
    tree: str  # see `grammars.tree`; as JSON text, since the order of a schema's properties is that of the output's
    backend: str = "auto"  # a router settles on one, so that all workers use the same
    lenient: bool = False
    relaxed_tools: tuple[str, ...] = ()  # tools that are not strict, and whose schemas are enforced only in part
    special_tokens: tuple[int, ...] = ()  # those that the grammar reads as text, by their names; it bans the others
    budget: ThinkingBudget | None = None


@dataclass(frozen=True)
class PromptTable:
    """Embeddings for the prompt ids from the model's `vocab_size` up."""

    rows: int
    data: bytes = field(repr=False)  # [rows, hidden], fp32


@dataclass(frozen=True)
class ImageCrop:
    """A part of an image that the vision tower encodes by itself, such as a tile. Its pixels travel apart from it."""

    id: str  # a hash of its size and pixels
    start: int  # the position of its first token in the prompt
    rows: int  # of tokens, which follow each other row by row
    columns: int
    cost: float  # the arithmetic of encoding it, in tokens of prefill

    @property
    def tokens(self) -> int:
        return self.rows * self.columns

    @property
    def end(self) -> int:
        return self.start + self.tokens


Pixels = dict[str, bytes]  # by crop id: RGB, row by row


@dataclass(frozen=True)
class PoolingParams:
    """The options of a pooling request. The answer is one token, whose `logits` hold the vector, score or rows."""

    second_segment: int = 0  # where a pair's second text begins
    dimensions: int = 0  # how many of the vector's first values to keep; 0 keeps all
    is_raw: bool = False  # the last layer's rows, unpooled


@dataclass(frozen=True)
class Request:
    """Everything that an answer depends on. The input processor makes it, and it reaches the worker whole.

    A new field must be listed in `prefix_keys`, which says whether it changes KV.
    """

    id: str
    prompt: list[int]
    params: Sampling
    grammar: GrammarSpec | None = None
    prompt_table: PromptTable | None = None
    cache_salt: str = ""
    label: str = ""  # the id that the caller knows; `id` names one attempt
    source_tokens: int = 0  # how many of the prompt's first tokens go to an encoder
    encoding: PoolingParams | None = None
    priority: int = 0  # the lowest goes first
    address: str = ""  # digests of the client's address and of its user there; at equal priorities, they take turns
    user: str = ""
    affinity: int = 0  # a digest of the client's `prompt_cache_key`, for routing; 0 if it sent none
    is_saved: bool = True  # in the cache tiers
    is_long_context: bool = False  # it may outgrow a LongRoPE model's short factors, so all of it takes the long ones
    weights: str = ""  # the id of the version that all of it runs on; empty for the one that a worker started with
    adapter: str = ""  # the content hash of its LoRA adapter
    images: tuple[ImageCrop, ...] = ()  # in the prompt's order

    @property
    def is_batch(self) -> bool:
        return self.priority == BATCH_PRIORITY

    @property
    def images_end(self) -> int:
        """The position after the last image's last token, or 0."""
        return self.images[-1].end if self.images else 0

    @property
    def given_prompt(self) -> list[int]:
        """The prompt as the caller gave it: without the token that starts an encoder-decoder model's decoder."""
        return self.prompt[: self.source_tokens] if self.source_tokens else self.prompt

    def nothing_generated(self) -> Generated:
        return {choice: [] for choice in range(self.params.n)}


@dataclass(slots=True)
class Token:
    request_id: str
    index: int  # among its choice's generated tokens; for a prompt's token, its position
    id: int
    finish_reason: FinishReason | None = None
    logprob: float | None = None
    top_logprobs: list[tuple[int, float]] = field(default_factory=list)
    choice: int = 0
    is_stop_token: bool = False  # it ended the choice, and is no part of its text
    logits: bytes = field(default=b"", repr=False)  # fp32, where they were asked for
    experts: bytes = field(default=b"", repr=False)  # likewise, those of the generated token before it


@dataclass(slots=True)
class PromptOutput:
    """A prefill chunk's cache hits, log-probabilities and logits, sent again if the prompt is recomputed."""

    request_id: str
    cached_tokens: int
    first: int  # the chunk's first position
    scores: list[Token] = field(default_factory=list)  # of the prompt's tokens from position `first + 1`
    logits: bytes = field(default=b"", repr=False)  # fp32, from position `first`
    experts: bytes = field(default=b"", repr=False)  # routed experts' ids, from position `first`


@dataclass(frozen=True)
class CacheLoad:
    """Tokens of a prompt whose KV came from outside the pool. The times are on the worker's clock."""

    source: str
    tokens: int
    began: float
    ended: float


def tokens_by_source(cached_tokens: int, loads: list[CacheLoad]) -> dict[str, int]:
    """Divides a cache hit among its sources. The pool had what no load brought."""
    tokens = dict.fromkeys(CACHE_SOURCES, 0)
    for load in reversed(loads):  # an early one's blocks may have been evicted again
        tokens[load.source] += min(load.tokens, cached_tokens - sum(tokens.values()))
    tokens[POOL] = cached_tokens - sum(tokens.values())
    return {source: count for source, count in tokens.items() if count}


@dataclass(slots=True)
class BeamStep:
    """The best ways to continue one beam, each with what it adds to the beam's score."""

    request_id: str
    options: list[tuple[Token, float]]


@dataclass(slots=True)
class Failure:
    """An error that ends a request, since it would fail on any other worker too."""

    request_id: str
    message: str
    status: int  # HTTP


Outcome = Token | PromptOutput | BeamStep | Failure
