"""Tiles as they are fitted to a card, and the persistent product that cards with TMA get."""

from functools import partial

import pytest
import torch
from triton.runtime import interpreter

from baton.kernels.gpu import matmul, persistent_matmul, tiles
from baton.kernels.gpu.backend import TritonKernels
from baton.kernels.gpu.device import Device
from baton.kernels.gpu.interpreter import Interpreter
from baton.kernels.interface import DTYPES
from tests.kernels.expert_cases import CLAMPED
from tests.support.quantized_matrices import FORMATS, random_weight
from tests.support.tiny_model import noise

EVERY = matmul.tiles_for(torch.bfloat16)
PERSISTENT = [tile for tile in EVERY if tile.is_persistent]


@pytest.fixture
def launched(device, monkeypatch):
    """Gives the device TMA, if it is the interpreter, and lists the kernels that it launches."""
    if isinstance(device, Interpreter):
        device.architecture, unchecked = "sm_90", interpreter.InterpreterBuilder()
        # A descriptor bounds its own loads.
        monkeypatch.setattr(interpreter.interpreter_builder, "create_descriptor_load", unchecked.create_descriptor_load)
    elif torch.cuda.get_device_capability(device.place) < (9, 0):
        pytest.skip("this card has no TMA")
    kernels, run = [], device._run
    monkeypatch.setattr(device, "_run", lambda kernel, *rest: (kernels.append(kernel), run(kernel, *rest)))
    return kernels


def operands(device, dtype, rows, inputs, height, has_bias=True):
    x, weight = noise(rows, inputs), noise(height, inputs, seed=1) / inputs**0.5
    bias = noise(height, seed=2).to(DTYPES[dtype]) if has_bias else None
    return x.to(device.place, DTYPES[dtype]), TritonKernels(device, dtype).pack(weight.to(DTYPES[dtype]), bias)


@pytest.mark.parametrize(
    ("dtype", "rows", "inputs", "height", "activation", "has_bias"),
    [
        ("bfloat16", 300, 72, 140, None, False),  # a program takes several tiles, each with ragged edges
        ("float16", 19, 1152, 17, None, True),  # in two parts
        ("bfloat16", 130, 80, 2 * 75, "silu", True),
        ("float16", 1, 64, 2 * 64, CLAMPED, False),
        ("bfloat16", 5, 8, 33, "gelu", True),
    ],
)
def test_a_persistent_tile_gives_the_first_tiles_bits(
    device, launched, dtype, rows, inputs, height, activation, has_bias
):
    x, matrix = operands(device, dtype, rows, inputs, height, has_bias)
    first, *others = (tiles.multiply(device, x, matrix, activation, tile) for tile in (EVERY[0], *PERSISTENT))
    assert launched == [matmul.product, *[persistent_matmul.persistent_product] * 2]
    assert first.isfinite().all() and all(torch.equal(other, first) for other in others)


def test_a_graph_replays_a_persistent_product_on_new_inputs(device, launched):
    x, matrix = operands(device, "bfloat16", 20, 64, 40)
    result, work = device.empty(1, 20, 40), partial(tiles.multiply, device, x, matrix, None)

    def into_result():
        out = work(PERSISTENT[0])
        device.queue(lambda: result.copy_(out))

    into_result()
    replay = device.capture(into_result)
    x.mul_(-3)
    replay()
    assert launched == [persistent_matmul.persistent_product] * 2 and torch.equal(result, work(EVERY[0]))


def card(architecture):
    return Device(torch.device("cpu"), architecture, "no card")


def test_tma_is_used_only_where_the_card_and_the_operands_allow():
    def is_persistent(architecture, x, matrix, is_grouped=False):
        return tiles.fitted(card(architecture), x, matrix, PERSISTENT[0], is_grouped).is_persistent

    x, matrix = operands(card("sm_90"), "bfloat16", 4, 64, 8)
    having = [number for number in (80, 86, 89, 90, 100, 120, 999) if is_persistent(f"sm_{number}", x, matrix)]
    assert having == [90, 100, 120]
    assert not is_persistent("sm_90", x, matrix, is_grouped=True)
    assert not is_persistent("sm_90", x[:0], matrix)
    assert not is_persistent("sm_90", x.flatten()[4:68].view(1, 64), matrix)  # starts 8 bytes off
    assert not is_persistent("sm_90", *operands(card("sm_90"), "bfloat16", 4, 60, 8))
    assert not is_persistent(
        "sm_90", x, TritonKernels(card("sm_90"), "bfloat16").pack(random_weight(FORMATS["q8_0"], 8, 64))
    )


@pytest.mark.parametrize(("architecture", "expected"), [("sm_90", PERSISTENT), ("sm_89", [])])
def test_tuning_times_the_persistent_tiles_only_with_tma(monkeypatch, architecture, expected):
    device, timed, chooser = card(architecture), [], tiles.Tiles()
    _, matrix = operands(device, "bfloat16", 1, 64, 8)
    monkeypatch.setattr(device, "seconds", lambda work: timed.append(work.args[-1]) or -work.args[-1].is_persistent)
    assert not chooser.for_product(matrix, torch.bfloat16, None, 4096).is_persistent  # not until it has been timed
    chooser.tune(device, matrix, torch.bfloat16, None, 4096)
    assert {tile for tile in timed if tile.is_persistent} == set(expected)
    assert chooser.for_product(matrix, torch.bfloat16, None, 4096).is_persistent == bool(expected)
