"""The model on its kernels: from a step's chunks to their outcomes."""

from collections.abc import Callable, Collection
from functools import partial

import numpy as np
import torch

from baton.engine.processors import Processor, for_one_request, load_processor
from baton.engine.sampler import Sampler
from baton.engine.scheduler import Chunk
from baton.engine.settings import EngineSettings
from baton.engine.shard import Shard, StartedPass, short_hash, within_gpu_memory
from baton.errors import RequestError
from baton.kernels.interface import NUMERICS_VERSION, Draw, Span, VirtualTokens
from baton.protocol.request import Outcome

StartedStep = Callable[[], list[list[Outcome]]]


class ModelRunner:
    """A step may be finished on a thread of its own."""

    def __init__(
        self, settings: EngineSettings, open_shard: Callable[[], Shard], num_tokens: int, stop_tokens: Collection[int]
    ) -> None:
        # A mistyped processor is found before the weights are read.
        self._processors = {name: load_processor(name, path) for name, path in settings.logits_processors.items()}
        self.shard = shard = open_shard()
        config, kernels = shard.config, shard.kernels
        self.kernels, self.layout, self.cache, self.forward = kernels, shard.layout, shard.cache, shard.forward
        self.copy_block, self.expect_writes = shard.copy_block, shard.expect_writes
        self.config_id = config.identity
        self.vocab_size, self.hidden_size = config.vocab_size, config.hidden_size
        self._num_tokens = min(num_tokens, config.vocab_size)
        self.model_id = short_hash(
            sorted(shard.digests.items()), config.identity, settings.dtype, self._num_tokens, sorted(stop_tokens)
        )
        self.numerics_id = short_hash(self.model_id, settings.kv_dtype, kernels.family, NUMERICS_VERSION)
        self._sampler = Sampler(kernels, self._num_tokens, stop_tokens)

    @within_gpu_memory()
    def warm_up(self) -> None:
        """Compiles or loads every kernel that a request can reach."""
        self.shard.warm_up(self._num_tokens)
        logits = self.shard.start([Span([0], 0, range(self.layout.groups), 1)])(None)
        self.kernels.sample(logits, [Draw(0)], self._num_tokens)

    def start(self, chunks: list[Chunk]) -> StartedStep:
        """Earlier pipeline stages begin at once. Steps are finished in the order in which they were started."""
        return partial(self._finish, chunks, self.shard.start([self._span(chunk) for chunk in chunks]))

    def run(self, chunks: list[Chunk]) -> list[list[Outcome]]:
        return self.start(chunks)()

    def _finish(self, chunks: list[Chunk], started: StartedPass) -> list[list[Outcome]]:
        results = self._sampler.sample(chunks, started)
        self.kernels.finish()  # a chunk that draws no token has not been waited for, and its blocks are offered next
        return results

    @property
    def progress(self) -> int:
        """A count that rises while a step runs. Any thread may read it."""
        return self.shard.progress + self._sampler.rows_processed

    def processors_named(self, names: tuple[str, ...]) -> list[Processor]:
        for name in names:
            if name not in self._processors:
                known = ", ".join(self._processors) or "none"
                raise RequestError(f"no logits processor is named {name!r}; registered: {known}", "logits_processors")
        return for_one_request(self._processors[name] for name in names)

    def _span(self, chunk: Chunk) -> Span:
        span = Span(
            chunk.sequence.tokens[chunk.start : chunk.end], chunk.start, chunk.sequence.blocks, chunk.logit_rows
        )
        if table := chunk.job.request.prompt_table:
            offsets = [offset for offset, token in enumerate(span.tokens) if token >= self.vocab_size]
            rows = np.frombuffer(table.data, np.float32).reshape(table.rows, self.hidden_size)
            if offsets:
                own = rows[[span.tokens[offset] - self.vocab_size for offset in offsets]]
                span.virtual = VirtualTokens(offsets, torch.from_numpy(own))
        return span
