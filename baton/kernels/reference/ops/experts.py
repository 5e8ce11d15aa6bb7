"""A mixture of experts: the router, the experts' products, and the sum of their results."""

import math
from dataclasses import replace

import torch
import torch.nn.functional as F

from baton.kernels.activation import Activation
from baton.kernels.dense import DENSE_FORMATS, DenseMatrix
from baton.kernels.experts import ExpertMatrices, Router, stack_plain
from baton.kernels.quantized import QUANTIZED, QuantizedMatrix
from baton.kernels.reference.backend import OPERATIONS, ReferenceBatch
from baton.kernels.reference.ops.linear import activate

_FORMATS = *DENSE_FORMATS, *QUANTIZED

OPERATIONS.register(_FORMATS, "stack_experts")(stack_plain)


@OPERATIONS.register()
def route(batch: ReferenceBatch, x: torch.Tensor, router: Router, kept_ids: torch.Tensor | None = None) -> torch.Tensor:
    """Returns each token's choices. No token is dropped, and a tie goes to the lower id.

    The ids are also written to `kept_ids`, [rows, top_k] of fp32, as far as its rows go, to be read after the pass.
    """
    rule, logits = router.rule, F.linear(x, router.weight, router.bias)
    scores = logits.softmax(1) if rule.scoring == "softmax" else logits.sigmoid()
    keys = logits if router.chooses_by_logits else scores if router.choice_bias is None else scores + router.choice_bias
    if rule.groups > 1:
        by_group = keys.unflatten(1, (rule.groups, -1))
        best = _largest(by_group.topk(2).values.sum(2), rule.top_groups)
        is_open = F.one_hot(best, rule.groups).any(1)
        keys = torch.where(is_open[:, :, None], by_group, -math.inf).flatten(1)
    ids = _largest(keys, rule.top_k).sort(1).values
    weights = scores.gather(1, ids)
    if rule.normalizes:
        weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
    router.load.add_(ids.flatten().bincount(minlength=rule.experts))
    if kept_ids is not None:
        kept_ids[: len(ids)] = ids[: len(kept_ids)]
    return torch.cat([ids.float(), weights * router.scales[ids]], 1)


def _largest(keys: torch.Tensor, count: int) -> torch.Tensor:
    return keys.argsort(dim=1, descending=True, stable=True)[:, :count]


@OPERATIONS.register(_FORMATS)
def expert_linear(
    batch: ReferenceBatch,
    x: torch.Tensor,
    choices: torch.Tensor,
    experts: ExpertMatrices,
    activation: Activation | None = None,
) -> torch.Tensor:
    """Returns, for each slot, its expert's `linear` or gated `activated_linear`.

    `x` has a row for each token, or for each slot. The slots of experts that are not held are undefined.
    """
    ids, ops = choices[:, : experts.rule.top_k].flatten(), OPERATIONS.bind(batch)
    x = x if len(x) == len(ids) else x.repeat_interleave(experts.rule.top_k, 0)
    height = experts.stacked.shape[0] // len(experts.held)
    y = x.new_full((len(ids), height), math.nan)
    for expert in set(ids.int().tolist()) & set(experts.held):
        y[ids == expert] = ops.linear(x[ids == expert], _one_of(experts.stacked, experts.held.index(expert), height))
    return activate(y, activation) if activation else y


def _one_of(stacked: DenseMatrix | QuantizedMatrix, index: int, height: int) -> DenseMatrix | QuantizedMatrix:
    own = slice(index * height, (index + 1) * height)
    bias = None if stacked.bias is None else stacked.bias[own]
    if isinstance(stacked, DenseMatrix):
        return replace(stacked, weight=stacked.weight[own], bias=bias)
    order = None if stacked.order is None else stacked.order[index]
    return replace(stacked, rows=stacked.rows.select(own), bias=bias, order=order)


@OPERATIONS.register()
def add_experts(
    batch: ReferenceBatch, y: torch.Tensor, choices: torch.Tensor, held: range, start: torch.Tensor | None
) -> torch.Tensor:
    """Adds each token's weighted slots of the `held` experts to `start`, one at a time and by ascending id.

    So ranks that hold consecutive experts, and each start from the last one's sum, get the bits of one rank.
    """
    ids, weights = choices.chunk(2, 1)
    total = y.new_zeros(len(choices), y.shape[1]) if start is None else start
    for choice, slots in enumerate(y.view(*ids.shape, y.shape[1]).unbind(1)):
        is_held = (ids[:, choice, None] >= held.start) & (ids[:, choice, None] < held.stop)
        total = torch.where(is_held, total + weights[:, choice, None] * slots, total)
    return total
