"""The weights and the KV pool that one process holds: the whole model's, or one rank's part."""

import contextlib
import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import torch

from baton.errors import SetupError, first_line
from baton.kernels.interface import Forward, Kernels, KVCache, Rows, TokenSpan
from baton.kv_cache.spec import CacheSpec
from baton.models.bert import Bert
from baton.models.bert_config import BertConfig
from baton.models.config import read_model_config
from baton.models.decoder import Decoder
from baton.models.eagle_config import read_eagle_config
from baton.models.forward_context import ForwardContext, Peers
from baton.models.parts import divide
from baton.models.t5 import T5
from baton.models.t5_config import T5Config
from baton.models.weights.checkpoint import Checkpoint, Weights
from baton.models.weights.files import files_stamp
from baton.models.weights.loader import Loader
from baton.runner.inspector import Inspector
from baton.runner.settings import SCORED_ROWS, EngineSettings
from baton.runner.spans import split_sources, with_working_blocks

# Finishes a pass and returns its logits. The calling thread does the argument once the pass is under way.
StartedPass = Callable[[Callable[[], None] | None], torch.Tensor]
Copies = Sequence[tuple[int, int]]  # of blocks, from and to, before a pass


def short_hash(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


@contextlib.contextmanager
def within_gpu_memory() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        advice = "lower free_gpu_memory_fraction or max_num_tokens, or stop what else is using it"
        raise SetupError(f"the GPU has too little free memory; {advice} ({first_line(error)})") from None


def _load(load: Loader, max_positions: int) -> Decoder | Bert | T5:
    if isinstance(load.config, BertConfig):
        return Bert(load, load.config)
    return T5(load, load.config, max_positions) if isinstance(load.config, T5Config) else Decoder(load, max_positions)


class ModelRunner:
    @within_gpu_memory()
    def __init__(
        self,
        settings: EngineSettings,
        kernels: Kernels,
        weights: Weights | None = None,
        rank: int = 0,
        peers: Peers | None = None,
    ) -> None:
        """`weights` stand in for the folder's checkpoint."""
        folder, parallel = Path(settings.model_folder), settings.parallel
        self.kernels = kernels
        self.config = config = read_model_config(folder)
        self.part = part = divide(config, parallel.tensor, parallel.pipeline)[rank]
        self.layout = config.kv_layout(settings.tokens_per_block, settings.kv_dtype)  # of the whole model
        checkpoint = weights or Checkpoint(folder, settings.dtype, rank % parallel.tensor, parallel.tensor)
        name = None if weights else short_hash(files_stamp(folder), config.identity, settings.dtype, part)
        with kernels.sharing(name) if name else contextlib.nullcontext():
            model = _load(Loader(config, checkpoint, kernels, part), settings.longest_request(self.layout))
        self.digests = checkpoint.digests
        self._encoder = model if isinstance(model, Bert) else None
        # Before a pass, a later stage's residual stream is put here, and so are an encoder's embeddings.
        is_fed = self._encoder is not None or 0 not in part.layers
        self.incoming = kernels.place(torch.zeros(settings.max_num_tokens * is_fed, config.hidden_size))
        if self._encoder:
            space = replace(self.layout, specs=(CacheSpec(len(part.kv_heads), config.head_dim),))
            inputs = min(settings.max_batch_size, settings.max_num_tokens)
            self.cache = kernels.allocate_cache(space, space.logical_blocks_for(settings.max_num_tokens) + inputs)
        else:
            self.cache = kernels.allocate_cache(part.of_layout(self.layout), settings.num_blocks)
        self.max_logit_rows = settings.max_num_tokens if self._encoder else settings.max_batch_size + SCORED_ROWS
        is_whole_table = len(part.hidden) == config.hidden_size and 0 in part.layers
        self.embedding = model.embedding if isinstance(model, Decoder) and is_whole_table else None
        speculation = settings.speculation
        is_tapped = speculation and speculation.drafter == "Eagle3"
        tapped = (
            read_eagle_config(Path(speculation.model_folder), config).tapped_layers if speculation and is_tapped else ()
        )
        # The residual stream as it enters those layers, side by side, for each row of the last pass.
        self.features = kernels.place(torch.zeros(settings.max_num_tokens, len(tapped) * config.hidden_size))
        self.step_features = self.features  # of the last step, which a pipeline cuts into several passes
        taps = dict(zip(tapped, self.features.split(config.hidden_size, 1), strict=False))
        self._inspector = None
        if debug := settings.debug:
            place = Path(debug.folder, f"rank-{rank}" * (parallel.ranks > 1))
            self._inspector = Inspector(debug, kernels, place, settings.dtype, len(part.heads))
        cache, around = self.cache, (part, config.head_dim, self.incoming, peers, taps, self._inspector)

        def prepare(forward: Callable[[ForwardContext, KVCache], Rows]) -> Forward:
            limits = settings.max_num_tokens, self.max_logit_rows
            return kernels.prepare(lambda ops: forward(ForwardContext(ops, *around), cache), *limits)

        self.forward = prepare(model.forward)
        self._encode = prepare(model.encode) if isinstance(model, T5) else None

    @within_gpu_memory()
    def warm_up(self, num_tokens: int) -> None:
        if self._encode:
            self.kernels.warm_up(self._encode, self.cache, 0)
        self.kernels.warm_up(self.forward, self.cache, 0 if self._encoder else num_tokens)

    def start(self, spans: Sequence[TokenSpan], copies: Copies = (), iteration: int | None = None) -> StartedPass:
        """Passes are finished in the order in which they were started. Only a trial has no `iteration`."""
        for source, target in copies:
            self.kernels.copy_block(self.cache, source, target)
        sources, spans = self.split(spans)

        def finish(meanwhile: Callable[[], None] | None) -> torch.Tensor:
            with self.inspecting(iteration):
                self.encode(sources)
                return self.run_pass(spans, meanwhile) if spans else self.incoming.new_empty(0, self.config.vocab_size)

        return finish

    def split(self, spans: Sequence[TokenSpan]) -> tuple[Sequence[TokenSpan], Sequence[TokenSpan]]:
        """For `encode`, and for `run_pass`."""
        return split_sources(spans) if self._encode else ((), spans)

    def inspecting(self, iteration: int | None) -> contextlib.AbstractContextManager[None]:
        return self._inspector.step(iteration) if self._inspector else contextlib.nullcontext()

    def encode(self, sources: Sequence[TokenSpan]) -> None:
        if self._encode and sources:
            if self._inspector:
                self._inspector.begin_pass(sources)
            self._encode(sources)

    def run_pass(self, spans: Sequence[TokenSpan], meanwhile: Callable[[], None] | None) -> torch.Tensor:
        if self._inspector:
            self._inspector.begin_pass(spans)
        if self._encoder:
            spans = with_working_blocks(spans, self.cache.layout)
            if 0 in self.part.layers:
                self._encoder.embed(spans, self.incoming)
        return self.forward(spans, meanwhile)

    @property
    def progress(self) -> int:
        return self.kernels.progress

    def expect_writes(self, blocks: range) -> None:
        self.kernels.expect_writes(self.cache, blocks)

    @contextlib.contextmanager
    def closed_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Ends any processes that it started."""
