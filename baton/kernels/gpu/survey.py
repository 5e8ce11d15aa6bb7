"""Walks a forward pass with widths in place of rows, to learn what it will need."""

import torch

from baton.kernels.activation import GATES, Activation
from baton.kernels.gpu.matmul import Matrix
from baton.kernels.interface import KVCache, Move, Rotary, Sees
from baton.kv_cache.layout import KVLayout


class Survey:
    def __init__(self) -> None:
        self.vocab_size = 1  # a later pipeline stage looks no token up
        self.layout: KVLayout | None = None
        self.positions = 0
        self.sharing_heads = 1  # query heads for each KV head
        self.products: dict[object, tuple[Matrix, Activation | None, bool]] = {}  # and whether on logit rows alone
        self.is_on_logit_rows = False
        self.sights: set[Sees] = set()

    def embed(self, table: Matrix, scale: float = 1.0) -> int:
        self.vocab_size = table.weight.shape[0]
        return table.weight.shape[1]

    def rms_norm(self, x: int, gain: torch.Tensor, eps: float, residual: int | None = None) -> int:
        return x

    def layer_norm(self, x: int, gain: torch.Tensor, bias: torch.Tensor, eps: float) -> int:
        return x

    def norm_heads(self, x: int, gains: torch.Tensor, eps: float) -> int:
        return x

    def linear(self, x: int, weights: Matrix, residual: int | None = None) -> int:
        self.products.setdefault((weights.weight.shape, None), (weights, None, self.is_on_logit_rows))
        return weights.weight.shape[0]

    def activated_linear(self, x: int, weights: Matrix, activation: Activation) -> int:
        self.products.setdefault((weights.weight.shape, activation), (weights, activation, self.is_on_logit_rows))
        return weights.weight.shape[0] // (2 if activation in GATES else 1)

    def rope_and_store(self, qkv: int, rotary: Rotary, cache: KVCache, layer: int) -> int:
        self.layout, self.positions = cache.layout, len(rotary.cos)
        keys = (spec := cache.layout.spec_of(layer)).kv_heads * spec.head_dim
        self.sharing_heads = max(self.sharing_heads, qkv // keys - 2)
        return qkv - 2 * keys

    def attend(
        self,
        queries: int,
        cache: KVCache,
        layer: int,
        scale: float,
        sees: Sees = "earlier",
        bias: torch.Tensor | None = None,
    ) -> int:
        self.sights.add(sees)
        return queries

    def keep_logit_rows(self, x: int) -> int:
        self.is_on_logit_rows = True
        return x

    def relay(self, x: int | None, width: int, move: Move) -> int:
        return width
