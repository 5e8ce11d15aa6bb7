"""The router of a mixture of experts, and the list of each expert's slots that the grouped products read.

Order: the logits are an fp32 product (see matmul). A sum over the experts is a `tree_sum`.
"""

import torch
import triton
import triton.language as tl

from baton.kernels.dense import DenseMatrix
from baton.kernels.experts import Router
from baton.kernels.gpu import matmul
from baton.kernels.gpu.device import power_of_two
from baton.kernels.gpu.elementary import INFINITY, LOG2_E, divide, tree_sum
from baton.kernels.gpu.launcher import OPERATIONS, Choices, Launcher, LazySum
from baton.kernels.gpu.rowwise import cover, load_sum

_LOWEST = tl.constexpr(torch.finfo(torch.float32).min)  # an expert that is chosen or shut out has a key below even this
_SCORES_AT_ONCE, _SLOTS_AT_ONCE = 512, 1024  # by one program


@OPERATIONS.register()
def route(gpu: Launcher, x: LazySum, router: Router, kept_ids: torch.Tensor | None = None) -> Choices:
    device, rule = gpu.device, router.rule
    matrix = DenseMatrix("float32", router.weight.numel(), router.weight.nbytes, router.weight, router.bias)
    logits = matmul.multiply(device, gpu.settled(x), matrix, None, matmul.tiles_for(torch.float32)[-1])
    parts, rows, _ = logits.shape
    out, (grid, tile) = device.empty(1, rows, 2 * rule.top_k), cover(rows, rule.experts, True, _SCORES_AT_ONCE)
    tensors = logits, router.choice_bias, router.scales, gpu.row_marks, out, kept_ids
    kept_rows = 0 if kept_ids is None else len(kept_ids)
    device.launch(choose_experts, grid, *tensors, rows, kept_rows, parts, rule, router.chooses_by_logits, *tile)
    slots = device.empty(rule.experts, 1 + rows, dtype=torch.int32)
    columns = power_of_two(rule.top_k, least=2)
    sizes = rows, rule.top_k, _SLOTS_AT_ONCE // columns, columns
    device.launch(list_slots, (rule.experts if rows else 0,), out, slots, router.load, *sizes)
    return Choices(out, slots=slots)


@triton.jit
def _largest(keys: tl.tensor, label: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """Marks the lanes of the `COUNT` labels with the largest keys. Of equal keys, the lower labels are taken."""
    is_taken = tl.full(keys.shape, 0, tl.int1)
    for _ in range(COUNT):
        left = tl.where(is_taken, -INFINITY, keys)
        is_top = left == tl.max(left, 1, keep_dims=True)
        is_taken |= label == tl.min(tl.where(is_top, label, keys.shape[1]), 1, keep_dims=True)
    return is_taken


@triton.jit
def _ranked(keys: tl.tensor, exists: tl.tensor) -> tl.tensor:
    return tl.where(exists, tl.where(keys > _LOWEST, keys, _LOWEST), -INFINITY)  # NaN ranks last


@triton.jit(do_not_specialize=["rows", "kept_rows"])
def choose_experts(
    parts: tl.tensor,
    choice_bias: tl.tensor,
    scales: tl.tensor,
    row_marks: tl.tensor,
    out: tl.tensor,
    kept_ids: tl.tensor,
    rows: tl.int32,
    kept_rows: tl.int32,
    PARTS: tl.constexpr,
    RULE: tl.constexpr,
    BY_LOGITS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Writes each row's choices. A row that pads a graph's batch gets the id -1, and so uses no expert."""
    row, expert = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    exists = expert < RULE.experts
    logits = load_sum(
        parts, row * RULE.experts + expert, (row < rows) & exists, rows.to(tl.int64) * RULE.experts, PARTS
    )
    if RULE.scoring == "softmax":
        peak = tl.max(tl.where(exists, logits, -INFINITY), 1, keep_dims=True)
        scores = tl.where(exists, tl.exp2((logits - peak) * LOG2_E), 0.0)
        scores = divide(scores, tree_sum(scores)[:, None])
    else:
        scores = divide(tl.full([1, 1], 1.0, tl.float32), 1.0 + tl.exp2(-logits * LOG2_E))
    keys = logits if BY_LOGITS else scores
    if choice_bias is not None:
        keys += tl.load(choice_bias + expert, exists, 0.0)
    keys = _ranked(keys, exists)
    if RULE.groups > 1:
        group, group_keys = expert // (RULE.experts // RULE.groups), keys
        for number in range(RULE.groups):
            own = tl.where(group == number, keys, -INFINITY)
            best = tl.max(own, 1, keep_dims=True)
            first = tl.min(tl.where(own == best, expert, COLUMNS), 1, keep_dims=True)
            second = tl.max(tl.where(expert == first, -INFINITY, own), 1, keep_dims=True)
            group_keys = tl.where(group == number, best + second, group_keys)
        keys = tl.where(_largest(_ranked(group_keys, exists), group, RULE.top_groups), keys, -INFINITY)
    is_taken = _largest(keys, expert, RULE.top_k)
    if RULE.normalizes:
        scores = divide(scores, tree_sum(tl.where(is_taken, scores, 0.0))[:, None] + 1e-20)
    choice, live = tl.cumsum(is_taken.to(tl.int32), 1) - 1, is_taken & (row < rows)
    places = out + row * (2 * RULE.top_k) + choice
    is_real = tl.load(row_marks + row, row < rows, -1) >= 0
    ids = tl.where(is_real, expert, -1).to(tl.float32)
    tl.store(places, ids, live)
    if kept_ids is not None:
        tl.store(kept_ids + row * RULE.top_k + choice, ids, live & (row < kept_rows))
    tl.store(places + RULE.top_k, scores * tl.load(scales + expert, exists, 0.0), live)


@triton.jit(do_not_specialize=["rows"])
def list_slots(
    choices: tl.tensor,
    slots: tl.tensor,
    load: tl.tensor,
    rows: tl.int32,
    TOP_K: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Writes one expert's line of `slots`: how many it has, and then their numbers. No two programs share a word."""
    expert, choice = tl.program_id(0), tl.arange(0, COLUMNS)[None, :]
    line, count = slots + expert.to(tl.int64) * (1 + rows), 0
    for first in range(0, rows, ROWS):
        row = first + tl.arange(0, ROWS)
        live = (row < rows)[:, None] & (choice < TOP_K)
        ids = tl.load(choices + row[:, None] * (2 * TOP_K) + choice, live, -1.0).to(tl.int32)
        own = tl.max(tl.where(ids == expert, choice, -1), 1)
        found = (own >= 0).to(tl.int32)
        tl.store(line + count + tl.cumsum(found, 0), row * TOP_K + own, own >= 0)
        count += tl.sum(found, 0)
    tl.store(line, count)
    tl.store(load + expert, tl.load(load + expert) + count)
