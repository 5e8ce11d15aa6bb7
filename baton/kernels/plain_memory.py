"""The part of the kernel interface that plain torch and NumPy do well enough, for the CPU and the reference."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext

import numpy as np
import torch

from baton.kernels.interface import Forward, KVCache, Penalties
from baton.kernels.pool_memory import HostPool, PoolMemory
from baton.kernels.staged_pool import StagedPool


class PlainMemory:
    device = torch.device("cpu")

    def place(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self.device)

    def sharing(self, name: str) -> AbstractContextManager[None]:
        return nullcontext()

    def copy_block(self, cache: KVCache, source: int, target: int) -> None:
        cache.data[target] = cache.data[source]
        self.finish()

    def pool_memory(self, cache: KVCache) -> PoolMemory:
        if cache.data.is_cpu:
            return HostPool(cache.data.flatten(1).view(torch.uint8).numpy())
        return StagedPool(cache.data, _copy_lines)

    def warm_up(self, forward: Forward, cache: KVCache, num_tokens: int) -> None:
        pass

    def penalize(self, logits: torch.Tensor, by_row: Mapping[int, Penalties]) -> None:
        on_host = logits.cpu()
        with np.errstate(over="ignore"):
            for index, penalties in by_row.items():
                row, factor = on_host[index].numpy(), penalties.repetition
                seen = row[penalties.repeated]
                row[penalties.repeated] = np.where(seen > 0, seen / factor, seen * factor)
                row[penalties.generated] -= penalties.frequencies
                row[penalties.generated] -= penalties.presence
                row[penalties.biased] += penalties.biases
        if on_host is not logits:
            logits.copy_(on_host)

    def finish(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()


def _copy_lines(source: torch.Tensor, read: Sequence[int], target: torch.Tensor, written: Sequence[int]) -> None:
    target[list(written)] = source[list(read)]
