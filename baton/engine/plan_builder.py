"""Turns the scheduler's chunks into a `StepPlan`, so that the model's thread shares no state with the engine."""

import itertools
from dataclasses import dataclass, field

from baton.engine.request_state import RequestState, RequestStatus, ScheduledChunk, Sequence
from baton.engine.sampling_batch import Hooks
from baton.kv_cache.span_state import SpanState
from baton.runner.plan import NewSequence, PlannedChunk, StepPlan, TableUpdate


@dataclass(slots=True)
class _Sent:
    id: int
    blocks: list[int] = field(default_factory=list)


class PlanBuilder:
    """Remembers what the executor has been sent. The engine's thread calls it as soon as a step is scheduled."""

    def __init__(self) -> None:
        self.copies: list[tuple[int, int]] = []  # for the next plan
        self._ids = itertools.count(1)
        self._sent: dict[RequestState, dict[Sequence, _Sent]] = {}

    def build(self, chunks: list[ScheduledChunk]) -> tuple[StepPlan, dict[int, Hooks]]:
        """Returns the plan, and beside it the code of each new request, by the id of its first sequence."""
        plan, hooks = StepPlan(copies=self.copies), dict[int, Hooks]()
        self.copies = []
        for req_state in dict.fromkeys(chunk.req_state for chunk in chunks):
            if not self._is_up_to_date(req_state):
                self._add_sequences(req_state, plan, hooks)
        for chunk in chunks:
            sent = self._sent[chunk.req_state]
            own, blocks = sent[chunk.sequence], chunk.sequence.blocks
            if blocks != own.blocks:
                first = len(own.blocks) if blocks[: len(own.blocks)] == own.blocks else 0
                own.blocks[first:] = changed = blocks[first:]
                plan.tables.append(TableUpdate(own.id, first, changed))
            tokens = [] if chunk.is_ahead else chunk.sequence.tokens[chunk.start : chunk.end]
            samplers = [sent[sampler].id for sampler in chunk.samplers]
            planned = PlannedChunk(own.id, chunk.start, tokens, samplers, chunk.is_scored, chunk.is_decode, chunk.room)
            planned.kv_rank = chunk.req_state.kv_rank
            if chunk.req_state.crops:
                planned.image_rows = _image_rows(chunk)
            if state := chunk.sequence.state:
                planned.state = SpanState(list(state.blocks), 0, 0, list(state.pending.items()))
            plan.chunks.append(planned)
        for req_state in [req_state for req_state in self._sent if not self._is_up_to_date(req_state)]:
            sent = self._sent[req_state]
            running = {req_state.trunk, *req_state.sequences} if req_state.status is RequestStatus.RUNNING else set()
            plan.dropped += [sent.pop(sequence).id for sequence in list(sent) if sequence not in running]
            if not sent:
                del self._sent[req_state]
        return plan, hooks

    def _is_up_to_date(self, req_state: RequestState) -> bool:
        """Whether the executor has just the sequences that the request runs, as in nearly every decode step."""
        is_forked = req_state.status is RequestStatus.RUNNING and not req_state.trunk
        return is_forked and [*self._sent.get(req_state, ())] == req_state.sequences

    def _add_sequences(self, req_state: RequestState, plan: StepPlan, hooks: dict[int, Hooks]) -> None:
        """Adds all of a request's new sequences at once, so that a beam forks before its parent moves on."""
        sent, request = self._sent.setdefault(req_state, {}), req_state.request
        for sequence in (req_state.trunk, *req_state.sequences):
            if sequence is None or sequence in sent:
                continue
            new = NewSequence(next(self._ids), None, 0, sequence.choice, sequence.tokens[len(request.prompt) :])
            if sequence.parent in sent:
                new.sibling, new.is_fork = sent[sequence.parent].id, True
            elif sent:
                new.sibling = next(iter(sent.values())).id
            else:
                new.request, new.cached_tokens = request, req_state.cached_tokens or 0
                hooks[new.id] = Hooks(req_state.grammar, req_state.processors)
            sent[sequence], sequence.parent = _Sent(new.id), None
            plan.new_sequences.append(new)


def _image_rows(chunk: ScheduledChunk) -> bytes:
    parts = []
    for crop, state in chunk.req_state.crops.items():
        row_bytes, rows = len(state.embeddings) // crop.tokens, memoryview(state.embeddings)
        first, end = (row_bytes * max(0, position - crop.start) for position in (chunk.start, chunk.end))
        parts.append(rows[first:end])
    return b"".join(parts)
