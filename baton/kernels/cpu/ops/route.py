"""The router of a mixture of experts.

Order: a logit is its bias, then one fp32 chain over the inputs (see matmul). The softmax's total is 16 chains, by
id % 16, which meet in a fixed tree. The chosen scores are added by ascending id.
"""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from baton.kernels.cpu.elementary import exp, sigmoid
from baton.kernels.cpu.jit import inline_kernel, kernel
from baton.kernels.cpu.matmul import LEFT_STRIDE, MAX_DEPTH, multiply
from baton.kernels.cpu.recorder import OPERATIONS, ProgramRecorder, RecordedRows, TaskGrid
from baton.kernels.cpu.threads import fetch_add
from baton.kernels.cpu.vectors import (
    LANES,
    address_of,
    first_lanes,
    floats_at,
    lane_max,
    lane_sum,
    larger,
    load,
    splat,
    store,
)
from baton.kernels.experts import Router

_TASK_ROWS = 24
_LOWEST = float(np.finfo(np.float32).min)  # an expert that is chosen or shut out has a key below even this


@OPERATIONS.register()
def route(
    recorder: ProgramRecorder, x: RecordedRows, router: Router, kept_ids: torch.Tensor | None = None
) -> RecordedRows:
    rule, padding = router.rule, -router.rule.experts % LANES
    weight = F.pad(router.weight, (0, 0, 0, padding)).unflatten(0, (-1, LANES)).mT.contiguous()
    bias, choice_bias = (
        torch.zeros(rule.experts + padding) if each is None else F.pad(each, (0, padding))
        for each in (router.bias, router.choice_bias)
    )
    return recorder.record(
        _route_task,
        x.resized(2 * rule.top_k),
        weight.bfloat16() if weight.bfloat16().float().equal(weight) else weight,  # the same values in half the bytes
        grid=TaskGrid(x.count_field, _TASK_ROWS),
        scratch_floats=_TASK_ROWS * LEFT_STRIDE + (_TASK_ROWS + 5) * len(bias),
        source=x,
        bias=bias,
        choice_bias=choice_bias,
        scales=router.scales,
        load=router.load,
        kept_ids=kept_ids,
        kept_rows=0 if kept_ids is None else len(kept_ids),
        experts=rule.experts,
        padded=len(bias),
        is_softmax=rule.scoring == "softmax",
        normalizes=rule.normalizes,
        chooses_by_logits=router.chooses_by_logits,
        groups=rule.groups,
        top_groups=rule.top_groups,
    )


@inline_kernel
def _score(op: Any, logits: Any, scores: Any) -> None:
    if not op.is_softmax:
        for at in range(0, op.padded, LANES):
            store(scores + at, sigmoid(load(logits + at)))
        return
    peak, total = splat(-np.inf), splat(0.0)
    for at in range(0, op.padded, LANES):
        peak = larger(first_lanes(load(logits + at), op.experts - at, -np.inf), peak)
    peak = splat(lane_max(peak))
    for at in range(0, op.padded, LANES):
        store(scores + at, first_lanes(exp(load(logits + at) - peak), op.experts - at, 0.0))
        total = total + load(scores + at)
    total = splat(lane_sum(total))
    for at in range(0, op.padded, LANES):
        store(scores + at, load(scores + at) / total)


@kernel
def _take_largest(keys: Any, padded: int, count: int, is_taken: Any) -> None:
    """Marks the `count` largest keys with a 1 in `is_taken`. Of equal keys, the first ones are taken."""
    for at in range(0, padded, LANES):
        store(is_taken + at, splat(0.0))
    for _ in range(count):
        highest = load(keys)
        for at in range(LANES, padded, LANES):
            highest = larger(load(keys + at), highest)
        top, index = lane_max(highest), 0
        while keys[index] != top:
            index += 1
        keys[index], is_taken[index] = np.float32(-np.inf), np.float32(1)


@inline_kernel
def _shut_out_groups(op: Any, keys: Any, group_keys: Any, is_taken: Any) -> None:
    size = op.experts // op.groups
    for group in range(op.padded):
        group_keys[group] = np.float32(-np.inf)
    for group in range(op.groups):
        best = second = np.float32(_LOWEST)
        for expert in range(group * size, (group + 1) * size):
            best, second = max(best, keys[expert]), max(second, min(best, keys[expert]))
        group_keys[group] = max(best + second, np.float32(_LOWEST))
    _take_largest(group_keys, op.padded, op.top_groups, is_taken)
    for expert in range(op.experts):
        if not is_taken[expert // size]:
            keys[expert] = np.float32(-np.inf)


@kernel
def _route_task(op: Any, batch: Any, task: Any, weights: Any) -> None:
    first, top_k, padded = task.number * _TASK_ROWS, op.target_width // 2, op.padded
    height, staged = min(_TASK_ROWS, task.items - first), floats_at(task.scratch)
    all_logits = staged + _TASK_ROWS * LEFT_STRIDE
    scores = all_logits + _TASK_ROWS * padded
    keys, is_taken, group_keys, counts = scores + padded, scores + 2 * padded, scores + 3 * padded, scores + 4 * padded

    for begin in range(0, op.source_width, MAX_DEPTH):
        depths = min(MAX_DEPTH, op.source_width - begin)
        for row in range(height):
            source = floats_at(op.source) + ((first + row) * op.source_stride + begin)
            for column in range(0, depths, LANES):
                store(staged + (row * LEFT_STRIDE + column), load(source + column))
        part = weights + begin * LANES
        right = (part, np.int64(LANES), op.source_width * LANES, depths, padded // LANES)
        start = (all_logits, padded) if begin else (floats_at(op.bias), np.int64(0))
        following = address_of(part + MAX_DEPTH * LANES)
        multiply((staged, height), right, start, (all_logits, padded), (following, following - address_of(part)))

    for at in range(0, padded, LANES):
        store(counts + at, splat(0.0))
    for row in range(height):
        logits, target = all_logits + row * padded, floats_at(op.target) + (first + row) * op.target_stride
        _score(op, logits, scores)
        for at in range(0, padded, LANES):
            key = (
                load(logits + at) if op.chooses_by_logits else load(scores + at) + load(floats_at(op.choice_bias) + at)
            )
            store(keys + at, first_lanes(larger(key, splat(_LOWEST)), op.experts - at, -np.inf))  # NaN ranks last
        if op.groups > 1:
            _shut_out_groups(op, keys, group_keys, is_taken)
        _take_largest(keys, padded, top_k, is_taken)
        taken, total = 0, np.float32(0)
        for expert in range(op.experts):  # without a branch, which would be mispredicted for each choice
            target[taken] = np.float32(expert)
            taken += int(is_taken[expert])
        for choice in range(top_k):
            total += scores[int(target[choice])]
        total = total + np.float32(1e-20) if op.normalizes else np.float32(1)
        for choice in range(top_k):
            expert = int(target[choice])
            target[top_k + choice] = scores[expert] / total * floats_at(op.scales)[expert]
            counts[expert] = counts[expert] + np.float32(1)
        if first + row < op.kept_rows:
            for choice in range(top_k):
                floats_at(op.kept_ids)[(first + row) * top_k + choice] = target[choice]
    for expert in range(op.experts):
        if counts[expert]:
            fetch_add(op.load + 8 * expert, np.int64(counts[expert]))
