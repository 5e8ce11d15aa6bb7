"""Runs a step's plan: any drafts, one forward pass on the model runner, and the sampler."""

import itertools
import threading
from collections.abc import Callable, Collection
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import torch

from baton.engine.drafting.interface import Draft
from baton.engine.drafting.open import open_drafter
from baton.engine.drafting.payoff import PassTimes
from baton.engine.drafting.speculator import Speculator
from baton.engine.plan_builder import PlanBuilder
from baton.engine.pooler import Pooler
from baton.engine.processors import LogitsProcessor, for_one_request, load_processor
from baton.engine.request_state import ChunkOutput, ScheduledChunk
from baton.engine.routed_experts import add_routed_experts
from baton.engine.sampler import Sampler
from baton.engine.sampling_batch import Hooks, RunningChunk, SamplingBatch
from baton.engine.step_times import measure_costs
from baton.errors import RequestError
from baton.kernels.interface import NUMERICS_VERSION, Forward, Penalties, SampleSpec
from baton.kernels.noise import some_tokens
from baton.kv_cache.span_state import trial_state
from baton.protocol.identity import numerics_id_of, short_hash
from baton.protocol.request import Request, Sampling
from baton.protocol.step_costs import StepCosts
from baton.runner.model_runner import ModelRunner, StartedPass, within_gpu_memory
from baton.runner.plan import NewSequence, PlannedChunk, StepPlan, TableUpdate
from baton.runner.settings import EngineSettings


@dataclass
class RunningStep:
    plan: StepPlan
    hooks: dict[int, Hooks]
    copied: Future[None] | None  # resolved once the plan's block copies are made
    chunks: list[RunningChunk] = field(default_factory=list)  # without those that ended after they were planned
    drafts: list[Draft] = field(default_factory=list)
    started: StartedPass | None = None
    encode: Callable[[], bytes] | None = None  # runs a slice of an image, after the pass


class StepExecutor:
    """The model's side of a step. The engine's thread calls `step_of`; one other may call `begin` and `finish`."""

    def __init__(
        self,
        settings: EngineSettings,
        open_runner: Callable[[], ModelRunner],
        num_tokens: int,
        stop_tokens: Collection[int],
        encode: Callable[[str], list[int]] = lambda _: [],
    ) -> None:
        """Loads the model and any drafter. `encode` tokenizes the text that a grammar forces, to draft it."""
        # A mistyped processor is found before the weights are read.
        self._processors = {name: load_processor(name, path) for name, path in settings.logits_processors.items()}
        self.runner = runner = open_runner()
        config, kernels = runner.config, runner.kernels
        self.kernels, self.layout, self.cache = kernels, runner.layout, runner.cache
        self.config_id = config.identity
        self.vocab_size, self.hidden_size, self.vision = config.vocab_size, config.hidden_size, runner.vision
        self._num_tokens = min(num_tokens, config.vocab_size)
        self._model_facts = config.identity, settings.dtype, self._num_tokens, sorted(stop_tokens)
        self.model_id = self.weights_id(runner.digests)
        self._settings = settings
        self.numerics_id = self.numerics_id_for(self.model_id)
        self.handles = {self.model_id: 0}  # the runner's, for each version of the weights
        self._sampler = sampler = Sampler(kernels, self._num_tokens, stop_tokens)
        self._pooler = None if config.product == "text" else Pooler(config)
        self._iterations = itertools.count()
        self._plans, self._batch = PlanBuilder(), SamplingBatch(runner.batch)
        self._copied: Future[None] | None = None  # of the last step that had copies
        self._in_order = threading.RLock()  # new work must not overtake what was deferred, as an abandon its read
        self.speculator: Speculator | None = None
        if settings.speculation:
            with runner.closed_on_error(), within_gpu_memory():
                drafter = open_drafter(settings, runner, sampler.guess, self._num_tokens)
            self.speculator = Speculator(drafter, sampler.constraints, encode, self._num_tokens)

    @property
    def forward(self) -> Forward:
        return self.runner.forward

    def weights_id(self, digests: dict[str, str]) -> str:
        return short_hash(sorted(digests.items()), *self._model_facts)

    def numerics_id_for(self, weights_id: str) -> str:
        return numerics_id_of(weights_id, self._settings.kv_dtype, self.kernels.family, NUMERICS_VERSION)

    def warm_up(self) -> None:
        """Compiles or loads every kernel that a request can reach."""
        settings = self._settings
        with self.runner.closed_on_error(), within_gpu_memory():
            self.runner.warm_up(self._num_tokens)
            if self.runner.config.kind != "decoder":
                self._try_pass([PlannedChunk(0, 0, [0], logit_rows=1 if self._pooler else 0)])
            if not self._pooler:
                self._try_sampling(self._try_step(1, 1))
            if self.speculator and settings.speculation:
                self.speculator.drafter.warm_up(settings.speculation.adapts)
                if settings.speculation.adapts:
                    times = PassTimes.measured(lambda rows: self._try_step(rows, rows, True), settings.max_num_tokens)
                    self.speculator.times, self.speculator.attention_share = times, self._attention_share

    def measure_costs(self) -> StepCosts | None:
        """Times a few passes, before the pool is in use. An encoder has no steps to size."""
        if self._pooler:
            return None
        token_bytes = self.layout.groups * self.layout.block_bytes / self.layout.tokens_per_block
        config, formats = self.runner.config, (self._settings.dtype, self._settings.quantization)
        weight_bytes = config.layer_bytes_used(1, *formats) + config.head_bytes(*formats)
        limits = self._settings.max_num_tokens, self._settings.max_batch_size
        with self.runner.closed_on_error(), within_gpu_memory():
            return measure_costs(self._try_step, *limits, self._attention_share, token_bytes / weight_bytes)

    @property
    def _attention_share(self) -> float:
        """The arithmetic of attending to one key, over that of a row's products."""
        config = self.runner.config
        return config.pair_products / config.active_parameters

    @property
    def _trial_source_tokens(self) -> int:
        return 0 if self.runner.config.kind == "decoder" else 1

    def _try_pass(self, chunks: list[PlannedChunk]) -> torch.Tensor:
        sequence = NewSequence(0, Request("trial", [0], Sampling(1), source_tokens=self._trial_source_tokens))
        plan = StepPlan(chunks, [sequence], [TableUpdate(0, 0, list(range(self.layout.groups)))])
        self.runner.batch.update(plan)
        return self.runner.start(plan)(None)

    def _try_step(self, rows: int, logit_rows: int, are_drafts: bool = False) -> torch.Tensor:
        start, layout = self._trial_source_tokens, self.layout
        tokens = some_tokens(rows, self._num_tokens)
        # Each span reads and writes a whole state, so rows that stand for a prompt or a draft go together.
        alone, size = 0 if are_drafts else logit_rows, layout.tokens_per_block if layout.state else 1
        chunks = []
        for first, end in itertools.pairwise([*range(alone), *range(alone, rows, size), rows]):
            drawn, state = max(0, min(end, logit_rows) - first), trial_state(layout, layout.groups, end - first)
            chunks.append(PlannedChunk(0, start, tokens[first:end], logit_rows=drawn, state=state))
        self.kernels.sample(logits := self._try_pass(chunks), [SampleSpec(0)], self._num_tokens)
        return logits

    def _try_sampling(self, logits: torch.Tensor) -> None:
        """Uses every sampling kernel on whole logits. A rank's own warm-up sees only its share of their width."""
        copies, ids, one = self.kernels.copy_rows(logits, [0]), np.arange(1), np.ones(1, np.float32)
        self.kernels.penalize(copies, {0: Penalties(ids, one[0], ids, one, one[0], ids, one)})
        self.kernels.sample(logits, [SampleSpec(0, 1.0, logprobs=1, processed=copies[0])], self._num_tokens)

    def copy_block(self, source: int, target: int) -> None:
        self._plans.copies.append((source, target))

    def after_copies(self, work: Callable[[], None]) -> None:
        """Calls `work` once pending block copies are made, since their sources are free for a transfer to write."""
        with self._in_order:
            if self._copied and not self._copied.done():
                self._copied.add_done_callback(lambda _: work())
            else:
                work()

    def expect_writes(self, blocks: range) -> None:
        self.runner.expect_writes(blocks)

    def step_of(self, chunks: list[ScheduledChunk]) -> RunningStep:
        """Builds the plan of chunks that have just been scheduled."""
        encoding = chunks[-1].encoding
        plan, hooks = self._plans.build(chunks[:-1] if encoding else chunks)
        plan.weights = self.handles[chunks[0].req_state.request.weights or self.model_id]
        if plan.copies:
            self._copied = Future()
        step = RunningStep(plan, hooks, self._copied if plan.copies else None)
        if encoding:
            weights = encoding.state.first_user.request.weights
            encoder, tower = self.runner.image_encoder, self.runner.tower_of(self.handles[weights or self.model_id])
            assert encoder and tower
            step.encode = partial(encoder.run, tower, encoding.state.crop, encoding.pixels, encoding.work)
        return step

    def begin(self, step: RunningStep) -> None:
        """Drafts, and sends the plan to any other ranks. Earlier pipeline stages set to work at once."""
        step.chunks = self._batch.update(step.plan, step.hooks)
        if self.speculator:
            self.speculator.drafter.begin_step(step.plan.copies)
            step.drafts = self.speculator.draft(step.chunks)
        for chunk in step.chunks:
            planned = chunk.planned
            planned.tokens += chunk.draft
            planned.logit_rows = self._pooler.rows_for(chunk.req_state.request) if self._pooler else chunk.logit_rows
        live = [chunk.planned for chunk in step.chunks]
        assert live or not step.plan.copies, "a step that is planned ahead has no copies"
        step.started = self.runner.start(
            replace(step.plan, chunks=live, iteration=next(self._iterations) if live else None)
        )

    def finish(self, step: RunningStep) -> list[ChunkOutput]:
        outputs = {}
        if step.chunks and step.started:
            results = (self._pooler or self._sampler).sample(step.chunks, step.started)
            add_routed_experts(self.runner, step.chunks, results)
            for chunk, outcomes in zip(step.chunks, results, strict=True):
                outputs[chunk.planned.sequence] = ChunkOutput(outcomes, len(chunk.draft), chunk.accepted)
            if self.speculator:
                self.speculator.learn(step.drafts)
                self.speculator.drafter.follow(step.chunks)
        encoded = [ChunkOutput([], embeddings=step.encode())] if step.encode else []
        self.kernels.finish()  # a chunk that draws no token has not been waited for, and its blocks are offered next
        if step.copied:
            with self._in_order:
                step.copied.set_result(None)
        return [outputs.get(planned.sequence) or ChunkOutput([]) for planned in step.plan.chunks] + encoded

    def run(self, chunks: list[ScheduledChunk]) -> list[ChunkOutput]:
        self.begin(step := self.step_of(chunks))
        return self.finish(step)

    @property
    def progress(self) -> int:
        """A count that rises while a step runs. Any thread may read it."""
        return self.runner.progress + self._sampler.rows_processed

    def processors_named(self, names: tuple[str, ...]) -> list[LogitsProcessor]:
        for name in names:
            if name not in self._processors:
                known = ", ".join(self._processors) or "none"
                raise RequestError(f"no logits processor is named {name!r}; registered: {known}", "logits_processors")
        return for_one_request(self._processors[name] for name in names)
