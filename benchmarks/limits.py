"""Measures this machine's limits: its memory read bandwidth, and its rates of multiply-adds."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numba
import torch

from baton.kernels.cpu import memory
from baton.kernels.cpu.matmul import emit_bf16_dot
from baton.kernels.cpu.target import TARGET
from baton.kernels.cpu.vectors import floats_at, fma, instruction, lane_sum, load, splat, vector
from baton.kv_cache.layout import DTYPE_BYTES
from baton.models.config import ModelConfig

_STREAMS = (1, 2, 4, 8)
_CHAINS = min(12, TARGET.accumulators)  # enough to hide a multiply-add's latency, if the registers allow


@numba.njit(nogil=True)
def _read(address: int, floats: int, streams: int) -> float:
    data, share = floats_at(address), floats // streams // 64 * 64 - 1024 - 64
    even, odd = splat(0.0), splat(0.0)
    for i in range(0, share, 32):
        for stream in range(streams):
            even = even + load(data + (stream * share + i))
            odd = odd + load(data + (stream * share + i + 16))
    return lane_sum(even + odd)


@instruction(vector, vector, vector, vector)
def _bf16_dot(b, x, y, sums):
    return emit_bf16_dot(b, sums, x, y)


def _chains_of(step):
    @numba.njit(nogil=True)
    def run(rounds: int, seed: float) -> float:
        x = splat(seed)
        a, b, c, d, e, f = splat(1.0), splat(2.0), splat(3.0), splat(4.0), splat(5.0), splat(6.0)
        g, h, i, j, k, m = a + f, b + f, c + f, d + f, e + f, f + f
        for _ in range(rounds):
            a, b, c, d, e, f = step(x, x, a), step(x, x, b), step(x, x, c), step(x, x, d), step(x, x, e), step(x, x, f)
            if _CHAINS == 12:
                g, h, i = step(x, x, g), step(x, x, h), step(x, x, i)
                j, k, m = step(x, x, j), step(x, x, k), step(x, x, m)
        return lane_sum(a + b + c + d + e + f + g + h + i + j + k + m)

    return run


_multiply_add, _dot = _chains_of(fma), _chains_of(_bf16_dot)


def attention_flops(config: ModelConfig, tokens: int) -> int:
    """Returns the mixers' own FLOPs, which are in fp32. A state's every element is read twice and updated once."""
    return config.pair_products * tokens * tokens + 2 * 3 * config.state_elements * tokens


def prefill_flops(config: ModelConfig, tokens: int, logit_rows: int = 1) -> int:
    """Returns the FLOPs that a prefill needs: causal attention, and only the logit rows of the last layer's output."""
    queries = config.heads * config.head_dim
    inner = config.experts.rule.top_k * config.experts.inner_size if config.experts else config.intermediate_size
    unneeded = (tokens - logit_rows) * config.hidden_size * (queries + 3 * inner)
    products = (
        tokens * int(config.layer_parameters_used(1)) - unneeded + logit_rows * config.vocab_size * config.hidden_size
    )
    return 2 * products + attention_flops(config, tokens)


def step_bytes(config: ModelConfig, context_tokens: int) -> int:
    """Returns the bytes that one stream's decode step reads."""
    kv = sum(spec.kv_heads * spec.head_elements for spec in config.specs_read) * context_tokens
    weights = int(config.layer_bytes_used(1, config.dtype) + config.head_bytes(config.dtype))
    return weights + kv * DTYPE_BYTES[config.dtype] + 4 * config.state_elements


def let_settle(config: ModelConfig) -> None:
    """After a request, a worker touches memory for its next states. That would slow a probe, or the peer."""
    time.sleep(1.5 if config.recurrent else 0)


class Limits:
    """Reads `size_bytes` of huge pages with `threads` threads, as a decode step reads its weights."""

    def __init__(self, threads: int, size_bytes: int) -> None:
        self._pool = ThreadPoolExecutor(threads)
        self._shares = list(memory.zeros((threads, size_bytes // threads // 4096 * 1024), torch.float32).fill_(1))

    def read_bytes_per_second(self) -> float:
        """Returns the best rate of several access patterns, since some CPUs need several streams to be saturated."""
        seconds = min(
            self._seconds(lambda share, streams=streams: _read(share.data_ptr(), len(share), streams))
            for streams in _STREAMS
            for _ in range(4)
        )
        return sum(share.nbytes for share in self._shares) / seconds

    def flops_per_second(self, dtype: str, attention_share: float) -> float:
        """Returns the peak rate of attention in fp32 together with products, which may use the bf16 dot."""
        plain = self._multiplies_per_second(_multiply_add)
        products = 2 * self._multiplies_per_second(_dot) if dtype == "bfloat16" and TARGET.bf16_dot else plain
        return 2 / (attention_share / plain + (1 - attention_share) / max(plain, products))

    def _multiplies_per_second(self, chains: Callable[[int, float], float]) -> float:
        rounds = 10_000_000
        seconds = min(self._seconds(lambda _: chains(rounds, 0.5)) for _ in range(3))
        return len(self._shares) * rounds * _CHAINS * 16 / seconds

    def _seconds(self, work: Callable[[torch.Tensor], float]) -> float:
        start = time.perf_counter()
        list(self._pool.map(work, self._shares))
        return time.perf_counter() - start
