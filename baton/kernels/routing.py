"""How a router chooses experts. This file imports no torch, so that a config reader can use it."""

from dataclasses import dataclass
from typing import Literal

MAX_EXPERTS, MAX_TOP_K, MAX_GROUPS = 1024, 32, 64


@dataclass(frozen=True)
class RoutingRule:
    experts: int
    top_k: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    normalizes: bool = True  # the chosen experts' scores are divided by their sum
    groups: int = 1  # runs of consecutive experts. A group's score is the sum of its best two
    top_groups: int = 1  # a token chooses within this many

    def share_used(self, rows: int) -> float:
        """Returns the share of the experts that so many rows are expected to use, if all are equally likely."""
        return 1 - (1 - self.top_k / self.experts) ** rows
