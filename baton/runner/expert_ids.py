"""Holds the experts that each row of a pass chose. The routers write them as they go, so no operation is added."""

from collections.abc import Collection, Sequence

import torch

from baton.kernels.interface import Kernels, TokenSpan
from baton.models.config import ModelConfig
from baton.models.shard import ModelShard
from baton.runner.plan import PlannedChunk


class ExpertIds:
    def __init__(
        self, config: ModelConfig, part: ModelShard, tapped: Collection[int], kernels: Kernels, max_tokens: int
    ) -> None:
        layers, top_k = (config.experts.layers, config.experts.rule.top_k) if config.experts else ((), 0)
        rows = max_tokens + -max_tokens % 4  # Triton compiles a kernel again for a pointer that is off 16 bytes
        self._ids = kernels.place(torch.zeros(len(layers), rows, top_k))
        self.by_layer_name = {
            f"layers.{layer}": ids for layer, ids in zip(layers, self._ids, strict=True) if layer in part.layers
        }
        # The model's last layer routes only the rows that need logits, unless a draft head reads all its results.
        self._last_has_only_logit_rows = config.layers - 1 in layers and config.layers not in tapped

    def of_pass(self, spans: Sequence[TokenSpan | PlannedChunk]) -> torch.Tensor:
        """Returns the ids of the last pass, [logit rows, layers * top_k], with zeros for other pipeline stages."""
        rows, end = list[int](), 0
        for span in spans:
            end += len(span.tokens)
            rows += range(end - span.logit_rows, end)
        ids = self._ids[:, rows]
        if self._last_has_only_logit_rows:
            ids[-1] = self._ids[-1, : len(rows)]
        return ids.transpose(0, 1).flatten(1)
