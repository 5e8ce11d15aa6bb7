"""What 8-bit KV costs and gains beside 16-bit KV, for `python -m benchmarks.perplexity --kv_dtypes`."""

import time
from collections import defaultdict

import torch

from baton.kernels.interface import TokenSpan
from baton.kv_cache.layout import QUANTIZED_KV_DTYPES
from baton.models.config import read_model_config
from benchmarks.quantized_accuracy import baton_logprobs
from tests.support.in_process import load_executor

CHUNK_TOKENS, STREAMS, _DECODE_STEPS = 512, 8, 4


@torch.inference_mode()
def accuracy(executors, parts):
    """Returns each executor's perplexity, and its mean KL divergence from the first."""
    rows = defaultdict(list)
    for part in parts:
        found = {name: baton_logprobs(executor, part[:-1]) for name, executor in executors.items()}
        first = next(iter(found.values()))
        for name, own in found.items():
            losses, divergences = -own[range(len(own)), part[1:]], (first.exp() * (first - own)).sum(1)
            rows[name].append(torch.stack([losses, divergences], 1))
    means = {name: torch.cat(each).mean(0) for name, each in rows.items()}
    return {name: (loss.exp().item(), divergence.item()) for name, (loss, divergence) in means.items()}


@torch.inference_mode()
def speeds(executors, tokens, rounds):
    """Returns each executor's tokens/s in a prefill of `tokens`, and in decodes of 1 and `STREAMS` streams after it.

    The executors take turns, and each step counts with its fastest time, so a busy machine favours none.
    """
    fastest = defaultdict(lambda: float("inf"))

    def timed(name, step, spans):
        began = time.perf_counter()
        executors[name].forward(spans)
        fastest[name, step] = min(fastest[name, step], time.perf_counter() - began)

    def table(name, stream):
        size = len(executors[name].cache.data) // STREAMS
        return range(stream * size, (stream + 1) * size)

    starts = range(0, len(tokens), CHUNK_TOKENS)
    for _ in range(rounds):
        for start in starts:
            for name in executors:
                timed(name, start, [TokenSpan(tokens[start : start + CHUNK_TOKENS], start, table(name, 0), 1)])
    for executor in executors.values():
        pools = executor.cache.data.unflatten(0, (STREAMS, -1))
        pools[1:] = pools[0]
    for _ in range(8 * rounds):
        for streams in (1, STREAMS):
            for name in executors:
                for step in range(_DECODE_STEPS):  # each stream in turn, so that its KV is not in the CPU's caches
                    tables = [table(name, (step + stream) % STREAMS) for stream in range(streams)]
                    timed(name, f"{streams} streams", [TokenSpan(tokens[:1], len(tokens), own, 1) for own in tables])
    return {
        name: (
            len(tokens) / sum(fastest[name, start] for start in starts),
            *(streams / fastest[name, f"{streams} streams"] for streams in (1, STREAMS)),
        )
        for name in executors
    }


def load_executors(folder, context, threads):
    config, executors = read_model_config(folder), {}
    for dtype in (config.dtype, *QUANTIZED_KV_DTYPES):
        layout = config.kv_layout(32, dtype)
        blocks = STREAMS * layout.groups * layout.logical_blocks_for(context + 1)
        sizes = {"num_blocks": blocks, "max_seq_len": context + 1}
        executors[dtype] = load_executor(folder, threads=threads, kv_dtype=dtype, **sizes)
    return executors


def report(folder, parts, tokens, threads, rounds):
    executors = load_executors(folder, max(len(tokens), *map(len, parts)), threads)
    scores, rates = accuracy(executors, parts), speeds(executors, tokens, rounds)
    print(f"{len(parts)} windows of {len(parts[0])} tokens. Tokens/s at {len(tokens)} tokens, on {threads} threads:")
    print(f"| KV | Bytes a token | Perplexity | KL divergence | Prefill | Decode, 1 stream | {STREAMS} streams |")
    print("|---" * 7 + "|")
    usual = next(iter(scores.values()))[0]
    for name, executor in executors.items():
        layout, (perplexity, divergence) = executor.layout, scores[name]
        size = layout.groups * layout.block_bytes // layout.tokens_per_block
        cells = name, f"{size:,}", f"{perplexity:.3f} ({perplexity / usual - 1:+.2%})", f"{divergence:.4f}"
        print("|", " | ".join([*cells, *(f"{rate:.1f}" for rate in rates[name])]), "|")
