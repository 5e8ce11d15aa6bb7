"""One rank's part of the LoRA adapters in use. The slots outlast the weights, so a swap reloads no adapter."""

import json
from collections.abc import Sequence
from typing import NamedTuple

import torch

from baton.errors import SetupError
from baton.kernels.interface import DTYPES, Kernels, Matrix
from baton.kernels.lora import ADAPTED, AdaptedMatrix, LoraSlots, LoraTerm, padded_rank
from baton.models.weights.segments import Segment


class _Site(NamedTuple):
    segments: Sequence[Segment]
    slots: LoraSlots


class AdapterSlots:
    def __init__(self, kernels: Kernels, count: int, max_rank: int, dtype: str) -> None:
        self.modules: dict[str, tuple[int, int]] = {}  # the outputs and inputs of those that can be adapted
        self.slot_of = {"": 0}  # by adapter id
        self.is_sealed = False  # set once the first weights are loaded
        self._kernels, self._count, self._dtype = kernels, count, DTYPES[dtype]
        self._most_rank = padded_rank(max_rank)
        self._sites: dict[str, _Site] = {}

    def adapted(self, base: Matrix, segments: Sequence[Segment], inputs: int, is_gated: bool) -> AdaptedMatrix:
        if (key := repr(segments)) not in self._sites:
            if self.is_sealed:  # its slots would be empty
                raise SetupError(f"{segments[0].module} is stored in another form than in the weights that are served")
            outputs = sum(len(rows) for each in segments for rows in each.own)
            slots = LoraSlots(
                self._kernels, self._count, outputs, len(segments) * self._most_rank, self._dtype, is_gated
            )
            self._sites[key] = _Site(segments, slots)
            self.modules |= {each.module: (each.height, inputs) for each in segments}
        return AdaptedMatrix(*ADAPTED, base.elements, base.nbytes, base, self._sites[key].slots)

    def load(self, slot: int, adapter_id: str, data: bytes) -> None:
        """Puts the bytes of a `LoraFile` in a slot that no step uses. Steps may run meanwhile."""
        from safetensors.torch import load  # `benchmarks.gpu` runs a model without this package

        head, _, file = data.partition(b"\n")
        by_module, tensors, arena = json.loads(head), load(file), self._kernels.new_arena()
        self.slot_of = {other: at for other, at in self.slot_of.items() if at != slot}
        for segments, slots in self._sites.values():
            terms, first = [], 0
            for segment in segments:
                if segment.module in by_module:
                    down, up, scale = by_module[segment.module]
                    own = torch.cat([tensors[up][rows.start : rows.stop] for rows in segment.own])
                    terms.append(LoraTerm(first, tensors[down].to(self._dtype), own.to(self._dtype), scale))
                first += sum(map(len, segment.own))
            if sum(padded_rank(len(term.down)) for term in terms) > slots.most_depth:
                raise ValueError(f"its rank is above this worker's max_lora_rank of {self._most_rank}")
            slots.fill(self._kernels, slot, terms, arena)
        self.slot_of = self.slot_of | {adapter_id: slot}
