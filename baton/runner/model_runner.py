"""Holds one rank's shard of a model and its KV pool, and runs forward passes on them."""

import contextlib
import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import astuple, replace
from pathlib import Path

import torch

from baton.errors import SetupError, first_line
from baton.kernels.interface import Forward, Kernels, KVCache, Ops, Rows, TokenSpan
from baton.kernels.reference.backend import ReferenceKernels
from baton.kv_cache.spec import CacheSpec
from baton.models.config import ModelConfig, read_model_config
from baton.models.forward_context import ForwardContext, Peers, read_rows
from baton.models.heads.config import read_head_config
from baton.models.layers.rotary import shared_rotaries
from baton.models.parts import divide
from baton.models.weights.checkpoint import Checkpoint, Weights
from baton.models.weights.files import files_stamp
from baton.models.weights.loader import Loader
from baton.runner.expert_ids import ExpertIds
from baton.runner.expert_load import ExpertLoad
from baton.runner.inspector import Inspector
from baton.runner.plan import PersistentBatch, PlannedChunk, StepPlan
from baton.runner.settings import SCORED_ROWS, EngineSettings
from baton.runner.source_encoder import InPoolEncoder, ScratchEncoder, SourceEncoder
from baton.runner.spans import at_kv_rank, spans_of, split_sources, with_working_blocks

# Finishes a pass and returns its logits. The calling thread calls the argument once the pass is under way.
StartedPass = Callable[[Callable[[], None] | None], torch.Tensor]
Copies = Sequence[tuple[int, int]]  # (source, target) blocks to copy before a pass


def open_kernels(settings: EngineSettings, threads: int, rank: int = 0) -> Kernels:
    """Opens the kernels that the settings ask for. Only that back end's compiler is imported."""
    device = settings.device
    if device.gpu is None:
        if device.uses_reference:
            return ReferenceKernels()
        from baton.kernels.cpu.backend import CpuKernels

        return CpuKernels(threads)

    from baton.kernels.gpu.backend import TritonKernels, open_device

    card = open_device((device.gpu, *device.other_gpus)[rank])
    if device.uses_reference:
        return ReferenceKernels(card.place)
    return TritonKernels(card, settings.dtype, device.graph_sizes, device.pads_graphs)


def open_checkpoint(settings: EngineSettings, config: ModelConfig, rank: int = 0, ranks: int = 1) -> Checkpoint:
    formats = config.quantization, settings.quantization
    names, experts = config.family.weight_names, config.experts.rule.experts if config.experts else 0
    return Checkpoint(Path(settings.model_folder), settings.dtype, names, *formats, rank, ranks, experts)


def short_hash(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


@contextlib.contextmanager
def within_gpu_memory() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        advice = "lower free_gpu_memory_fraction or max_num_tokens, or stop what else is using it"
        raise SetupError(f"the GPU has too little free memory; {advice} ({first_line(error)})") from None


def _tapped_layers(settings: EngineSettings, config: ModelConfig) -> tuple[int, ...]:
    if (drafts := settings.speculation) and drafts.has_head:
        return read_head_config(drafts.drafter, Path(drafts.model_folder), config).tapped_layers
    return ()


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
        """Loads the model. `weights`, if given, stand in for the checkpoint in its folder."""
        self._settings, self.kernels = settings, kernels
        self._peers = peers if settings.parallel.tensor > 1 else None
        self.config = config = read_model_config(Path(settings.model_folder))
        self.part = divide(config, *astuple(settings.parallel))[rank]
        self._kv_rank = self.part.rank if self.part.own_mixers else 0
        self._blocks = settings.blocks_of(self._kv_rank)
        self.layout = config.kv_layout(settings.tokens_per_block, settings.kv_dtype)  # of the whole model
        self.model = config.build_model()
        self.digests = self._load_weights(weights, rank)
        self.cache = self._allocate_cache()
        self.batch = PersistentBatch()
        self.incoming = self._allocate_incoming()
        self._tapped = _tapped_layers(settings, config)
        # The hidden states that entered the tapped layers, side by side, for each row of the last pass.
        self.features = kernels.place(torch.zeros(settings.max_num_tokens, len(self._tapped) * config.hidden_size))
        self.step_features = self.features  # the same for the last step, which a pipeline cuts into several passes
        self.expert_ids = ExpertIds(config, self.part, self._tapped, kernels, settings.max_num_tokens)
        self._inspector = Inspector(settings, kernels, rank, len(self.part.heads)) if settings.debug else None
        self.forward = self._prepare(self.model.forward, self.cache)
        self.encoder = self._open_encoder(self.model.encode) if self.model.encode else None

    @property
    def max_logit_rows(self) -> int:
        """The most rows that a pass returns. A model that is pooled may return all."""
        settings = self._settings
        return settings.max_batch_size + SCORED_ROWS if self.config.product == "text" else settings.max_num_tokens

    def _load_weights(self, weights: Weights | None, rank: int) -> dict[str, str]:
        """Loads this rank's shard, and returns the digests of the tensors that fell to this rank to hash."""
        settings, config, tensor = self._settings, self.config, self._settings.parallel.tensor
        sharing: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
        if weights is None:
            weights, stamp = (
                open_checkpoint(settings, config, rank % tensor, tensor),
                files_stamp(Path(settings.model_folder)),
            )
            formats = settings.dtype, settings.quantization, config.quantization
            sharing = self.kernels.sharing(short_hash(stamp, config.identity, formats, self.part))
        rotaries = shared_rotaries(self.kernels, settings.longest_request(self.layout))
        with sharing:
            self.model.load_weights(load := Loader(weights, self.kernels, self.part, rotaries))
        layers = [layer for layer in config.experts.layers if layer in self.part.layers] if config.experts else []
        self._expert_load = ExpertLoad(layers, load.expert_loads)
        return weights.digests

    def _allocate_cache(self) -> KVCache:
        if self.layout.specs:
            return self.kernels.allocate_cache(self.part.of_layout(self.layout), self._settings.num_blocks)
        return self._allocate_scratch()

    def _allocate_scratch(self) -> KVCache:
        """Allocates one layer's worth of KV that every layer of an encoder reuses. It is never quantized."""
        settings, spec = self._settings, CacheSpec(len(self.part.kv_heads(self.config.kv_heads)), self.config.head_dim)
        scratch = replace(
            self.layout, specs=(spec,), dtype=settings.dtype if self.layout.is_quantized else self.layout.dtype
        )
        inputs = min(settings.max_batch_size, settings.max_num_tokens)  # each may leave its last block part empty
        return self.kernels.allocate_cache(scratch, scratch.logical_blocks_for(settings.max_num_tokens) + inputs)

    def _allocate_incoming(self) -> torch.Tensor:
        """Allocates the input of a pass that does not begin by looking up tokens."""
        is_needed = self.model.embed_inputs or 0 not in self.part.layers
        return self.kernels.place(
            torch.zeros(self._settings.max_num_tokens if is_needed else 0, self.config.hidden_size)
        )

    def _open_encoder(self, encode: Callable[[ForwardContext], Rows]) -> SourceEncoder:
        store = self.model.store_encoded
        if not self.layout.is_quantized:
            return InPoolEncoder(self._prepare(lambda ctx: store(ctx, encode(ctx)), self.cache), self.cache)
        scratch = self._allocate_scratch()
        encoded = self.kernels.place(torch.zeros(self._settings.max_num_tokens, self.config.hidden_size))
        storing = self._prepare(lambda ctx: store(ctx, read_rows(ctx.ops, encoded)), self.cache)
        return ScratchEncoder(self._prepare(encode, scratch), scratch, encoded, storing, self.cache)

    def _prepare(self, forward: Callable[[ForwardContext], Rows], cache: KVCache) -> Forward:
        # A back end may keep `record`. It must not refer to the runner, or a cycle would hold the pool's memory.
        part, incoming, peers, inspector = self.part, self.incoming, self._peers, self._inspector
        taps = dict(zip(self._tapped, self.features.split(self.config.hidden_size, 1), strict=False))
        expert_ids = self.expert_ids.by_layer_name

        def record(ops: Ops) -> Rows:
            ops, hook = (inspector.counting(ops), inspector.see) if inspector else (ops, None)
            return forward(ForwardContext(ops, cache, part, incoming, peers, taps, hook, expert_ids))

        return self.kernels.prepare(record, self._settings.max_num_tokens, self.max_logit_rows)

    @within_gpu_memory()
    def warm_up(self, num_tokens: int) -> None:
        for forward, cache in self.encoder.passes if self.encoder else ():
            self.kernels.warm_up(forward, cache, 0)
        self.kernels.warm_up(self.forward, self.cache, num_tokens if self.config.product == "text" else 0)

    def start(self, plan: StepPlan) -> StartedPass:
        """Starts a plan that `batch` has been updated with. Steps must be finished in the order of their starts."""
        self.copy_blocks(plan.copies)
        sources, spans = self.spans_of(plan)

        def finish(meanwhile: Callable[[], None] | None) -> torch.Tensor:
            with self.watching(plan.iteration):
                self.encode(sources)
                return self.run_pass(spans, meanwhile) if spans else self.incoming.new_empty(0, self.config.vocab_size)

        return finish

    def copy_blocks(self, copies: Copies) -> None:
        for source, target in copies:
            if source in self._blocks:
                self.kernels.copy_block(self.cache, source - self._blocks.start, target - self._blocks.start)

    def spans_of(self, plan: StepPlan) -> tuple[list[TokenSpan], list[TokenSpan]]:
        """Returns the spans for `encode` and the spans for `run_pass`."""
        spans = spans_of(plan, self.batch, self.config.vocab_size, self.part.hidden)
        if self.part.own_mixers:
            spans = [at_kv_rank(span, self._kv_rank, self._blocks.start) for span in spans]
        return split_sources(spans) if self.encoder else ([], spans)

    @contextlib.contextmanager
    def watching(self, iteration: int | None) -> Iterator[None]:
        """Surrounds a step, for `debug_config` and the experts' load. A trial at start-up has no iteration."""
        with self._inspector.step(iteration) if self._inspector else contextlib.nullcontext():
            yield
        self._expert_load.end_step(is_trial=iteration is None)

    def expert_load(self) -> dict[int, list[int]]:
        """Returns, by layer, how many tokens have chosen each expert. Any thread may call it."""
        return self._expert_load.by_layer()

    def routed_experts(self, chunks: Sequence[PlannedChunk]) -> torch.Tensor:
        """Returns `ExpertIds.of_pass` for the step that has just finished, if one of its requests asks for that."""
        return self.expert_ids.of_pass(chunks)

    def encode(self, sources: Sequence[TokenSpan]) -> None:
        if self.encoder and sources:
            if self._inspector:
                self._inspector.begin_pass(sources)
            self.encoder.run(sources)

    def run_pass(self, spans: Sequence[TokenSpan], meanwhile: Callable[[], None] | None) -> torch.Tensor:
        if self._inspector:
            self._inspector.begin_pass(spans)
        if not self.layout.specs:
            spans = with_working_blocks(spans, self.cache.layout)
        if self.model.embed_inputs and 0 in self.part.layers:
            self.model.embed_inputs(spans, self.incoming)
        if self._peers and self.part.own_mixers:
            self._peers.begin_pass(spans)
        return self.forward(spans, meanwhile)

    @property
    def progress(self) -> int:
        return self.kernels.progress

    def expect_writes(self, blocks: range) -> None:
        if blocks.start in (own := self._blocks):
            self.kernels.expect_writes(self.cache, range(blocks.start - own.start, blocks.stop - own.start))

    @contextlib.contextmanager
    def closed_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Ends the processes of any other ranks."""
