"""One request's state on one worker, and its share of a step."""

from concurrent.futures import Future
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from baton.engine.beams import BeamSearch
from baton.engine.processors import LogitsProcessor
from baton.grammars.interface import Grammar
from baton.kv_cache.block_pool import Reservation
from baton.protocol.request import CacheLoad, Generated, ImageCrop, Outcome, Request, Terms


class Phase(Enum):
    """The part of a request that this worker runs."""

    BOTH = auto()
    CONTEXT = auto()  # the prompt and the first token
    GENERATION = auto()  # the rest, from KV that another worker computed
    ENCODING = auto()  # only an image's crop, for the worker that has the prompt


class RequestStatus(Enum):
    WAITING = auto()
    RECEIVING = auto()  # has room, and awaits its KV
    RUNNING = auto()
    DONE = auto()


_NEXT = {
    RequestStatus.WAITING: {RequestStatus.RECEIVING, RequestStatus.RUNNING, RequestStatus.DONE},
    RequestStatus.RECEIVING: {RequestStatus.RUNNING, RequestStatus.WAITING, RequestStatus.DONE},
    RequestStatus.RUNNING: {RequestStatus.WAITING, RequestStatus.DONE},
    RequestStatus.DONE: set(),
}


@dataclass(eq=False, slots=True)
class RecurrentState:
    """The blocks of a sequence's recurrent state, and its snapshots."""

    blocks: list[int]
    planned_until: int  # the snapshots up to this position have been chosen
    is_private: bool = False  # no other sequence or snapshot has its blocks
    pending: dict[int, list[int]] = field(default_factory=dict)  # by position: snapshots that a pass is yet to write
    in_answer: list[int] = field(default_factory=list)  # the positions of its cached snapshots after the prompt


@dataclass(eq=False, slots=True)
class Sequence:
    """The tokens and blocks of a choice, a beam, or the prompt that several of those share."""

    tokens: list[int]  # the prompt, then all that was generated, here or elsewhere
    choice: int = 0
    computed: int = 0  # tokens whose KV is in this worker's pool
    blocks: list[int] = field(default_factory=list)  # its block table
    keys: list[bytes] = field(default_factory=list)  # of the prefix cache: the root's, then each whole logical block's
    parent: "Sequence | None" = None  # the beam that it forked from, until the executor has been told
    state: RecurrentState | None = None  # if the model has one


CropKey = tuple[str, str, str]  # a crop's id, the version of the weights and the cache salt


@dataclass(eq=False)
class CropState:
    """An image crop on its way from pixels to embeddings. All the requests that have it share this."""

    key: CropKey
    crop: ImageCrop
    users: dict["RequestState", None] = field(default_factory=dict)
    pixels: bytes = field(default=b"", repr=False)  # from their arrival until the last slice is planned
    planned: int = 0  # of its tokens times the tower's stages
    embeddings: bytes = field(default=b"", repr=False)  # fp32
    is_cacheable: bool = True

    @property
    def first_user(self) -> "RequestState":
        return next(iter(self.users))


class EncodingSlice(NamedTuple):
    state: CropState
    pixels: bytes
    work: range  # counted as `CropState.planned` is
    cost: float  # in tokens of prefill


class Rank(NamedTuple):
    """A request's place in line. The lowest is admitted and prefilled first."""

    is_new: bool = True  # not resumed
    priority: float = 0
    turn: int = 0
    arrival: int = 0


@dataclass(eq=False)
class RequestState:
    request: Request
    phase: Phase
    terms: Terms = field(default_factory=Terms)
    rank: Rank = field(default_factory=Rank)
    arrived: float = 0.0  # at its router, on this worker's clock
    context_tokens: int = 0  # that its context phase covers: the prompt and a lone choice's tokens, less any tail
    sequences: list[Sequence] = field(default_factory=list)  # that have not ended
    ended: list[Sequence] = field(default_factory=list)  # and still hold blocks, which a running step may write to
    trunk: Sequence | None = None  # computes the prompt for several sequences, which then fork from it
    status: RequestStatus = RequestStatus.WAITING
    reservation: Reservation = field(init=False)  # from admission on
    kv_rank: int = 0  # whose pool it is in, under attention data parallelism
    known_tokens: int = 0  # of the prompt, whose KV was cached with or without a snapshot of the state after it
    snapshot_blocks: int = 0  # of its reservation, for pending snapshots
    has_begun: bool = False  # to compute, in this reservation
    cached_tokens: int | None = None  # of the prompt, when it first began
    cache_loads: list[CacheLoad] = field(default_factory=list)
    failed_loads: int = 0
    is_cacheable: bool = True
    is_head: bool = False  # the start of another worker's prompt, so its token is no part of an answer
    grammar: Future[Grammar] | None = None
    processors: list[LogitsProcessor] = field(default_factory=list)
    beams: BeamSearch | None = None
    crops: dict[ImageCrop, CropState] = field(default_factory=dict)  # those that it has yet to prefill

    def continue_after(self, generated: Generated) -> None:
        """Keeps the listed choices, each with its tokens so far."""
        for sequence in self.sequences:
            sequence.tokens[len(self.request.prompt) :] = generated.get(sequence.choice, [])
        self.sequences = [sequence for sequence in self.sequences if sequence.choice in generated]

    def start_over(self) -> None:
        """Forgets all KV, and keeps the tokens."""
        self.ended, self.has_begun, self.snapshot_blocks = [], False, 0
        self.sequences = [Sequence(sequence.tokens, sequence.choice, keys=sequence.keys) for sequence in self.sequences]
        self.trunk = Sequence(self.request.prompt) if len(self.sequences) > 1 else None
        if self.beams:
            self.beams.forget_steps()

    @property
    def active(self) -> list[Sequence]:
        """The sequences to schedule: the trunk until the prompt is computed, and then each choice or beam."""
        return [self.trunk] if self.trunk else self.sequences

    @property
    def lead(self) -> Sequence:
        """The sequence that has the prompt's KV first."""
        return self.active[0]

    @property
    def width(self) -> int:
        """The most sequences that can still have KV of their own."""
        if self.phase is Phase.CONTEXT:
            return 1
        return self.request.params.beam_width or len(self.sequences) + len(self.ended)

    @property
    def most_tokens(self) -> int:
        """The most KV that a sequence can ever have here. The last token's is never computed."""
        if self.phase is Phase.CONTEXT:
            return self.context_tokens
        return len(self.request.prompt) + self.request.params.max_tokens - 1

    @property
    def is_before_first_token(self) -> bool:
        return self.phase is not Phase.GENERATION and not self.has_tokens

    @property
    def has_tokens(self) -> bool:
        return len(self.sequences[0].tokens) > len(self.request.prompt)

    @property
    def awaits_handoff(self) -> bool:
        return self.phase is Phase.GENERATION and not self.has_begun

    @property
    def awaits_second_token(self) -> bool:
        """Whether another worker samples its first token, so that a long step here would show as a gap."""
        return self.awaits_handoff and self.context_tokens == len(self.lead.tokens)

    @property
    def scores_prompt(self) -> bool:
        return self.request.params.scores_prompt and self.is_before_first_token

    @property
    def goes_on_alone(self) -> bool:
        """Whether each sequence's next step runs on this worker, and follows from its own last token."""
        return self.phase is not Phase.CONTEXT and not self.beams and not self.scores_prompt

    @property
    def can_sample(self) -> bool:
        return self.grammar is None or self.grammar.done()

    def move_to(self, status: RequestStatus) -> None:
        assert status in _NEXT[self.status], f"{self.status} cannot become {status}"
        self.status = status


@dataclass(slots=True, eq=False)
class ScheduledChunk:
    req_state: RequestState
    sequence: Sequence
    start: int
    end: int
    samplers: list[Sequence]  # that draw their next token from its last position
    is_scored: bool = False  # the logits of all its positions are wanted
    is_ahead: bool = False  # planned while its sequence's last step ran; until `settle`, `end` is an upper bound
    room: int = 0  # for draft tokens after `end`
    encoding: EncodingSlice | None = None  # such a chunk has no tokens, and is the last of its step

    @property
    def is_decode(self) -> bool:
        """Whether a draft, or a chunk that is planned ahead, could follow this chunk."""
        return self.end - self.start == 1 and self.samplers == [self.sequence] and self.req_state.goes_on_alone

    def settle(self) -> None:
        """Fixes the position of a chunk that was planned ahead, once the step before it has been applied."""
        self.end = len(self.sequence.tokens)
        self.start = self.end - 1
        if self.req_state.status is RequestStatus.DONE or self.sequence not in self.req_state.sequences:
            self.start, self.samplers, self.room = self.end, [], 0


class ChunkOutput(NamedTuple):
    outcomes: list[Outcome]
    draft_tokens: int = 0
    accepted_tokens: int = 0
    embeddings: bytes = b""  # after a crop's last slice
