"""All that a drafter knows of a draft head."""

from typing import Protocol

import torch

from baton.kernels.interface import KVCache, Ops, Rows
from baton.models.heads.config import HeadConfig


class DraftHead(Protocol):
    config: HeadConfig
    digests: dict[str, str]  # of its tensors
    target_ids: torch.Tensor | None = None  # the target's token id for each logit, if it has a vocabulary of its own

    def project(self, ops: Ops, features: torch.Tensor) -> Rows:
        """Returns one state for each token, made from the target's hidden states at the tapped layers."""

    def forward(self, ops: Ops, cache: KVCache, states: torch.Tensor) -> Rows:
        """Returns logits. Reads a state for each token, and leaves in `states` the next one of each row with logits."""
