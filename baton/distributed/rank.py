"""One rank's share of a step."""

from collections.abc import Callable, Sequence
from functools import partial

import torch

from baton.distributed.collectives import Collectives
from baton.distributed.mesh import Mesh
from baton.distributed.nccl import NcclGroup, StorePlace
from baton.host import numa_cpus, on_cpus
from baton.kernels.interface import NUMERICS_VERSION, TokenSpan
from baton.runner.model_runner import ModelRunner, open_kernels
from baton.runner.plan import PlannedChunk, StepPlan
from baton.runner.settings import EngineSettings
from baton.runner.spans import batches_of

_LEAST_ROWS_ON_CPU, _LEAST_ROWS_ON_GPU = 64, 512  # a smaller micro-batch would wait on reading the weights
_MOST_FOR_EACH_STAGE = 4


def micro_batches(spans: Sequence[TokenSpan], stages: int, least_rows: int) -> list[list[TokenSpan]]:
    """Cuts a long step up, so that a pipeline's stages all work on it at once. Bits do not depend on the cuts."""
    rows = sum(len(span.tokens) for span in spans)
    count = max(1, min(rows // least_rows, _MOST_FOR_EACH_STAGE * stages)) if stages > 1 else 1
    return batches_of(spans, -(-rows // count))


class Rank(ModelRunner):
    def __init__(self, settings: EngineSettings, threads: int, rank: int, collectives: Collectives) -> None:
        self.collectives = collectives
        # Threads that start in this block keep to the node, and memory lands on the node of the thread that fills it.
        numa_nodes = settings.device.numa_nodes
        self._on_numa_node = partial(on_cpus, numa_cpus().get(numa_nodes[rank]) if numa_nodes else None)
        with self._on_numa_node():
            super().__init__(settings, open_kernels(settings, threads, rank), None, rank, collectives)
        self._mesh = Mesh(settings.nodes, rank) if settings.nodes.count > 1 and not settings.uses_nccl else None
        self.mesh_address = self._mesh.address if self._mesh else None
        kernels = f"{self.kernels.family}, numerics version {NUMERICS_VERSION}"
        self.facts = {"kernels": kernels, "model configs": self.config.identity}
        self._stages = settings.parallel.pipeline
        self._least_rows = _LEAST_ROWS_ON_CPU if settings.device.gpu is None else _LEAST_ROWS_ON_GPU
        self.step_features = torch.empty_like(self.features)
        self._step_experts: list[torch.Tensor] = []  # of each of the last step's passes
        # Each rank of the last stage has some of the logits, and all of an encoder's result.
        vocabularies = [len(part.vocabulary) for part in self.collectives.stage]
        self._widths = [self.config.output_width] if self.config.kind == "encoder" else vocabularies

    def connect(self, meshes: dict[int, tuple[str, int]], store: StorePlace | None) -> None:
        if store:
            self.collectives.connect(partial(NcclGroup, store, self._settings.nodes, self._rank))
        else:
            self.collectives.connect(partial(self._mesh.join, meshes) if self._mesh else None)

    def warm_up(self, num_tokens: int) -> None:
        with self._on_numa_node():
            super().warm_up(num_tokens)

    def load_weights(self, handle: int, folder: str, source: str = "") -> dict[str, str]:
        with self._on_numa_node():
            return super().load_weights(handle, folder)

    def expect_writes(self, blocks: range) -> None:
        with self._on_numa_node():
            super().expect_writes(blocks)

    def prepare_step(self, plan: StepPlan) -> Callable[[torch.Tensor | None, Callable[[], None] | None], int]:
        """Reads a plan's spans from the batch, and returns a function that runs them."""
        sources, spans = self.spans_of(plan)
        returns_experts = any(self.batch.requests[chunk.sequence].params.return_routed_experts for chunk in plan.chunks)
        return partial(self._run, plan, sources, micro_batches(spans, self._stages, self._least_rows), returns_experts)

    def routed_experts(self, chunks: Sequence[PlannedChunk]) -> torch.Tensor:
        return torch.cat(self._step_experts)

    def _run(
        self,
        plan: StepPlan,
        sources: list[TokenSpan],
        batches: list[list[TokenSpan]],
        returns_experts: bool,
        logits: torch.Tensor | None,
        meanwhile: Callable[[], None] | None,
    ) -> int:
        """Runs this rank's share. Only the leader has `logits` to fill. Returns how many of their rows were filled."""
        with self._on_numa_node(), torch.cuda.device_of(self.cache.data), self.watching(plan):
            self.copy_blocks(plan.copies)
            self.encode(sources)
            self._step_experts.clear()
            filled = done = 0
            for batch in batches:
                rows = sum(len(span.tokens) for span in batch)
                features = self.features[:rows]  # each stage adds those of its own layers
                for arriving in (features, self.incoming[:rows]) if 0 not in self.part.layers else ():
                    self.collectives.receive(arriving)
                result = self.run_pass(batch, meanwhile)
                meanwhile = None
                if self.collectives.is_last_stage:
                    whole = None if logits is None else logits[filled : filled + len(result)]
                    self.collectives.collect(self._widths, result, whole)
                    self.step_features[done : done + rows] = features
                    filled, done = filled + len(result), done + rows
                else:
                    self.collectives.send(features)
                    self.collectives.send(result)
                if returns_experts:
                    self._pass_experts_on(batch)
            # The leader offers or frees blocks next, and only logits show that every rank has written its KV.
            if not (batches and any(span.logit_rows for span in batches[-1])):
                self.kernels.finish()
                self.collectives.fence(self.cache.data.device)
        return filled

    def _pass_experts_on(self, batch: list[TokenSpan]) -> None:
        """Adds this stage's routed experts to those of the stages before. All ranks of a stage route every row."""
        ids = self.expert_ids.of_pass(batch)
        if 0 not in self.part.layers:
            self.collectives.receive(earlier := torch.empty_like(ids))
            ids += earlier
        if self.collectives.is_last_stage:
            self._step_experts.append(ids)
        else:
            self.collectives.send(ids)
