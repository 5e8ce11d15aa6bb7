"""One rank's share of a step."""

from collections.abc import Callable

import torch

from baton.distributed.collectives import Collectives
from baton.distributed.messages import Step
from baton.runner.backends import open_kernels
from baton.runner.model_runner import ModelRunner
from baton.runner.settings import EngineSettings


class Rank(ModelRunner):
    def __init__(self, settings: EngineSettings, threads: int, rank: int) -> None:
        self.collectives = Collectives(settings, rank)
        super().__init__(settings, open_kernels(settings, threads, rank), None, rank, self.collectives)
        self.step_features = torch.empty_like(self.features)
        # Each rank of the last stage has some of the logits, and all of an encoder's result.
        vocabularies = [len(part.vocabulary) for part in self.collectives.stage]
        self._widths = [self.config.output_width] if self.config.kind == "encoder" else vocabularies

    def run_step(
        self, step: Step, logits: torch.Tensor | None = None, meanwhile: Callable[[], None] | None = None
    ) -> int:
        """Only the leader has `logits` to fill. Returns how many rows of them there are."""
        with torch.cuda.device_of(self.cache.data), self.inspecting(step.iteration):
            for source, target in step.copies:
                self.kernels.copy_block(self.cache, source, target)
            self.encode([span.for_columns(self.part.hidden) for span in step.sources])
            filled = done = 0
            for batch in step.micro_batches:
                rows = sum(len(span.tokens) for span in batch)
                features = self.features[:rows]  # each stage adds those of its own layers
                for arriving in (features, self.incoming[:rows]) if 0 not in self.part.layers else ():
                    self.collectives.receive(arriving)
                result = self.run_pass([span.for_columns(self.part.hidden) for span in batch], meanwhile)
                meanwhile = None
                if self.collectives.is_last_stage:
                    whole = None if logits is None else logits[filled : filled + len(result)]
                    self.collectives.collect(self._widths, result, whole)
                    self.step_features[done : done + rows] = features
                    filled, done = filled + len(result), done + rows
                else:
                    self.collectives.send(features)
                    self.collectives.send(result)
            # The leader offers or frees blocks next, and only logits show that every rank has written its KV.
            if not (step.micro_batches and any(span.logit_rows for span in step.micro_batches[-1])):
                self.kernels.finish()
                self.collectives.fence(self.cache.data.device)
        return filled
