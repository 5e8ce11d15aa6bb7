"""The model on its kernels: from a step's chunks to their outcomes."""

import contextlib
import hashlib
from collections.abc import Collection, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch

from baton.engine.processors import Processor, for_one_request, load_processor
from baton.engine.sampler import Sampler
from baton.engine.scheduler import Chunk
from baton.engine.settings import SCORED_ROWS, EngineSettings
from baton.errors import RequestError, SetupError, first_line
from baton.kernels.interface import NUMERICS_VERSION, Draw, Kernels, Span, VirtualTokens
from baton.models.checkpoint import Checkpoint, Weights
from baton.models.config import read_model_config
from baton.models.decoder import Decoder
from baton.models.weight_files import files_stamp
from baton.protocol.request import Outcome


@contextlib.contextmanager
def _within_gpu_memory() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        advice = "lower free_gpu_memory_fraction or max_num_tokens, or stop what else is using it"
        raise SetupError(f"the GPU has too little free memory; {advice} ({first_line(error)})") from None


class ModelRunner:
    """`run` may be called from a thread of its own."""

    @_within_gpu_memory()
    def __init__(
        self,
        settings: EngineSettings,
        kernels: Kernels,
        num_tokens: int,
        stop_tokens: Collection[int],
        weights: Weights | None = None,
    ) -> None:
        """`weights` stand in for the folder's checkpoint."""
        self._processors = {name: load_processor(name, path) for name, path in settings.logits_processors.items()}
        folder = Path(settings.model_folder)
        config = read_model_config(folder)
        self.kernels = kernels
        self.config_id = config.identity
        self.vocab_size, self.hidden_size = config.vocab_size, config.hidden_size
        self.layout = config.kv_layout(settings.tokens_per_block, settings.kv_dtype)
        checkpoint = weights or Checkpoint(folder, settings.dtype)
        name = None if weights else _short_hash(files_stamp(folder), config.identity, settings.dtype)
        with kernels.sharing(name) if name else contextlib.nullcontext():
            model = Decoder(config, checkpoint, kernels, settings.longest_request(self.layout))
        self.cache = kernels.allocate_cache(self.layout, settings.num_blocks)
        self._num_tokens = min(num_tokens, config.vocab_size)
        self.model_id = _short_hash(
            checkpoint.identity, config.identity, settings.dtype, self._num_tokens, sorted(stop_tokens)
        )
        self.numerics_id = _short_hash(self.model_id, settings.kv_dtype, kernels.family, NUMERICS_VERSION)
        self.forward = kernels.prepare(
            partial(model.forward, cache=self.cache), settings.max_num_tokens, settings.max_batch_size + SCORED_ROWS
        )
        self._sampler = Sampler(kernels, self._num_tokens, stop_tokens)

    @_within_gpu_memory()
    def warm_up(self) -> None:
        """Compiles or loads every kernel that a request can reach."""
        self.kernels.warm_up(self.forward, self.cache, self._num_tokens)
        logits = self.forward([Span([0], 0, range(self.layout.groups), 1)])
        self.kernels.sample(logits, [Draw(0)], self._num_tokens)

    def run(self, chunks: list[Chunk]) -> list[list[Outcome]]:
        results = self._sampler.sample(chunks, partial(self.forward, [self._span(chunk) for chunk in chunks]))
        self.kernels.finish()  # a chunk that draws no token has not been waited for, and its blocks are offered next
        return results

    @property
    def progress(self) -> int:
        """A count that rises while a step runs. Any thread may read it."""
        return self.kernels.progress + self._sampler.rows_processed

    def copy_block(self, source: int, target: int) -> None:
        self.kernels.copy_block(self.cache, source, target)

    def expect_writes(self, blocks: range) -> None:
        self.kernels.expect_writes(self.cache, blocks)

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


def _short_hash(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]
