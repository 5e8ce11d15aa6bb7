"""Maps the tensor names in a checkpoint's files onto the names that a family's layers ask for."""

import re
from dataclasses import dataclass, field
from typing import TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class WeightNames:
    renames: dict[str, str] = field(default_factory=dict)  # regex -> replacement; each is applied, in order
    fallbacks: dict[str, str] = field(default_factory=dict)  # name -> the tensor to read if the files lack that name

    def apply(self, stored: dict[str, T]) -> dict[str, T]:
        """Returns the same values under the names that the layers use."""
        for pattern, replacement in self.renames.items():
            stored = {re.sub(pattern, replacement, name): value for name, value in stored.items()}
        return {name: stored[other] for name, other in self.fallbacks.items() if other in stored} | stored
