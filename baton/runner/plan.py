"""A step's plan as plain data, and the persistent batch that each rank keeps up to date from it.

A plan holds only what has changed since the step before, so every plan must be applied, in order.
"""

from dataclasses import dataclass, field

from baton.kv_cache.span_state import SpanState
from baton.protocol.request import Request


@dataclass(slots=True)
class NewSequence:
    """A sequence that joins the batch. A request's first has the `request`, and its others name a `sibling`."""

    id: int
    request: Request | None
    sibling: int = 0
    choice: int = 0
    generated: list[int] = field(default_factory=list)  # its tokens after the prompt
    is_fork: bool = False  # a beam that branches off its sibling
    cached_tokens: int = 0  # of the prompt


@dataclass(slots=True)
class TableUpdate:
    sequence: int
    first_entry: int
    blocks: list[int]  # replace the block table from that entry on


@dataclass(slots=True)
class PlannedChunk:
    """Consecutive tokens of one sequence. The executor adds any draft tokens before the ranks get the plan."""

    sequence: int
    start: int
    tokens: list[int]  # none yet if it was planned ahead: it then runs the token that the step before draws
    samplers: list[int] = field(default_factory=list)  # the sequences that draw from its last position
    is_scored: bool = False  # the logits of all its positions are wanted
    is_decode: bool = False
    room: int = 0  # for draft tokens
    logit_rows: int = 0  # set by the executor
    state: SpanState | None = None  # the executor sets its positions
    kv_rank: int = 0
    image_rows: bytes = field(default=b"", repr=False)  # the fp32 embeddings of its tokens that lie in images


@dataclass(slots=True)
class StepPlan:
    chunks: list[PlannedChunk] = field(default_factory=list)
    new_sequences: list[NewSequence] = field(default_factory=list)
    tables: list[TableUpdate] = field(default_factory=list)
    dropped: list[int] = field(default_factory=list)  # sequences that ended or were preempted
    copies: list[tuple[int, int]] = field(default_factory=list)  # (source, target) blocks to copy before the pass
    iteration: int | None = None  # None in a trial pass at start-up
    weights: int = 0  # the runner's handle of the version that all its chunks use


class PersistentBatch:
    """The request and the block table of each running sequence, by its id."""

    def __init__(self) -> None:
        self.requests: dict[int, Request] = {}
        self.tables: dict[int, list[int]] = {}

    def update(self, plan: StepPlan) -> None:
        for new in plan.new_sequences:
            self.requests[new.id], self.tables[new.id] = new.request or self.requests[new.sibling], []
        for update in plan.tables:
            self.tables[update.sequence][update.first_entry :] = update.blocks
        for sequence in plan.dropped:
            del self.requests[sequence], self.tables[sequence]
