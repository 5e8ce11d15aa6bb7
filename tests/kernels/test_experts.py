"""The CPU's operations of a mixture of experts, against the reference and against themselves in other batches."""

import hashlib

import pytest
import torch

from baton.kernels.cpu.backend import CpuKernels
from baton.kernels.interface import DTYPES, NUMERICS_VERSION
from baton.kernels.reference.backend import ReferenceKernels
from tests.kernels.expert_cases import CLAMPED, RULES, experts_for, mixture, router_for
from tests.kernels.test_operations import ROWS, assert_close_and_invariant, program, rows
from tests.support.quantized_matrices import FORMATS, exact_inputs
from tests.support.tiny_model import noise


def routing(kernels, x, rule, weight=None):
    router = router_for(kernels, rule, x.shape[1], weight)
    return program(kernels, x, lambda ops, x: ops.route(x, router)), router


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("inputs", [33, 700])
def test_route(rule, inputs):
    assert_close_and_invariant(lambda kernels: routing(kernels, noise(ROWS, inputs), rule)[0], 1e-5)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("kernels", [ReferenceKernels(), CpuKernels(3)], ids=["reference", "cpu"])
def test_ties_go_to_the_lower_id_and_every_token_is_counted(rule, kernels):
    run, router = routing(kernels, noise(ROWS, 8), rule, torch.zeros(rule.experts, 8))
    assert rows(run, 0, ROWS)[:, : rule.top_k].tolist() == [list(range(rule.top_k))] * ROWS
    assert router.load.tolist() == [ROWS] * rule.top_k + [0] * (rule.experts - rule.top_k)


def assert_keeps_the_ids_that_fit(kernels, rule):
    x, router, kept = noise(50, 40), router_for(kernels, rule, 40), kernels.place(torch.full((40, rule.top_k), -1.0))
    ids = rows(program(kernels, x, lambda ops, x: ops.route(x, router, kept[:30])), 0, 50)[:, : rule.top_k]
    assert kept.tolist() == ids[:30].tolist() + [[-1] * rule.top_k] * 10


@pytest.mark.parametrize("kernels", [ReferenceKernels(), CpuKernels(3)], ids=["reference", "cpu"])
def test_a_router_keeps_the_ids_that_fit(kernels):
    assert_keeps_the_ids_that_fit(kernels, RULES[0])


@pytest.mark.parametrize("rule", RULES[:3])
def test_a_row_that_is_not_a_number_spoils_no_other(rule):
    x, kernels = noise(30, 96), CpuKernels(2)
    expected = rows(program(kernels, x, body := mixture(kernels, "float32", rule=rule)), 0, 30)
    x[3, 0], x[4, 1] = torch.nan, torch.inf
    found = rows(program(kernels, x, body), 0, 30)
    assert (found != expected).any(1).nonzero().flatten().tolist() == [3, 4]


@pytest.mark.parametrize("name", [*DTYPES, *FORMATS])
@pytest.mark.parametrize("activation", [None, CLAMPED])
def test_the_grouped_product_in_every_format(name, activation):
    x, rule = exact_inputs(ROWS, 352), RULES[0]

    def build(kernels):
        router, experts = (
            router_for(kernels, rule, 352),
            experts_for(kernels, rule, range(7), name, 70, 352, bool(activation)),
        )

        def body(ops, x):
            choices = ops.route(x, router)
            return ops.add_experts(ops.expert_linear(x, choices, experts, activation), choices, range(7), None)

        return program(kernels, x, body)

    assert_close_and_invariant(build, 2e-4)


@pytest.mark.parametrize(("name", "golden"), [("bfloat16", "c242d774d046ab07"), ("q4_k", "7f9e0ce589a4f4f5")])
def test_groups_of_experts_give_the_golden_bits_of_one(name, golden):
    """A change to a hash is a change to users' answers: raise NUMERICS_VERSION with it."""
    for groups in 1, 2, 7:
        kernels = CpuKernels(2)
        found = rows(program(kernels, noise(ROWS, 96), mixture(kernels, name, groups)), 0, ROWS)
        assert hashlib.sha256(found.numpy().tobytes()).hexdigest()[:16] == {1: golden}[NUMERICS_VERSION]


@pytest.mark.parametrize("name", ["bfloat16", "q4_k"])
def test_an_expert_that_no_token_chose_is_not_read(name):
    """Its panels are moved to the address 0, where a read would end the process."""
    kernels, rule, x = CpuKernels(2), RULES[0], noise(9, 64)
    router, experts = (
        router_for(kernels, rule, 64, torch.zeros(7, 64)),
        experts_for(kernels, rule, range(7), name, 70, 64, False),
    )

    def body(ops, x):
        choices = ops.route(x, router)
        return ops.add_experts(ops.expert_linear(x, choices, experts), choices, range(7), None)

    expected = rows(run := program(kernels, x, body), 0, 9)
    experts.stacked.offsets[rule.top_k :] = -experts.stacked.panels[0].data_ptr()
    assert torch.equal(rows(run, 0, 9), expected)


def test_the_elementwise_operations():
    def body(ops, x):
        capped = ops.soft_cap(ops.scale_and_add(ops.take_columns(x, range(3, 73)), 9.0), 5.0)
        return ops.scale_and_add(capped, 0.3, ops.take_columns(x, range(30, 100)))

    assert_close_and_invariant(lambda kernels: program(kernels, noise(ROWS, 100), body), 1e-5)
