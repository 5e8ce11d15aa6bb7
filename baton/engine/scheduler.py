"""Decides who gets room and who computes how many tokens. It does no I/O and reads no clock."""

from collections import OrderedDict
from dataclasses import dataclass

from baton.engine.blocks import BlockPool, Holder
from baton.engine.sequence import Phase, Sequence, State
from baton.kernels.kv_layout import KVLayout


@dataclass(slots=True)
class Chunk:
    """One sequence's share of a step."""

    sequence: Sequence
    start: int
    end: int
    samples: bool  # it reaches the sequence's last token, so the next one is drawn


class Scheduler:
    """First come, first served. Admission reserves all that a request can need, so nothing is ever evicted."""

    def __init__(self, pool: BlockPool, layout: KVLayout, max_batch_size: int, max_num_tokens: int) -> None:
        self._pool = pool
        self._layout = layout
        self._max_batch_size = max_batch_size
        self._max_num_tokens = max_num_tokens
        self._waiting: OrderedDict[Sequence, None] = OrderedDict()
        self._admitted: dict[Sequence, None] = {}

    def add(self, sequence: Sequence) -> None:
        assert self._layout.blocks_for(sequence.most_tokens) <= self._pool.total
        self._waiting[sequence] = None

    def admit(self) -> list[Sequence]:
        admitted = []
        while self._waiting and len(self._admitted) < self._max_batch_size:
            sequence = next(iter(self._waiting))
            reservation = self._pool.reserve(self._layout.blocks_for(sequence.most_tokens))
            if reservation is None:
                break
            del self._waiting[sequence]
            self._admitted[sequence] = None
            sequence.reservation = reservation
            sequence.move_to(State.RECEIVING if sequence.phase is Phase.GENERATION else State.RUNNING)
            admitted.append(sequence)
        return admitted

    def plan(self) -> list[Chunk]:
        """Decodes get their token first, and prefill chunks fill the rest of the budget."""
        running = [sequence for sequence in self._admitted if sequence.state is State.RUNNING]
        running.sort(key=lambda sequence: len(sequence.tokens) - sequence.computed > 1)
        chunks, budget = [], self._max_num_tokens
        for sequence in running:
            # While its grammar compiles, a sequence computes all but its last token.
            end = min(len(sequence.tokens) - (not sequence.can_sample), sequence.computed + budget)
            if end > sequence.computed:
                sequence.reservation.grow_to(self._layout.blocks_for(end))
                chunks.append(Chunk(sequence, sequence.computed, end, end == len(sequence.tokens)))
                budget -= end - sequence.computed
        return chunks

    def received(self, sequence: Sequence) -> None:
        """The prompt's KV has arrived from another worker."""
        sequence.computed = len(sequence.request.prompt)
        sequence.move_to(State.RUNNING)

    def recompute(self, sequence: Sequence) -> None:
        """Its KV will not arrive. It starts again first in line, in fresh blocks: a read may still hit the old ones."""
        self._evict(sequence)
        sequence.phase = Phase.BOTH
        sequence.move_to(State.WAITING)
        self._waiting[sequence] = None
        self._waiting.move_to_end(sequence, last=False)

    def remove(self, sequence: Sequence) -> None:
        if sequence.state is State.WAITING:
            del self._waiting[sequence]
        else:
            self._evict(sequence)
        sequence.move_to(State.DONE)

    def _evict(self, sequence: Sequence) -> None:
        del self._admitted[sequence]
        sequence.reservation.release(Holder.SEQUENCE)
