"""Routers and experts, and the passes that the CPU's and the GPU's tests run on them."""

import torch

from baton.kernels.activation import ClampedSwiGLU
from baton.kernels.experts import ExpertMatrices, Router
from baton.kernels.routing import RoutingRule
from tests.support.quantized_matrices import FORMATS, random_weight
from tests.support.tiny_model import noise

RULES = [
    RoutingRule(7, 3),
    RoutingRule(40, 5, normalizes=False),
    RoutingRule(24, 4, "sigmoid", groups=4, top_groups=2),
    RoutingRule(1, 1, "sigmoid", normalizes=False),
]
CLAMPED = ClampedSwiGLU(1.702, 0.4)


def router_for(kernels, rule, inputs, weight=None):
    count, is_sigmoid = rule.experts, rule.scoring == "sigmoid"
    weight = noise(count, inputs, seed=3) * 4 / inputs**0.5 if weight is None else weight
    tensors = weight, 1 + noise(count, seed=4) / 2, torch.zeros(count, dtype=torch.int64)
    more = {"choice_bias" if is_sigmoid else "bias": kernels.place(noise(count, seed=5) / 4 * weight.any())}
    return Router(rule, *map(kernels.place, tensors), **more)


def experts_for(kernels, rule, held, name, outputs, inputs, is_gated, spoiled=()):
    """`name` is a dtype or a quantized format. AWQ's stands for those whose inputs each expert reorders."""
    parts, height = [], outputs * (2 if is_gated else 1)
    for expert in held:
        if name in FORMATS:
            order = (
                torch.arange(inputs).view(-1, 32).roll(expert, 0).flatten().int() if name == "awq" and expert else None
            )
            weight = random_weight(FORMATS[name], height, inputs, 10 * expert, order)
        else:
            weight = (noise(height, inputs, seed=expert) / inputs**0.5).to(getattr(torch, name))
        bias = noise(height, seed=expert) * (torch.nan if expert in spoiled else 0.5)
        parts.append((kernels.pack_gated if is_gated else kernels.pack)(weight, bias))
    return ExpertMatrices(parts[0].format, 0, 0, rule, held, kernels.stack_experts(parts))


def mixture(kernels, name, groups=1, hidden=96, inner=64, activation=CLAMPED, rule=RULES[0]):
    """Returns a pass of a whole mixture, with its experts in so many groups, as ranks would hold them."""
    router, edges = router_for(kernels, rule, hidden), [rule.experts * at // groups for at in range(groups + 1)]
    held = list(map(range, edges, edges[1:]))
    ups = [experts_for(kernels, rule, own, name, inner, hidden, True) for own in held]
    downs = [experts_for(kernels, rule, own, name, hidden, inner, False) for own in held]

    def body(ops, x):
        choices, total = ops.route(x, router), x
        for own, up, down in zip(held, ups, downs, strict=True):
            slots = ops.expert_linear(ops.expert_linear(x, choices, up, activation), choices, down)
            total = ops.add_experts(slots, choices, own, total)
        return total

    return body
