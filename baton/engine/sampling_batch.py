"""What the model's thread keeps of each running sequence, for the sampler and the drafters.

This state may be a step ahead of the engine's, since a step can be planned before the last one has drawn its tokens.
"""

from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from baton.engine.processors import LogitsProcessor
from baton.engine.token_bans import TokenBans
from baton.grammars.interface import Grammar, Matcher
from baton.protocol.request import Request
from baton.runner.plan import PersistentBatch, PlannedChunk, StepPlan


class Hooks(NamedTuple):
    """A request's compiled grammar and logits processors. They are code, so they travel beside a plan."""

    grammar: Future[Grammar] | None
    processors: list[LogitsProcessor]


@dataclass(eq=False)
class CachedRequestState:
    request: Request
    cached_tokens: int
    grammar: Future[Grammar] | None
    processors: list[LogitsProcessor]
    prompt_ids: np.ndarray | None = None  # each once, where a penalty needs them
    bans: TokenBans | None = None  # built at the first draw that needs it

    @property
    def has_beams(self) -> bool:
        return self.request.params.beam_width > 0


@dataclass(eq=False)
class CachedSequence:
    choice: int
    tokens: list[int]  # the prompt, and every token drawn so far. A prompt table's ids are beyond the vocabulary
    matcher: Matcher | None = None  # built when this worker first samples for the sequence
    blocks: list[int] = field(default_factory=list)  # its table in the persistent batch
    has_ended: bool = False
    is_dropped: bool = False
    settled: int = 0  # the position of its recurrent state, once a pass has moved that


@dataclass(eq=False, slots=True)
class RunningChunk:
    """A planned chunk, with the state that its ids stand for."""

    planned: PlannedChunk
    req_state: CachedRequestState
    sequence: CachedSequence
    start: int
    end: int
    samplers: list[CachedSequence]
    draft: list[int] = field(default_factory=list)
    accepted: int = 0  # of the draft

    @property
    def logit_rows(self) -> int:
        if self.planned.is_scored:
            return self.end - self.start
        return 1 + len(self.draft) if self.samplers else 0


class SamplingBatch:
    def __init__(self, batch: PersistentBatch) -> None:
        self._batch = batch
        self._running: dict[int, tuple[CachedRequestState, CachedSequence]] = {}

    def update(self, plan: StepPlan, hooks: dict[int, Hooks]) -> list[RunningChunk]:
        """Applies a plan here and to the persistent batch, and returns its chunks that have anything to compute."""
        self._batch.update(plan)
        for new in plan.new_sequences:
            if new.request:
                req_state, matcher = CachedRequestState(new.request, new.cached_tokens, *hooks[new.id]), None
            else:
                req_state, sibling = self._running[new.sibling]
                matcher = sibling.matcher.fork() if new.is_fork and sibling.matcher else None
            tokens, blocks = req_state.request.prompt + new.generated, self._batch.tables[new.id]
            self._running[new.id] = req_state, CachedSequence(new.choice, tokens, matcher, blocks)
        for dropped in plan.dropped:
            self._running.pop(dropped)[1].is_dropped = True
        chunks = []
        for planned in plan.chunks:
            req_state, sequence = self._running[planned.sequence]
            if planned.tokens:  # a beam's last token was chosen by the engine, and is news here
                sequence.tokens += planned.tokens[len(sequence.tokens) - planned.start :]
            elif sequence.has_ended:
                continue
            else:
                planned.start, planned.tokens = len(sequence.tokens) - 1, sequence.tokens[-1:]
            samplers = [self._running[sampler][1] for sampler in planned.samplers]
            end = planned.start + len(planned.tokens)
            if state := planned.state:
                state.held, state.settled, sequence.settled = sequence.settled or planned.start, end, end
            chunks.append(RunningChunk(planned, req_state, sequence, planned.start, end, samplers))
        return chunks
