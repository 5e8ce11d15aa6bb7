"""The jobs of one worker, taken through steps. A step is `plan`, then `ModelRunner.run`, then `apply`."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Protocol

from baton.engine.beams import BeamSearch
from baton.engine.blocks import Holder
from baton.engine.chunk import Chunk
from baton.engine.job import Job, Phase, Sequence, State
from baton.engine.processors import Processor
from baton.engine.scheduler import Scheduler
from baton.engine.settings import EngineSettings
from baton.engine.tables import BlockTables
from baton.errors import RequestError
from baton.grammars.interface import Grammar
from baton.kernels.kv_layout import KVLayout
from baton.protocol.request import BeamStep, Failure, Generated, GrammarSpec, Outcome, Priority, Request, Token


class Model(Protocol):
    """What the engine needs of its model between steps."""

    layout: KVLayout
    vocab_size: int
    hidden_size: int

    def copy_block(self, source: int, target: int) -> None:
        """For the step that is being planned. Whatever is written to the source afterwards, the copy does not have."""

    def expect_writes(self, blocks: range) -> None: ...

    def processors_named(self, names: tuple[str, ...]) -> list[Processor]: ...


class Engine:
    """A plain state machine. Requests may be added and cancelled while a step runs."""

    def __init__(
        self, settings: EngineSettings, model: Model, compile_grammar: Callable[[GrammarSpec], Future[Grammar]]
    ) -> None:
        self.layout = model.layout
        self.tables = BlockTables(settings, model.layout, model.copy_block)
        self.pool = self.tables.pool
        self.scheduler = Scheduler(self.tables, settings)
        self.jobs: dict[str, Job] = {}
        self.longest_request = settings.longest_request(model.layout)
        self.steps = 0
        self.overlapped_steps = 0
        self.draft_tokens = 0
        self.accepted_draft_tokens = 0
        self._under_way: deque[list[Chunk]] = deque()
        self._stages = settings.parallel.pipeline
        self._overlaps = settings.overlaps and self._stages == 1  # a pipeline plans while it runs in any case
        self.prompt_tokens_computed = 0
        self.tokens_generated = 0
        self._outcomes: list[Outcome] = []
        self._max_table_rows = settings.max_prompt_table_rows
        self._max_num_tokens = settings.max_num_tokens
        self._model = model
        self._compile_grammar = compile_grammar

    def add(
        self,
        request: Request,
        phase: Phase = Phase.BOTH,
        generated: Generated | None = None,
        processors: list[Processor] | None = None,
        priority: Priority = Priority.NORMAL,
    ) -> Job:
        """`processors` stand in for those that the request names. A beam search always starts from its prompt."""
        params = request.params
        job = Job(request, phase, priority, beams=BeamSearch(params) if params.beam_width else None)
        job.sequences = [Sequence(list(request.prompt), choice) for choice in range(1 if job.beams else params.n)]
        if generated:
            job.continue_after(generated)
        job.start_over()
        job.context_tokens = len(job.lead.tokens) if job.sequences else 0
        self._check(job)
        assert request.id not in self.jobs
        job.processors = processors or self._model.processors_named(params.logits_processors)
        if request.grammar:
            job.grammar = self._compile_grammar(request.grammar)
        self.jobs[request.id] = job
        self.scheduler.add(job)
        return job

    def cancel(self, request_id: str, choice: int | None = None) -> None:
        """The whole request, or one of its choices."""
        job = self.jobs.get(request_id)
        if job and choice is None:
            self._end(job)
        elif job and not job.beams:
            for sequence in [sequence for sequence in job.sequences if sequence.choice == choice]:
                self._end_sequence(job, sequence)
            self._release_ended(job)

    def expect_pull(self, job: Job) -> None:
        """Gets memory ready while the other worker prefills: first writes to it would double the handoff's time."""
        tokens, held = job.context_tokens, job.lead.computed // self.layout.tokens_per_block
        count = len(self.layout.entries_read(held, self.layout.stretches_for(tokens), tokens))
        if blocks := self.pool.unused_among_next(count):
            self._model.expect_writes(blocks)

    def take_over(self, job: Job, generated: Generated, beam_step: BeamStep | None, has_kv: bool) -> None:
        """Goes on from another worker's context phase, with the KV that came from it or by computing that again."""
        if not job.beams:
            job.continue_after(generated)
        if not job.sequences:
            self._end(job)
        elif has_kv:
            job.move_to(State.RUNNING)
            job.has_begun = True
            self.tables.advance(job, job.lead, job.context_tokens)
            self.scheduler.release_ended(job, [])  # those that ended with their first token
            if beam_step:
                self._on_beam_step(job, job.lead, beam_step)
        else:
            self.scheduler.start_over(job)

    def plan(self) -> list[Chunk]:
        """Call it until it is empty. Steps run, and are applied, in the order in which they were planned."""
        chunks = []
        if len(self._under_way) < self._stages:
            chunks = self.scheduler.plan()
        elif self._overlaps and len(self._under_way) == 1:
            chunks = self.scheduler.plan_ahead(self._under_way[0])
        if chunks:
            self.overlapped_steps += bool(self._under_way)
            self._under_way.append(chunks)
        for job in {chunk.job for chunk in chunks}:
            if not job.steps:
                job.reservation.hold(Holder.STEP)
            job.steps += 1
        return chunks

    def apply(self, chunks: list[Chunk], results: list[list[Outcome]]) -> None:
        self.steps += 1
        if chunks:
            self._under_way.popleft()
        for job in dict.fromkeys(chunk.job for chunk in chunks):
            job.steps -= 1
            if not job.steps:
                job.reservation.release(Holder.STEP)
        for chunk, outcomes in zip(chunks, results, strict=True):
            job = chunk.job
            self.prompt_tokens_computed += max(0, min(chunk.end, len(job.request.prompt)) - chunk.start)
            self.draft_tokens += len(chunk.draft)
            self.accepted_draft_tokens += chunk.accepted
            if job.state is not State.DONE and (not chunk.is_ahead or chunk.sequence in job.sequences):
                self.tables.advance(job, chunk.sequence, chunk.end)
                self._apply_chunk(chunk, outcomes)
        for job in dict.fromkeys(chunk.job for chunk in chunks if chunk.job.ended):
            self._release_ended(job)
        if not self.jobs:
            self.pool.audit_counts()

    @property
    def is_stepping(self) -> bool:
        return bool(self._under_way)

    def take_outcomes(self) -> list[Outcome]:
        """All that is to be told since the last call. A request's last outcome comes once it has left `jobs`."""
        outcomes, self._outcomes = self._outcomes, []
        return outcomes

    def _apply_chunk(self, chunk: Chunk, outcomes: list[Outcome]) -> None:
        job, samplers = chunk.job, {sequence.choice: sequence for sequence in chunk.samplers}
        for outcome in outcomes:
            if job.state is State.DONE:
                return
            if isinstance(outcome, Token):
                self._on_token(job, samplers[outcome.choice], outcome)
            elif isinstance(outcome, BeamStep) and job.phase is not Phase.CONTEXT:
                self._on_beam_step(job, chunk.samplers[0], outcome)
            else:
                self._outcomes.append(outcome)
                if isinstance(outcome, Failure):
                    self._end(job)
        if samplers and job.phase is Phase.CONTEXT and job.state is not State.DONE:
            self._end(job)

    def _on_token(self, job: Job, sequence: Sequence, token: Token) -> None:
        if sequence in job.sequences:  # not cancelled meanwhile
            if not job.trunk and sequence.computed == len(sequence.tokens) - 1:  # the one before was an accepted draft
                self.tables.advance(job, sequence, len(sequence.tokens))
            sequence.tokens.append(token.id)
            self.tokens_generated += 1
            self._outcomes.append(token)
            if token.finish_reason:
                self._end_sequence(job, sequence)

    def _on_beam_step(self, job: Job, sequence: Sequence, step: BeamStep) -> None:
        assert job.beams
        chosen = job.beams.add(job.sequences.index(sequence), step)
        if chosen:
            self._branch(job, chosen)
            self.tokens_generated += len(chosen)
        elif chosen is not None:
            answers, wanted = job.beams.best(), job.request.params.n
            if len(answers) < wanted:
                problem = f"beam search found {len(answers)} answer(s) that the constraints admit, and n is {wanted}"
                self._outcomes.append(Failure(job.request.id, problem, 400))
            else:
                self._outcomes += [token for answer in answers for token in answer]
            self._end(job)

    def _branch(self, job: Job, chosen: list[tuple[int, int]]) -> None:
        """A beam's first child takes its place, and the others fork from it."""
        parents, childless = job.sequences, dict.fromkeys(job.sequences)
        job.sequences = []
        for parent in (parents[index] for index, _ in chosen):
            child = parent
            if parent not in childless:
                child = Sequence(list(parent.tokens), matcher=parent.matcher.fork() if parent.matcher else None)
                self.tables.fork(job, parent, child)
            childless.pop(parent, None)
            job.sequences.append(child)
        for child, (_, token) in zip(job.sequences, chosen, strict=True):
            child.tokens.append(token)
        for parent in childless:
            job.reservation.drop_table(parent.blocks)

    def _end_sequence(self, job: Job, sequence: Sequence) -> None:
        if len(job.sequences) == 1:
            self._end(job)
        else:
            job.sequences.remove(sequence)
            job.ended.append(sequence)

    def _release_ended(self, job: Job) -> None:
        if job.state is State.WAITING:
            job.ended.clear()
        elif job.state is not State.DONE:
            stepping = {chunk.sequence for chunks in self._under_way for chunk in chunks}
            self.scheduler.release_ended(job, [sequence for sequence in job.ended if sequence not in stepping])

    def _end(self, job: Job) -> None:
        del self.jobs[job.request.id]
        self.scheduler.remove(job)

    def _check(self, job: Job) -> None:
        """Kernels check no bounds, so what would take them outside the model or the pool stops here."""
        request, table = job.request, job.request.prompt_table
        if table and len(table.data) != 4 * table.rows * self._model.hidden_size:
            raise RequestError(f"a prompt table's rows must be {self._model.hidden_size} wide")
        if table and self._max_table_rows is not None and table.rows > self._max_table_rows:
            raise RequestError(
                f"the prompt table has {table.rows} rows, and a request may have {self._max_table_rows} "
                "(max_prompt_embedding_table_size divided by max_batch_size)"
            )
        ids = self._model.vocab_size + (table.rows if table else 0)
        if not request.prompt or any(not 0 <= min(s.tokens) <= max(s.tokens) < ids for s in job.sequences):
            raise RequestError(f"a prompt needs at least one token, with ids from 0 to {ids - 1}")
        if request.source_tokens > self._max_num_tokens:
            raise RequestError(
                f"an encoder takes its input in one step: this one has {request.source_tokens} tokens, and this "
                f"worker's max_num_tokens is {self._max_num_tokens}"
            )
        if not all(0 <= token < self._model.vocab_size for token, _ in request.params.logit_bias):
            raise RequestError("logit_bias names a token outside the vocabulary")
        longest = max((len(sequence.tokens) for sequence in job.sequences), default=0)
        if not 0 < longest < len(request.prompt) + request.params.max_tokens:
            raise RequestError("max_tokens leaves nothing to generate")
        if (tokens := job.most_tokens + 1) > self.longest_request:
            raise RequestError(f"the request needs {tokens} tokens, and this worker's limit is {self.longest_request}")
        if (blocks := self.tables.blocks_needed(job, job.most_tokens)) > self.pool.total:
            raise RequestError(
                f"{job.width} sequences of up to {tokens} tokens need {blocks} KV blocks, and this worker's pool has "
                f"{self.pool.total}; lower max_tokens or n"
            )
