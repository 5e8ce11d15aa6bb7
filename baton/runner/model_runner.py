"""Holds one rank's shard of a model and its KV pool, and runs forward passes on them."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import astuple, dataclass, replace
from pathlib import Path
from typing import Any

import torch

from baton.errors import SetupError, first_line
from baton.kernels.interface import Forward, Kernels, KVCache, Ops, Rows, TokenSpan
from baton.kernels.reference.backend import ReferenceKernels
from baton.kv_cache.spec import CacheSpec
from baton.models.config import ModelConfig, read_model_config
from baton.models.forward_context import ForwardContext, Peers, read_rows
from baton.models.heads.config import read_head_config
from baton.models.interface import Model
from baton.models.layers.rotary import shared_rotaries
from baton.models.parts import divide
from baton.models.weights.adapters import AdapterSlots
from baton.models.weights.checkpoint import Checkpoint, Weights
from baton.models.weights.files import files_stamp
from baton.models.weights.loader import Loader
from baton.protocol.identity import short_hash
from baton.runner.expert_ids import ExpertIds
from baton.runner.expert_load import ExpertLoad
from baton.runner.image_encoder import ImageEncoder, LoadedTower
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


@dataclass
class _Version:
    """One version of the weights, with its recorded passes."""

    model: Model
    forward: Forward
    encoder: SourceEncoder | None
    shared: object  # lets other workers find the packed weights
    is_tuned: bool = False
    tower: LoadedTower | None = None
    shared_tower: object = None

    @property
    def forwards(self) -> list[Forward]:
        return [self.forward, *(forward for forward, _ in (self.encoder.passes if self.encoder else ()))]


class ModelRunner:
    """The weights that it starts with have the handle 0. Another thread may load more, and adapters, between steps."""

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
        lora, self._rank = settings.lora, rank
        self.adapters = AdapterSlots(kernels, lora.slots, lora.max_rank, settings.dtype) if lora else None
        self.adaptable = self.adapters.modules if self.adapters else {}
        self._rotaries = shared_rotaries(kernels, settings.longest_request(self.layout))
        self._counters: dict[str, torch.Tensor] = {}
        folder = settings.first_weights or settings.model_folder
        model, load, shared = self._load_model(weights or self._open_checkpoint(folder))
        if self.adapters:
            self.adapters.is_sealed = True
        layers = [layer for layer in config.experts.layers if layer in self.part.layers] if config.experts else []
        self.digests, self._expert_load = load.digests, ExpertLoad(layers, load.expert_loads)
        self.cache = self._allocate_cache()
        self.batch = PersistentBatch()
        self.incoming = self._allocate_incoming(model)
        self._tapped = _tapped_layers(settings, config)
        # The hidden states that entered the tapped layers, side by side, for each row of the last pass.
        self.features = kernels.place(torch.zeros(settings.max_num_tokens, len(self._tapped) * config.hidden_size))
        self.step_features = self.features  # the same for the last step, which a pipeline cuts into several passes
        self.expert_ids = ExpertIds(config, self.part, self._tapped, kernels, settings.max_num_tokens)
        self._inspector = Inspector(settings, kernels, rank, len(self.part.heads)) if settings.debug else None
        self._versions, self._handle = {0: self._version_of(model, shared)}, 0
        self._versions[0].is_tuned, self._tunings = True, list[Any]()
        self.vision = config.vision if settings.takes_images else None
        self.image_encoder: ImageEncoder | None = None
        if self.vision and rank == settings.parallel.leader:  # the other ranks get its embeddings in the plan
            self.image_encoder = ImageEncoder(config, self.vision, kernels, settings.dtype, settings.max_seq_len)
            self.digests |= self._load_tower(self._versions[0], folder)

    @property
    def model(self) -> Model:
        return self._versions[self._handle].model

    @property
    def forward(self) -> Forward:
        return self._versions[self._handle].forward

    @property
    def encoder(self) -> SourceEncoder | None:
        return self._versions[self._handle].encoder

    @property
    def max_logit_rows(self) -> int:
        """The most rows that a pass returns. A model that is pooled may return all."""
        settings = self._settings
        return settings.max_batch_size + SCORED_ROWS if self.config.product == "text" else settings.max_num_tokens

    @within_gpu_memory()
    def load_weights(self, handle: int, folder: str, source: str = "") -> dict[str, str]:
        """Loads another version beside those in use. Returns the digests of the tensors that fell to it to hash.

        Other nodes find their own folder by its `source`, which is empty for the model that they started with.
        """
        checkpoint = self._open_checkpoint(folder)
        checkpoint.wants_finite = True
        model, load, shared = self._load_model(checkpoint)
        version = self._version_of(model, shared)
        digests, self._versions[handle] = load.digests | self._load_tower(version, folder, wants_finite=True), version
        return digests

    def tower_of(self, handle: int) -> LoadedTower | None:
        return self._versions[handle].tower

    def drop_weights(self, handle: int) -> None:
        self._versions.pop(handle, None)

    @within_gpu_memory()
    def load_adapter(self, slot: int, adapter_id: str, data: bytes) -> None:
        assert self.adapters
        self.adapters.load(slot, adapter_id, data)

    @within_gpu_memory()
    def keep_pool(self, is_kept: bool) -> None:
        """Frees the pool's memory, or takes it back. No step may be under way."""
        self.kernels.keep_cache(self.cache, is_kept)
        for version in list(self._versions.values()):
            version.is_tuned = False

    def _open_checkpoint(self, folder: str) -> Checkpoint:
        """A stage's ranks on each node hash all its tensors between them, so that nodes' files can be compared."""
        settings = replace(self._settings, model_folder=folder)
        rank, tensor = self._rank, settings.parallel.tensor
        readers = [other for other in settings.ranks_beside(rank) if other // tensor == rank // tensor]
        return open_checkpoint(settings, self.config, readers.index(rank), len(readers))

    def _load_model(self, weights: Weights) -> tuple[Model, Loader, object]:
        """Loads this rank's shard. Files' weights are shared with the host's other workers, through the last result."""
        settings, config, model = self._settings, self.config, self.config.build_model()
        load = Loader(weights, self.kernels, self.part, self._rotaries)
        load.adapters, load.counters = self.adapters, self._counters
        if not isinstance(weights, Checkpoint):
            model.load_weights(load)
            return model, load, None
        formats = settings.dtype, settings.quantization, config.quantization, bool(self.adapters)
        stamp = files_stamp(weights.folder)
        with self.kernels.sharing(short_hash(stamp, config.identity, formats, self.part)) as shared:
            model.load_weights(load)
        if files_stamp(weights.folder) != stamp:
            raise SetupError(f"the weights in {weights.folder} changed while they were read")
        return model, load, shared

    def _load_tower(self, version: _Version, folder: str, wants_finite: bool = False) -> dict[str, str]:
        """Loads the whole tower, and returns its digests. `quantization` leaves it alone, as published files do."""
        if not self.image_encoder:
            return {}
        settings = replace(self._settings, model_folder=folder, quantization="")
        checkpoint = open_checkpoint(settings, self.config)
        checkpoint.wants_finite = wants_finite
        name = short_hash(files_stamp(checkpoint.folder), self.vision, settings.dtype, self.config.quantization)
        try:
            with self.kernels.sharing(name) as version.shared_tower:
                version.tower = self.image_encoder.load(checkpoint)
        except SetupError as error:
            raise SetupError(f"{error}; to serve only text, set `limit_mm_per_prompt: {{image: 0}}`") from None
        return checkpoint.digests | {"vision config": repr(self.vision)}

    def _version_of(self, model: Model, shared: object) -> _Version:
        return _Version(model, self._prepare(model.forward, self.cache), self._open_encoder(model), shared)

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

    def _allocate_incoming(self, model: Model) -> torch.Tensor:
        """Allocates the input of a pass that does not begin by looking up tokens."""
        is_needed = model.embed_inputs or 0 not in self.part.layers
        return self.kernels.place(
            torch.zeros(self._settings.max_num_tokens if is_needed else 0, self.config.hidden_size)
        )

    def _open_encoder(self, model: Model) -> SourceEncoder | None:
        encode, store = model.encode, model.store_encoded
        if encode is None:
            return None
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
        if self.image_encoder and (tower := self._versions[0].tower):
            self.image_encoder.warm_up(tower)
        self._tunings = list(map(self.kernels.tuning_of, self._versions[0].forwards))

    def start(self, plan: StepPlan) -> StartedPass:
        """Starts a plan that `batch` has been updated with. Steps must be finished in the order of their starts."""
        self.copy_blocks(plan.copies)
        sources, spans = self.spans_of(plan)

        def finish(meanwhile: Callable[[], None] | None) -> torch.Tensor:
            with self.watching(plan):
                self.encode(sources)
                return self.run_pass(spans, meanwhile) if spans else self.incoming.new_empty(0, self.config.vocab_size)

        return finish

    def copy_blocks(self, copies: Copies) -> None:
        for source, target in copies:
            if source in self._blocks:
                self.kernels.copy_block(self.cache, source - self._blocks.start, target - self._blocks.start)

    def spans_of(self, plan: StepPlan) -> tuple[list[TokenSpan], list[TokenSpan]]:
        """Returns the spans for `encode` and the spans for `run_pass`."""
        slots = self.adapters.slot_of if self.adapters else {"": 0}
        spans = spans_of(plan, self.batch, self.config, self.part.hidden, slots)
        if self.part.own_mixers:
            spans = [at_kv_rank(span, self._kv_rank, self._blocks.start) for span in spans]
        return split_sources(spans) if self.config.kind == "encoder-decoder" else ([], spans)

    @contextlib.contextmanager
    def watching(self, plan: StepPlan) -> Iterator[None]:
        """Surrounds a step: it chooses the weights, and serves `debug_config` and the experts' load."""
        self._handle, version = plan.weights, self._versions[plan.weights]
        if not version.is_tuned:
            for forward, tuning in zip(version.forwards, self._tunings, strict=False):
                self.kernels.retune(forward, tuning)
            version.is_tuned = True
        with self._inspector.step(plan.iteration) if self._inspector else contextlib.nullcontext():
            yield
        self._expert_load.end_step(is_trial=plan.iteration is None)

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
