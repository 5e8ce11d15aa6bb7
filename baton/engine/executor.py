"""The model on its kernels: from a step's chunks to their outcomes."""

import itertools
import threading
from collections.abc import Callable, Collection
from concurrent.futures import Future
from dataclasses import dataclass, field

from baton.engine.chunk import ScheduledChunk
from baton.engine.drafting.interface import Draft
from baton.engine.drafting.payoff import PassTimes
from baton.engine.drafting.select import open_drafter
from baton.engine.drafting.speculator import Speculator
from baton.engine.pooler import Pooler
from baton.engine.processors import LogitsProcessor, for_one_request, load_processor
from baton.engine.sampler import Sampler
from baton.errors import RequestError
from baton.kernels.interface import NUMERICS_VERSION, SampleSpec, TokenSpan
from baton.protocol.request import Outcome
from baton.runner.model_runner import Copies, ModelRunner, StartedPass, short_hash, within_gpu_memory
from baton.runner.settings import EngineSettings
from baton.runner.spans import trial_spans, with_table


@dataclass
class RunningStep:
    chunks: list[ScheduledChunk]
    copies: Copies
    copied: Future[None] | None
    live: list[ScheduledChunk] = field(
        default_factory=list
    )  # without those whose sequence ended after they were planned
    drafts: list[Draft] = field(default_factory=list)
    started: StartedPass | None = None


class StepExecutor:
    """`begin` and `finish` may be called from a thread of their own, each in the order of the steps."""

    def __init__(
        self,
        settings: EngineSettings,
        open_shard: Callable[[], ModelRunner],
        num_tokens: int,
        stop_tokens: Collection[int],
        encode: Callable[[str], list[int]] = lambda _: [],
    ) -> None:
        """`encode` makes drafts of the text that a grammar forces."""
        # A mistyped processor is found before the weights are read.
        self._processors = {name: load_processor(name, path) for name, path in settings.logits_processors.items()}
        self.shard = shard = open_shard()
        config, kernels = shard.config, shard.kernels
        self.kernels, self.layout, self.cache, self.forward = kernels, shard.layout, shard.cache, shard.forward
        self.config_id = config.identity
        self.vocab_size, self.hidden_size = config.vocab_size, config.hidden_size
        self._num_tokens = min(num_tokens, config.vocab_size)
        self.model_id = short_hash(
            sorted(shard.digests.items()), config.identity, settings.dtype, self._num_tokens, sorted(stop_tokens)
        )
        self.numerics_id = short_hash(self.model_id, settings.kv_dtype, kernels.family, NUMERICS_VERSION)
        self._settings = settings
        self._sampler = sampler = Sampler(kernels, self._num_tokens, stop_tokens)
        self._pooler = None if config.product == "text" else Pooler(config)
        self._iterations = itertools.count()
        self._copies: list[tuple[int, int]] = []
        self._copied: Future[None] | None = None  # of the last step that had copies
        self._in_order = threading.RLock()  # new work must not overtake what was deferred, as an abandon its read
        self.speculator: Speculator | None = None
        if settings.speculation:
            with shard.closed_on_error(), within_gpu_memory():
                drafter = open_drafter(settings, shard, sampler.guess, self._num_tokens)
            self.speculator = Speculator(drafter, sampler.constraints, encode, self._num_tokens)

    def warm_up(self) -> None:
        """Compiles or loads every kernel that a request can reach."""
        settings, config = self._settings, self.shard.config

        blocks, source = range(self.layout.groups), int(config.kind != "decoder")

        def run(rows: int) -> None:
            logits = self.shard.start(trial_spans(rows, blocks, source))(None)
            self.kernels.sample(logits, [SampleSpec(0)], self._num_tokens)

        with self.shard.closed_on_error(), within_gpu_memory():
            self.shard.warm_up(self._num_tokens)
            if source:
                self.shard.start([TokenSpan([0], 0, blocks, int(self._pooler is not None), source=source)])(None)
            if not self._pooler:
                run(1)
            if self.speculator and settings.speculation:
                self.speculator.drafter.warm_up(settings.speculation.adapts)
                if settings.speculation.adapts:
                    self.speculator.times = PassTimes.measured(run, settings.max_num_tokens)
                    self.speculator.attention_share = (
                        2 * config.layers * config.heads * config.head_dim / config.parameters
                    )

    def copy_block(self, source: int, target: int) -> None:
        self._copies.append((source, target))

    def after_copies(self, work: Callable[[], None]) -> None:
        """A copy is made as its step begins, but its source is free at once. No transfer into it may come first."""
        with self._in_order:
            if self._copied and not self._copied.done():
                self._copied.add_done_callback(lambda _: work())
            else:
                work()

    def expect_writes(self, blocks: range) -> None:
        self.shard.expect_writes(blocks)

    def step_of(self, chunks: list[ScheduledChunk]) -> RunningStep:
        """On the engine's thread, as soon as they are planned."""
        copies, self._copies = self._copies, []
        if copies:
            self._copied = Future()
        return RunningStep(chunks, copies, self._copied if copies else None)

    def begin(self, step: RunningStep) -> None:
        """Drafts, and sets any earlier pipeline stages to work."""
        step.live = [chunk for chunk in step.chunks if chunk.settle()]
        if self.speculator:
            self.speculator.drafter.begin_step(step.copies)
            step.drafts = self.speculator.draft(step.live)
        assert step.live or not step.copies, "a step that is planned ahead has no copies"
        if step.live:
            spans = [self._span(chunk) for chunk in step.live]
            step.started = self.shard.start(spans, step.copies, next(self._iterations))

    def finish(self, step: RunningStep) -> list[list[Outcome]]:
        outcomes = (self._pooler or self._sampler).sample(step.live, step.started) if step.started else []
        results = dict(zip(step.live, outcomes, strict=True))
        if self.speculator and step.live:
            self.speculator.learn(step.drafts)
            self.speculator.drafter.follow(step.live)
        self.kernels.finish()  # a chunk that draws no token has not been waited for, and its blocks are offered next
        if step.copied:
            with self._in_order:
                step.copied.set_result(None)
        return [results.get(chunk, []) for chunk in step.chunks]

    def run(self, chunks: list[ScheduledChunk]) -> list[list[Outcome]]:
        self.begin(step := self.step_of(chunks))
        return self.finish(step)

    @property
    def progress(self) -> int:
        """A count that rises while a step runs. Any thread may read it."""
        return self.shard.progress + self._sampler.rows_processed

    def processors_named(self, names: tuple[str, ...]) -> list[LogitsProcessor]:
        for name in names:
            if name not in self._processors:
                known = ", ".join(self._processors) or "none"
                raise RequestError(f"no logits processor is named {name!r}; registered: {known}", "logits_processors")
        return for_one_request(self._processors[name] for name in names)

    def _span(self, chunk: ScheduledChunk) -> TokenSpan:
        tokens = chunk.sequence.seen[chunk.start : chunk.end] + chunk.draft
        request = chunk.req_state.request
        span = TokenSpan(tokens, chunk.start, chunk.sequence.blocks, chunk.logit_rows, source=request.source_tokens)
        if self._pooler and request.encoding:
            span.logit_rows, span.second_segment = self._pooler.rows_for(request), request.encoding.second_segment
        return with_table(span, request.prompt_table, self.vocab_size)
