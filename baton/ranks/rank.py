"""One rank's share of a step."""

from collections.abc import Callable

import torch

from baton.engine.backends import open_kernels
from baton.engine.settings import EngineSettings
from baton.engine.shard import Shard
from baton.ranks.links import Links
from baton.ranks.orders import Step


class Rank(Shard):
    def __init__(self, settings: EngineSettings, threads: int, rank: int) -> None:
        self.links = Links(settings, rank)
        super().__init__(settings, open_kernels(settings, threads, rank), None, rank, self.links)
        self._vocabularies = [len(part.vocabulary) for part in self.links.stage]

    def run_step(
        self, step: Step, logits: torch.Tensor | None = None, meanwhile: Callable[[], None] | None = None
    ) -> int:
        """Only the leader has `logits` to fill. Returns how many rows of them there are."""
        with torch.cuda.device_of(self.cache.data):
            for source, target in step.copies:
                self.kernels.copy_block(self.cache, source, target)
            filled = 0
            for batch in step.micro_batches:
                result = self.forward([span.for_columns(self.part.hidden) for span in batch], meanwhile)
                meanwhile = None
                if self.links.is_last_stage:
                    rows = None if logits is None else logits[filled : filled + len(result)]
                    self.links.collect(self._vocabularies, result, rows)
                    filled += len(result)
                else:
                    self.links.send(result)
        return filled
