"""Takes one worker's requests through steps. A step is `Engine.plan`, a run on the executor, and `Engine.apply`."""

from collections import deque
from collections.abc import Callable, Collection
from concurrent.futures import Future
from typing import Protocol

from baton.engine.beams import BeamSearch
from baton.engine.cache_loader import CacheLoader
from baton.engine.chunk_budget import Pacing
from baton.engine.encoder_cache import EncoderCache
from baton.engine.kv_cache_manager import KVCacheManager
from baton.engine.kv_ranks import KVRanks
from baton.engine.processors import LogitsProcessor
from baton.engine.request_state import ChunkOutput, Phase, RequestState, RequestStatus, ScheduledChunk, Sequence
from baton.engine.scheduler import Scheduler
from baton.errors import RequestError
from baton.grammars.interface import Grammar
from baton.kv_cache.block_pool import Holder
from baton.kv_cache.layout import KVLayout
from baton.models.vision_config import VisionConfig
from baton.protocol.request import BeamStep, Failure, Generated, GrammarSpec, Outcome, Request, Terms, Token
from baton.runner.settings import EngineSettings

_STATES_AHEAD = 4  # a running state, and the snapshots that a request usually leaves
_MOST_BYTES_AHEAD = 256 << 20


class Executor(Protocol):
    """The part of the model's executor that the engine calls between steps."""

    layout: KVLayout
    vocab_size: int
    hidden_size: int
    vision: VisionConfig | None

    def copy_block(self, source: int, target: int) -> None:
        """Copies a block at the start of the step that is being planned, before anything in it writes the source."""

    def expect_writes(self, blocks: range) -> None: ...

    def processors_named(self, names: tuple[str, ...]) -> list[LogitsProcessor]: ...


class Engine:
    """The requests of one worker, as a state machine with no I/O. They may be added and cancelled while a step runs."""

    def __init__(
        self,
        settings: EngineSettings,
        model: Executor,
        compile_grammar: Callable[[GrammarSpec], Future[Grammar]],
        pacing: Pacing | None = None,
    ) -> None:
        self.layout = model.layout
        self.kv = KVRanks(settings, model.layout, model.copy_block)
        times = pacing.times if pacing and not settings.tiers.always_loads else None
        self.loader = CacheLoader(self.kv, model.layout, times)
        self.images = EncoderCache(settings, model.vision)
        self.scheduler = Scheduler(self.kv, self.loader, self.images, settings, pacing)
        self.pacing, self.adapters = pacing, self.scheduler.adapters
        self.weights: Collection[str] = {""}  # the versions that a request may name
        self.req_states: dict[str, RequestState] = {}
        self.longest_request = settings.longest_request(model.layout)
        self.steps = 0
        self.overlapped_steps = 0
        self.draft_tokens = 0
        self.accepted_draft_tokens = 0
        self._under_way: deque[list[ScheduledChunk]] = deque()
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
        processors: list[LogitsProcessor] | None = None,
        terms: Terms | None = None,
        tail_tokens: int = 0,
    ) -> RequestState:
        """Queues a request, to continue after `generated`. `processors` replace those that the request names."""
        params = request.params
        req_state = RequestState(
            request, phase, terms or Terms(), beams=BeamSearch(params) if params.beam_width else None
        )
        req_state.sequences = [
            Sequence(list(request.prompt), choice) for choice in range(1 if req_state.beams else params.n)
        ]
        if generated:
            req_state.continue_after(generated)
        req_state.start_over()
        req_state.context_tokens = len(req_state.lead.tokens) - tail_tokens if req_state.sequences else 0
        self._check(req_state)
        assert request.id not in self.req_states
        req_state.processors = processors or self._model.processors_named(params.logits_processors)
        if request.grammar:
            req_state.grammar = self._compile_grammar(request.grammar)
        self.req_states[request.id] = req_state
        self.scheduler.add(req_state)
        return req_state

    def cancel(self, request_id: str, choice: int | None = None) -> None:
        """Cancels a whole request, or one of its choices."""
        req_state = self.req_states.get(request_id)
        if req_state and choice is None:
            self._end(req_state)
        elif req_state and not req_state.beams:
            for sequence in [sequence for sequence in req_state.sequences if sequence.choice == choice]:
                self._end_sequence(req_state, sequence)
            self._release_ended(req_state)

    def expect_pull(self, req_state: RequestState) -> None:
        """Gets memory ready while the other worker prefills: first writes to it would double the handoff's time."""
        tokens, held = req_state.context_tokens, req_state.lead.computed // self.layout.tokens_per_block
        count = len(self.layout.entries_read(held, self.layout.logical_blocks_for(tokens), tokens))
        self._expect_writes(self.kv.of(req_state), count + self.layout.state_blocks())

    def expect_loads(self) -> None:
        """Gets memory ready for a long prefix from a tier: first writes to it would take most of the load's time."""
        for kv in self.kv.managers:
            if stored := max((tier.store.capacity for tier in kv.tiers), default=0):
                longest = self.layout.blocks_needed(self.longest_request, self._max_num_tokens)
                self._expect_writes(kv, min(stored, longest, _MOST_BYTES_AHEAD // self.layout.block_bytes))

    def _expect_writes(self, kv: KVCacheManager, count: int) -> None:
        if blocks := kv.pool.newly_expected(count):
            self._model.expect_writes(blocks)

    def admit(self, now: float) -> list[RequestState]:
        self.loader.tick(now)
        return self.scheduler.admit()

    def reset_cache(self, then: Callable[[str | None], None]) -> None:
        """Empties the prefix cache and its tiers. Requests that hold KV go on, and leave none of it behind."""
        for req_state in self.req_states.values():
            req_state.is_cacheable &= req_state.status is RequestStatus.WAITING
        self.images.clear()
        self.loader.forget_cached()
        self.kv.clear(then)

    def take_over(
        self, req_state: RequestState, generated: Generated, beam_step: BeamStep | None, has_kv: bool
    ) -> None:
        """Continues after another worker's context phase, with the KV that came from it or else by recomputing that."""
        if not req_state.beams:
            req_state.continue_after(generated)
        if not req_state.sequences:
            self._end(req_state)
        elif has_kv:
            req_state.move_to(RequestStatus.RUNNING)
            req_state.has_begun = True
            self.kv.of(req_state).advance(req_state, req_state.lead, req_state.context_tokens)
            self.scheduler.shrink(req_state)  # some choices may have ended with their first token
            if beam_step:
                self._on_beam_step(req_state, req_state.lead, beam_step)
        else:
            self.scheduler.start_over(req_state)

    def plan(self) -> list[ScheduledChunk]:
        """Returns the next step's chunks, or none. Steps must be run and applied in the order of these calls."""
        chunks = []
        if len(self._under_way) < self._stages:
            chunks = self.scheduler.plan()
        elif self._overlaps and len(self._under_way) == 1:
            chunks = self.scheduler.plan_ahead(self._under_way[0])
        if chunks:
            if self._under_way:
                self.overlapped_steps += 1
            self._under_way.append(chunks)
        for req_state in {chunk.req_state for chunk in chunks}:
            req_state.reservation.hold(Holder.STEP)
        return chunks

    def apply(self, chunks: list[ScheduledChunk], outputs: list[ChunkOutput]) -> None:
        self.steps += 1
        if chunks:
            self._under_way.popleft()
        for req_state in dict.fromkeys(chunk.req_state for chunk in chunks):
            req_state.reservation.release(Holder.STEP)
        for chunk, output in zip(chunks, outputs, strict=True):
            if chunk.encoding:
                if output.embeddings:
                    self.images.on_encoded(chunk.encoding.state, output.embeddings)
                continue
            req_state = chunk.req_state
            self.prompt_tokens_computed += max(0, min(chunk.end, len(req_state.request.prompt)) - chunk.start)
            self.draft_tokens += output.draft_tokens
            self.accepted_draft_tokens += output.accepted_tokens
            if req_state.status is not RequestStatus.DONE and (
                not chunk.is_ahead or chunk.sequence in req_state.sequences
            ):
                self.kv.of(req_state).advance(req_state, chunk.sequence, chunk.end)
                self._apply_chunk(chunk, output.outcomes)
        for req_state in dict.fromkeys(chunk.req_state for chunk in chunks if chunk.req_state.ended):
            self._release_ended(req_state)
        for chunk in self._under_way[0] if self._under_way else ():
            if chunk.is_ahead:
                chunk.settle()
        if not self.req_states:
            for pool in self.kv.pools:
                pool.audit_counts()

    @property
    def is_stepping(self) -> bool:
        return bool(self._under_way)

    def weights_in_use(self) -> set[str]:
        stepping = (chunks[0].req_state for chunks in self._under_way)
        return {req_state.request.weights for req_state in (*self.req_states.values(), *stepping)}

    def take_outcomes(self) -> list[Outcome]:
        """Returns the outcomes since the last call. A request's last one comes once it has left `req_states`."""
        outcomes, self._outcomes = self._outcomes, []
        return outcomes

    def _apply_chunk(self, chunk: ScheduledChunk, outcomes: list[Outcome]) -> None:
        req_state, samplers = chunk.req_state, {sequence.choice: sequence for sequence in chunk.samplers}
        for outcome in outcomes:
            if req_state.status is RequestStatus.DONE:
                return
            if isinstance(outcome, Token):
                self._on_token(req_state, samplers[outcome.choice], outcome)
            elif isinstance(outcome, BeamStep) and req_state.phase is not Phase.CONTEXT:
                self._on_beam_step(req_state, chunk.samplers[0], outcome)
            else:
                self._outcomes.append(outcome)
                if isinstance(outcome, Failure):
                    self._end(req_state)
        if samplers and req_state.phase is Phase.CONTEXT and req_state.status is not RequestStatus.DONE:
            self._end(req_state)

    def _on_token(self, req_state: RequestState, sequence: Sequence, token: Token) -> None:
        if sequence in req_state.sequences:  # not cancelled meanwhile
            follows_accepted_draft = not req_state.trunk and sequence.computed == len(sequence.tokens) - 1
            if follows_accepted_draft:
                self.kv.of(req_state).advance(req_state, sequence, len(sequence.tokens), is_draft=True)
            sequence.tokens.append(token.id)
            self.tokens_generated += 0 if req_state.is_head else 1
            self._outcomes.append(token)
            if token.finish_reason:
                self._end_sequence(req_state, sequence)

    def _on_beam_step(self, req_state: RequestState, sequence: Sequence, step: BeamStep) -> None:
        assert req_state.beams
        chosen = req_state.beams.add(req_state.sequences.index(sequence), step)
        if chosen:
            self._branch(req_state, chosen)
            self.tokens_generated += len(chosen)
        elif chosen is not None:
            answers, wanted = req_state.beams.best(), req_state.request.params.n
            if len(answers) < wanted:
                problem = f"beam search found {len(answers)} answer(s) that the constraints admit, and n is {wanted}"
                self._outcomes.append(Failure(req_state.request.id, problem, 400))
            else:
                self._outcomes += [token for answer in answers for token in answer]
            self._end(req_state)

    def _branch(self, req_state: RequestState, chosen: list[tuple[int, int]]) -> None:
        """Replaces the beams with their chosen children. A first child takes its parent's place, and others fork."""
        parents, childless = req_state.sequences, dict.fromkeys(req_state.sequences)
        req_state.sequences = []
        for parent in (parents[index] for index, _ in chosen):
            child = parent
            if parent not in childless:
                child = Sequence(list(parent.tokens), parent=parent)
                self.kv.of(req_state).fork(req_state, parent, child)
            childless.pop(parent, None)
            req_state.sequences.append(child)
        for child, (_, token) in zip(req_state.sequences, chosen, strict=True):
            child.tokens.append(token)
        for parent in childless:
            self.kv.of(req_state).drop(req_state, parent)

    def _end_sequence(self, req_state: RequestState, sequence: Sequence) -> None:
        if len(req_state.sequences) == 1:
            self._end(req_state)
        else:
            req_state.sequences.remove(sequence)
            req_state.ended.append(sequence)

    def _release_ended(self, req_state: RequestState) -> None:
        if req_state.status is RequestStatus.WAITING:
            req_state.ended.clear()
        elif req_state.status is not RequestStatus.DONE:
            stepping = {chunk.sequence for chunks in self._under_way for chunk in chunks}
            self.scheduler.release_ended(
                req_state, [sequence for sequence in req_state.ended if sequence not in stepping]
            )

    def _end(self, req_state: RequestState) -> None:
        del self.req_states[req_state.request.id]
        self.scheduler.remove(req_state)
        # A snapshot into memory that was never used would double its step's time.
        self._expect_writes(self.kv.of(req_state), _STATES_AHEAD * self.layout.state_blocks())
        self.expect_loads()

    def _check(self, req_state: RequestState) -> None:
        """Refuses a request that would take the kernels outside the model or the pool, since they check no bounds."""
        request, table = req_state.request, req_state.request.prompt_table
        if request.weights not in self.weights:
            raise RequestError("this worker is asleep, or lacks the weights that the request began with", status=503)
        if request.adapter and not self.adapters.slots:
            raise RequestError("this worker takes no LoRA adapters; start it with enable_lora", "model")
        if table and len(table.data) != 4 * table.rows * self._model.hidden_size:
            raise RequestError(f"a prompt table's rows must be {self._model.hidden_size} wide")
        if table and self._max_table_rows is not None and table.rows > self._max_table_rows:
            raise RequestError(
                f"the prompt table has {table.rows} rows, and a request may have {self._max_table_rows} "
                "(max_prompt_embedding_table_size divided by max_batch_size)"
            )
        if request.images:
            self.images.check(request, req_state.phase)
        ids = self._model.vocab_size + (table.rows if table else 0)
        if not request.prompt or any(not 0 <= min(s.tokens) <= max(s.tokens) < ids for s in req_state.sequences):
            raise RequestError(f"a prompt needs at least one token, with ids from 0 to {ids - 1}")
        if request.source_tokens > self._max_num_tokens:
            raise RequestError(
                f"an encoder takes its input in one step: this one has {request.source_tokens} tokens, and this "
                f"worker's max_num_tokens is {self._max_num_tokens}"
            )
        if not all(0 <= token < self._model.vocab_size for token, _ in request.params.logit_bias):
            raise RequestError("logit_bias names a token outside the vocabulary")
        longest = max((len(sequence.tokens) for sequence in req_state.sequences), default=0)
        if not 0 < longest < len(request.prompt) + request.params.max_tokens:
            raise RequestError("max_tokens leaves nothing to generate")
        if not 0 < req_state.context_tokens <= len(req_state.lead.tokens):
            raise RequestError("a context phase needs at least one of the prompt's tokens")
        if (tokens := req_state.most_tokens + 1) > self.longest_request:
            raise RequestError(f"the request needs {tokens} tokens, and this worker's limit is {self.longest_request}")
        kv = self.kv.of(req_state)
        if (blocks := kv.blocks_needed(req_state, req_state.most_tokens)) > kv.pool.total:
            raise RequestError(
                f"{req_state.width} sequences of up to {tokens} tokens need {blocks} KV blocks, and this worker's "
                f"pool has {kv.pool.total}; lower max_tokens or n"
            )
