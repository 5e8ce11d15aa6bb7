"""The kernel interface in plain torch: slow, readable, and what the tuned kernels are compared with.

It uses library reductions, so its last bits depend on the batch and the machine.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F

from baton.kernels.activation import GATES, Activation
from baton.kernels.interface import (
    DTYPES,
    Forward,
    KVCache,
    Move,
    Ops,
    Rotary,
    Rows,
    SampleResult,
    SampleSpec,
    Sees,
    TokenSpan,
)
from baton.kernels.noise import mix
from baton.kernels.plain_memory import PlainMemory
from baton.kv_cache.layout import KVLayout

Weights = tuple[torch.Tensor, torch.Tensor | None]
_ELEMENTS_AT_ONCE = 1 << 24  # of a matrix, in fp32: a GPU's memory is mostly taken by the pool
_TANH_GELU = partial(F.gelu, approximate="tanh")
_ACTIVATIONS: dict[Activation, Callable[[torch.Tensor], torch.Tensor]] = {
    "silu": F.silu,
    "gelu_tanh": _TANH_GELU,
    "gelu_new": _TANH_GELU,
    "gelu": F.gelu,
    "relu": F.relu,
    "tanh": torch.tanh,
}


class ReferenceOps:
    def __init__(self, spans: Sequence[TokenSpan], device: torch.device = PlainMemory.device) -> None:
        self._spans = spans
        self._device = device

    def embed(self, table: Weights, scale: float = 1.0) -> torch.Tensor:
        ids = torch.tensor([token for span in self._spans for token in span.tokens], device=table[0].device)
        x = table[0][ids.clamp(max=len(table[0]) - 1)].float() * scale
        for span, rows in zip(self._spans, self._by_span(x), strict=True):
            if span.virtual:
                rows[span.virtual.offsets] = span.virtual.rows.to(x.device)
        return x

    def rms_norm(
        self, x: torch.Tensor, gain: torch.Tensor, eps: float, residual: torch.Tensor | None = None
    ) -> torch.Tensor:
        y = F.rms_norm(x, gain.shape, gain.float(), eps)
        return y if residual is None else y + residual

    def layer_norm(self, x: torch.Tensor, gain: torch.Tensor, bias: torch.Tensor, eps: float) -> torch.Tensor:
        return F.layer_norm(x, gain.shape, gain.float(), bias.float(), eps)

    def norm_heads(self, x: torch.Tensor, gains: torch.Tensor, eps: float) -> torch.Tensor:
        heads = x[:, : gains.numel()].unflatten(1, gains.shape)
        normed = F.rms_norm(heads, gains.shape[1:], eps=eps) * gains.float()
        return torch.cat([normed.flatten(1), x[:, gains.numel() :]], dim=1)

    def linear(self, x: torch.Tensor, weights: Weights, residual: torch.Tensor | None = None) -> torch.Tensor:
        weight, bias = weights[:2]
        if weight.dtype == torch.bfloat16:
            x = x.bfloat16().float()
        y = torch.cat([F.linear(x, part.float()) for part in weight.split(_ELEMENTS_AT_ONCE // x.shape[1])], dim=1)
        y = y if bias is None else y + bias.float()
        return y if residual is None else y + residual

    def activated_linear(self, x: torch.Tensor, weights: Weights, activation: Activation) -> torch.Tensor:
        if activation not in GATES:
            return _ACTIVATIONS[activation](self.linear(x, weights))
        gate, up = self.linear(x, weights).chunk(2, dim=1)
        return _ACTIVATIONS[activation](gate) * up

    def rope_and_store(self, qkv: torch.Tensor, rotary: Rotary, cache: KVCache, layer: int) -> torch.Tensor:
        layout, spec = cache.layout, cache.layout.spec_of(layer)
        places = [
            (_table(span, layout, layer), span.start + i) for span in self._spans for i in range(len(span.tokens))
        ]
        positions = [position for _, position in places]
        heads = qkv.view(len(qkv), -1, spec.head_dim)
        cos, sin = rotary.cos[positions, None], rotary.sin[positions, None]
        first, second = heads[:, : -spec.kv_heads].chunk(2, dim=2)
        rotated = torch.cat([first * cos - second * sin, second * cos + first * sin], dim=2)
        keys, values = _keys_and_values(cache, layer)
        blocks = [table[position // layout.tokens_per_block] for table, position in places]
        slots = [position % layout.tokens_per_block for position in positions]
        keys[blocks, :, slots] = rotated[:, -spec.kv_heads :].to(keys.dtype)
        values[blocks, :, slots] = heads[:, -spec.kv_heads :].to(values.dtype)
        return rotated[:, : -spec.kv_heads].flatten(1)

    def attend(
        self,
        queries: torch.Tensor,
        cache: KVCache,
        layer: int,
        scale: float,
        sees: Sees = "earlier",
        bias: torch.Tensor | None = None,
    ) -> torch.Tensor:
        spec, outputs = cache.layout.spec_of(layer), []
        for span, rows in zip(self._spans, self._by_span(queries), strict=True):
            positions = torch.arange(span.start, span.start + len(rows))
            end = span.source if sees == "source" else span.start + len(rows)
            window = spec.window or span.start + len(rows)
            oldest = max(cache.layout.first_position, span.start + 1 - window, span.source * (sees == "target"))
            keys, values = (
                part[_table(span, cache.layout, layer)].transpose(0, 1).flatten(1, 2)[:, oldest:end].float()
                for part in _keys_and_values(cache, layer)
            )
            ages = positions[:, None] - torch.arange(oldest, end)
            heads = rows.view(len(rows), -1, spec.head_dim).transpose(0, 1)
            mask = (((ages >= 0) | (sees == "source")) & (ages < window)).to(rows.device)
            if bias is not None:
                reach = bias.shape[1] // 2
                mask = torch.where(mask, bias[:, reach - ages.clamp(-reach, reach)], -math.inf)
            mixed = F.scaled_dot_product_attention(heads, keys, values, mask, scale=scale, enable_gqa=True)
            outputs.append(mixed.transpose(0, 1).flatten(1))
        return torch.cat(outputs)

    def keep_logit_rows(self, x: torch.Tensor) -> torch.Tensor:
        parts = zip(self._spans, self._by_span(x), strict=True)
        return torch.cat([rows[span.logit_offsets.start : span.logit_offsets.stop] for span, rows in parts])

    def relay(self, x: torch.Tensor | None, width: int, move: Move) -> torch.Tensor:
        if x is None:
            x = torch.empty(sum(len(span.tokens) for span in self._spans), 0, device=self._device)
        move(x, result := x.new_empty(len(x), width))
        return result

    def _by_span(self, x: torch.Tensor) -> Sequence[torch.Tensor]:
        return torch.split(x, [len(span.tokens) for span in self._spans])


def _table(span: TokenSpan, layout: KVLayout, layer: int) -> list[int]:
    return list(span.blocks[layout.place_of(layer)[0] :: layout.groups])


def _keys_and_values(cache: KVCache, layer: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Views of one layer, both [blocks, kv_heads, tokens_per_block, head_dim]."""
    dim, tokens = cache.layout.specs[layer].head_dim, cache.layout.tokens_per_block
    keys, values = cache.of_layer(layer).unbind(2)
    return keys.unflatten(2, (dim, tokens)).transpose(2, 3), values.unflatten(2, (tokens, dim))


class ReferenceKernels(PlainMemory):
    family = instruction_set = "reference"

    def __init__(self, device: torch.device = PlainMemory.device) -> None:
        self.device = device
        self.progress = 0

    def pack(self, weight: torch.Tensor, bias: torch.Tensor | None = None, whole_outputs: int = 0) -> Weights:
        return weight.to(self.device, copy=weight.is_cpu).contiguous(), None if bias is None else self.place(bias)

    def pack_gated(self, weight: torch.Tensor, bias: torch.Tensor | None = None) -> Weights:
        return self.pack(weight, bias)

    def elements_of(self, matrix: Weights) -> int:
        return matrix[0].numel()

    def allocate_cache(self, layout: KVLayout, num_blocks: int) -> KVCache:
        data = torch.empty(num_blocks, layout.block_elements, dtype=DTYPES[layout.dtype], device=self.device)
        return KVCache(layout, data)

    def expect_writes(self, cache: KVCache, blocks: range) -> None:
        pass

    def prepare(self, forward: Callable[[Ops], Rows], max_tokens: int, max_logit_rows: int) -> Forward:
        def run(spans: Sequence[TokenSpan], meanwhile: Callable[[], None] | None = None) -> torch.Tensor:
            if meanwhile:
                meanwhile()
            self.progress += 1
            return forward(ReferenceOps(spans, self.device))

        return run

    def copy_rows(self, logits: torch.Tensor, rows: Sequence[int]) -> torch.Tensor:
        return logits[list(rows)]

    def sample(self, logits: torch.Tensor, draws: Sequence[SampleSpec], num_tokens: int) -> list[SampleResult]:
        return [_sample_row(logits[draw.row].cpu().double(), draw, num_tokens) for draw in draws]


def _sample_row(logits: torch.Tensor, draw: SampleSpec, num_tokens: int) -> SampleResult:
    def ranked(values: torch.Tensor) -> list[int]:
        order = values[:num_tokens].argsort(descending=True, stable=True)
        return order[values[order].isfinite()].tolist()

    scores = logits if draw.processed is None else draw.processed.cpu().double()
    allowed = [i for i in ranked(scores) if draw.allowed is None or draw.allowed[i // 32] >> (i % 32) & 1]
    kept = allowed[: draw.top_k or None] if draw.given is None else [draw.given]
    if not kept:
        return SampleResult(None, None, [])
    token = kept[0]
    if draw.temperature > 0:
        chances = torch.softmax(scores[kept] / draw.temperature, 0)
        needed = (chances.cumsum(0) - chances < draw.top_p) & (chances >= draw.min_p * chances[0])
        needed[0] = True
        waits = torch.tensor([-math.log1p(-((mix(draw.noise_key, i) >> 12) + 0.5) / 2**52) for i in kept])
        token = kept[int(torch.where(needed, chances / waits, 0).argmax())]
    if draw.logprobs is None:
        return SampleResult(token, None, [])
    logprobs = torch.log_softmax(logits, 0).tolist()
    listed = allowed if draw.lists_candidates else ranked(logits)
    return SampleResult(token, logprobs[token], [(i, logprobs[i]) for i in listed[: draw.logprobs]])
