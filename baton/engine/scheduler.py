"""Decides who gets room and who computes how many tokens. It does no I/O and reads no clock.

First come, first served: only the head of the queue is ever looked at, so a long queue costs nothing, and the
oldest job is never paused, so nothing starves.
"""

from collections import OrderedDict

from baton.engine.blocks import Holder
from baton.engine.chunk import Chunk
from baton.engine.job import Job, Phase, Sequence, State
from baton.engine.settings import SCORED_ROWS, EngineSettings
from baton.engine.tables import BlockTables
from baton.protocol.request import Priority

_DECODE = -1  # before every priority
BORROWED_TOKENS = 64  # of a step that has decodes, the most that goes to the other role's prompts


class Scheduler:
    """Admission reserves what a job needs now or, unless the settings overcommit, all that it can need."""

    def __init__(self, tables: BlockTables, settings: EngineSettings) -> None:
        self.pauses = 0
        self._tables = tables
        self._overcommits = settings.overcommits
        self._max_num_tokens = settings.max_num_tokens
        # With no more sequences than tokens, every decode gets its token and a prefill still gets at least one.
        self._seats = min(settings.max_batch_size, settings.max_num_tokens)
        self._seats_taken = 0
        self._max_draft_tokens = settings.speculation.max_draft_tokens if settings.speculation else 0
        self._stages = settings.parallel.pipeline
        self._waiting: OrderedDict[Job, None] = OrderedDict()
        self._ahead: OrderedDict[Job, None] = OrderedDict()  # of those, since they have had their turn once
        self._admitted: dict[Job, int] = {}  # oldest first, with its seats
        self._short_of_room: set[Job] = set()

    @property
    def queued(self) -> int:
        return len(self._waiting) + len(self._ahead)

    def add(self, job: Job) -> None:
        (self._waiting if job.priority is Priority.NORMAL else self._ahead)[job] = None

    def admit(self) -> list[Job]:
        admitted = []
        while (queue := self._ahead or self._waiting) and self._seats_taken < self._seats and not self._short_of_room:
            job = next(iter(queue))
            if not self._tables.reserve(job, self._tokens_to_hold(job)):
                break
            del queue[job]
            self._admitted[job] = job.width
            self._seats_taken += job.width
            job.move_to(State.RECEIVING if job.phase is Phase.GENERATION else State.RUNNING)
            admitted.append(job)
        return admitted

    def plan(self) -> list[Chunk]:
        """Decodes get their token first, and prefill chunks fill the rest of the budget."""
        work = [(job, s) for job in self._runnable() for s in self._in_turn(job) if s.computed < len(s.tokens)]
        del work[self._seats :]
        work.sort(key=lambda pair: _DECODE if len(pair[1].tokens) - pair[1].computed == 1 else pair[0].priority)
        if self._stages > 1:
            work = self._share_of_one_stage(work)
        has_decodes = False
        chunks: list[Chunk] = []
        budget, scored_rows = self._max_num_tokens, SCORED_ROWS
        source_budget = self._max_num_tokens  # an encoder has a pass of its own, which takes each input whole
        for job, sequence in work:
            if not budget:
                break
            if len(sequence.tokens) - sequence.computed == 1:
                has_decodes = True
            elif has_decodes and job.priority is Priority.BORROWED:
                budget = min(budget, BORROWED_TOKENS)
            if not job.has_begun:
                self._begin(job)
            start, is_scored = sequence.computed, job.scores_prompt
            if start < (source := job.request.source_tokens):
                if (source_budget := source_budget - source) < 0:  # and no later input overtakes it
                    continue
                budget += source
            # While its grammar compiles, a sequence computes all but its last token.
            last = len(sequence.tokens) - (not job.can_sample)
            end = min(last, start + (min(budget, scored_rows) if is_scored else budget))
            if end > start:
                self._tables.make_writable(sequence, end)
                ready = job.sequences if sequence is job.trunk else [sequence]
                samplers = [other for other in ready if len(other.tokens) == end]
                chunks.append(Chunk(job, sequence, start, end, samplers, is_scored))
                budget -= end - start
                scored_rows -= (end - start) * is_scored
        self._make_room_for_drafts(chunks, min(budget, scored_rows))
        return chunks

    def plan_ahead(self, running: list[Chunk]) -> list[Chunk]:
        """The step after one that is under way. It is empty unless all that can run is in that step, and decoding."""
        sequences = [s for job in self._admitted if job.state is State.RUNNING for s in job.active]
        live = [chunk for chunk in running if chunk.job.state is State.RUNNING and chunk.sequence in chunk.job.active]
        if len(live) < len(sequences) or not all(chunk.is_ahead or chunk.is_decode for chunk in live):
            return []
        chunks = []
        for chunk in live:
            job, sequence = chunk.job, chunk.sequence
            if len(sequence.tokens) < job.most_tokens:  # or the step under way draws its last token
                end = min(job.most_tokens, len(sequence.tokens) + chunk.room + 1)
                if not self._can_hold(job, sequence, end):
                    return []
                chunks.append(Chunk(job, sequence, end - 1, end, [sequence], is_ahead=True))
        for chunk in chunks:
            self._tables.make_writable(chunk.sequence, chunk.end)
        self._make_room_for_drafts(chunks, min(self._max_num_tokens - len(chunks), SCORED_ROWS))
        return chunks

    def _in_turn(self, job: Job) -> list[Sequence]:
        """The last job admitted may have more sequences than there were seats. Its shortest ones go first."""
        if self._seats_taken <= self._seats:
            return job.active
        return sorted(job.active, key=lambda sequence: len(sequence.tokens))

    def _make_room_for_drafts(self, chunks: list[Chunk], rows: int) -> None:
        """From what prefills have left of the step. No job is paused for a draft."""
        decodes = [chunk for chunk in chunks if chunk.is_decode] if self._max_draft_tokens else []
        for taken, chunk in enumerate(decodes):
            room = min(self._max_draft_tokens, -(-rows // (len(decodes) - taken)), chunk.job.most_tokens - chunk.end)
            if room and self._can_hold(chunk.job, chunk.sequence, chunk.end + room):
                self._tables.make_writable(chunk.sequence, chunk.end + room)
                chunk.room, rows = room, rows - room

    def _can_hold(self, job: Job, sequence: Sequence, end: int) -> bool:
        """A sliding window's reservation allows for one step's worth of tokens beyond those computed."""
        if end - sequence.computed > self._max_num_tokens:
            return False
        longest = max(end, *(len(other.tokens) for other in job.sequences)) if self._overcommits else 0
        return not longest or job.reservation.grow_to(self._tables.blocks_needed(job, longest))

    def release_ended(self, job: Job, ended: list[Sequence]) -> None:
        """Frees the seats and blocks of choices that have ended, and that no running step writes to."""
        self._tables.leave_in_cache(job, ended)
        for sequence in ended:
            job.ended.remove(sequence)
            if sequence.blocks:  # it has none before it forks from the trunk
                job.reservation.drop_table(sequence.blocks)
        held_tokens = max(map(self._tables.tokens_held, [*job.active, *job.ended]))
        job.reservation.shrink_to(self._tables.blocks_needed(job, max(held_tokens, self._tokens_to_hold(job))))
        self._seats_taken -= self._admitted[job] - job.width
        self._admitted[job] = job.width

    def start_over(self, job: Job) -> None:
        """It goes first in line, to be computed in fresh blocks: a read may still hit the old ones."""
        self._evict(job)
        job.start_over()
        job.phase = Phase.BOTH
        job.move_to(State.WAITING)
        self._ahead[job] = None
        self._ahead.move_to_end(job, last=False)

    def remove(self, job: Job) -> None:
        if job.state is State.WAITING:
            del (self._ahead if job in self._ahead else self._waiting)[job]
        else:
            self._evict(job)
        job.move_to(State.DONE)

    def _share_of_one_stage(self, work: list[tuple[Job, Sequence]]) -> list[tuple[Job, Sequence]]:
        """A pipeline runs as many steps at once as it has stages, each of other jobs. They share out the decodes."""

        def decodes(job: Job) -> int:
            return sum(len(sequence.tokens) - sequence.computed == 1 for sequence in job.active)

        room = -(-sum(decodes(job) for job in self._admitted if job.state is State.RUNNING) // self._stages)
        kept = set()
        for job in dict.fromkeys(job for job, _ in work):
            if room > 0 or not decodes(job):
                kept.add(job)
                room -= decodes(job) * job.can_sample
        return [pair for pair in work if pair[0] in kept]

    def _begin(self, job: Job) -> None:
        self._tables.reuse(job)
        job.has_begun = True
        if job.cached_tokens is None and job.is_before_first_token:
            job.cached_tokens = job.lead.computed

    def _runnable(self) -> list[Job]:
        """A job that has outgrown its room pauses the youngest others. With none left, it sits the step out."""
        running = [job for job in self._admitted if job.state is State.RUNNING and not job.steps]
        if not self._overcommits:
            return running
        self._short_of_room.clear()
        # A context phase is never paused: its blocks may be under a lease, and it is soon over.
        pausable = [job for job in running if job.phase is not Phase.CONTEXT]
        while pausable:
            job = pausable.pop(0)
            needed = self._tables.blocks_needed(job, self._tokens_to_hold(job))
            while not job.reservation.grow_to(needed):
                if not pausable:
                    self._short_of_room.add(job)
                    break
                self.pauses += 1
                self.start_over(pausable.pop())
        return [job for job in running if job.state is State.RUNNING and job not in self._short_of_room]

    def _tokens_to_hold(self, job: Job) -> int:
        return max(len(sequence.tokens) for sequence in job.sequences) if self._overcommits else job.most_tokens

    def _evict(self, job: Job) -> None:
        self._seats_taken -= self._admitted.pop(job)
        self._short_of_room.discard(job)
        self._tables.leave_in_cache(job, [*job.active, *job.ended])
        job.reservation.release(Holder.JOB)
