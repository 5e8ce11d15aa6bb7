"""Runs the encoder of an encoder-decoder model, and leaves its cross-attention KV in the pool."""

from collections.abc import Sequence
from typing import Protocol

import torch

from baton.kernels.interface import Forward, KVCache, TokenSpan
from baton.runner.spans import with_working_blocks


class SourceEncoder(Protocol):
    passes: list[tuple[Forward, KVCache]]  # each with the cache that it uses

    def run(self, sources: Sequence[TokenSpan]) -> None: ...


class InPoolEncoder(SourceEncoder):
    """One pass, whose self-attention borrows the source's own blocks."""

    def __init__(self, encode_and_store: Forward, pool: KVCache) -> None:
        self.passes = [(encode_and_store, pool)]

    def run(self, sources: Sequence[TokenSpan]) -> None:
        self.passes[0][0](sources)


class ScratchEncoder(SourceEncoder):
    """Two passes, for a quantized pool, which would round the self-attention's KV and save nothing by it."""

    def __init__(self, encode: Forward, scratch: KVCache, encoded: torch.Tensor, store: Forward, pool: KVCache) -> None:
        """`store` reads its input from `encoded`."""
        self.passes, self._encoded = [(encode, scratch), (store, pool)], encoded

    def run(self, sources: Sequence[TokenSpan]) -> None:
        (encode, scratch), (store, _) = self.passes
        rows = encode(with_working_blocks(sources, scratch.layout))
        self._encoded[: len(rows)] = rows
        store(sources)
