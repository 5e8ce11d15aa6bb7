"""Arranges a recurrent layer's small tensors head by head, as `recur` takes them."""

import itertools
from collections.abc import Sequence
from decimal import Context, Decimal

import torch
import torch.nn.functional as F

from baton.kernels.interface import Kernels
from baton.kernels.recurrent import Recurrence
from baton.kv_cache.spec import PANEL
from baton.models.recurrent_sizes import RecurrentSizes
from baton.models.weights.checkpoint import Weights

_IN_SOFTWARE = Context(prec=20)  # so the same on every machine
_MOST_LOG_RATE = 80.0  # its exponential fits in fp32, and any state is forgotten at once


def load_recurrence(
    weights: Weights,
    kernels: Kernels,
    module: str,
    sizes: RecurrentSizes,
    heads: range,
    channels: Sequence[int],
    has_conv_bias: bool,
    is_delta_rule: bool,
) -> Recurrence:
    """Describes rows that hold the queries, keys, values, steps and any strengths of these heads, in that order.

    `channels` has the convolution's first channel for the queries, the keys and the values.
    """
    key_heads = list(map(sizes.key_head_of, heads))
    held, key_dim, value_dim = sizes.key_heads_of(heads), sizes.key_dim, sizes.value_dim
    keys, values, steps = itertools.accumulate([len(held) * key_dim, len(held) * key_dim, len(heads) * value_dim])
    strengths = steps + is_delta_rule * len(heads)
    columns = [
        [key * key_dim, keys + key * key_dim, values + index * value_dim, steps + index, strengths + index]
        for index, key in enumerate(map(held.index, key_heads))
    ]
    count = 2 * sizes.key_heads * key_dim + sizes.value_heads * value_dim
    bias = weights.read_fp32(f"{module}.conv1d.bias", count) if has_conv_bias else torch.zeros(count)
    taps = torch.cat([weights.read_fp32(f"{module}.conv1d.weight", count, 1, sizes.conv_taps)[:, 0], bias[:, None]], 1)
    conv = [torch.zeros(len(heads), sizes.conv_taps + 1, PANEL)]  # the gates are not convolved
    for first, own, width in zip(channels, (key_heads, key_heads, heads), (key_dim, key_dim, value_dim), strict=True):
        rows = first + width * torch.tensor(own)[:, None] + torch.arange(width)
        conv.insert(-1, F.pad(taps[rows].mT, (0, -width % PANEL)))

    def by_head(key: str) -> torch.Tensor:
        return weights.read_fp32(f"{module}.{key}", sizes.value_heads)[heads.start : heads.stop]

    if weights.has_module(f"{module}.rate"):  # as a GGUF file has it
        rates = by_head("rate.weight").tolist()
    else:
        rates = [
            -float(_IN_SOFTWARE.exp(Decimal(each))) for each in by_head("A_log").clamp(max=_MOST_LOG_RATE).tolist()
        ]
    skips = torch.zeros(len(heads)) if is_delta_rule else by_head("D")
    constants = torch.stack([torch.tensor(rates), by_head("dt_bias"), skips], 1)
    tensors = torch.tensor(columns, dtype=torch.int32), torch.cat(conv, 2), constants
    return Recurrence(is_delta_rule, *map(kernels.place, tensors))
