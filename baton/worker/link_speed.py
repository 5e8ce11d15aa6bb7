"""How much a link's trial reads to find its rate, which rate is too low, and what the cause is likely to be."""

import os
from dataclasses import dataclass

_SAMPLE_BYTES, _MOST_SAMPLE_BLOCKS = 32 << 20, 64
_LEAST_JUDGED_BYTES = 16 << 20  # the time of a smaller read is mostly latency
# In bytes a second. CUDA IPC over PCIe is several times faster than the first, and UCX's emulation of it is slower.
# Gigabit Ethernet is several times faster than the second.
_SLOW_ON_GPU, _SLOW_ON_CPU = 1e9, 20e6
_ALLOCATOR_VARIABLES = "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"


@dataclass(frozen=True)
class LinkSpeed:
    block_bytes: int
    transport: str
    is_on_gpu: bool

    @property
    def _sample_blocks(self) -> int:
        return min(-(-_SAMPLE_BYTES // max(1, self.block_bytes)), _MOST_SAMPLE_BLOCKS)

    def timed_sizes(self) -> list[int]:
        """Returns the blocks of each timed read. The first is short, so that a slow link is soon done with."""
        return [-(-self._sample_blocks // 8), self._sample_blocks, self._sample_blocks]

    def rate(self, blocks: int, seconds: float) -> float:
        return blocks * self.block_bytes / seconds if seconds > 0 else 0.0

    def why_slow(self, bytes_per_second: float) -> str | None:
        """Returns the likely cause of a rate that is too low, or None if it is not, or cannot be judged."""
        is_judged = self._sample_blocks * self.block_bytes >= _LEAST_JUDGED_BYTES
        if not is_judged or bytes_per_second >= (_SLOW_ON_GPU if self.is_on_gpu else _SLOW_ON_CPU):
            return None
        if not self.is_on_gpu:
            return "the network between them is slow, or one of the machines is overloaded"
        if self.transport != "nixl":
            return "ZMQ takes it through host memory and TCP; `cache_transceiver_config.backend: nixl` can use RDMA"
        if any("expandable_segments:True" in os.environ.get(name, "") for name in _ALLOCATOR_VARIABLES):
            return "CUDA IPC cannot share memory that torch allocates under expandable_segments:True"
        return "UCX is probably using neither CUDA IPC nor RDMA; UCX_PROTO_INFO=y shows what it has chosen"
