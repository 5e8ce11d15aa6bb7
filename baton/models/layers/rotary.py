"""RoPE tables with the same bits on every machine: software `decimal` and basic IEEE operations, no libm."""

import math
from collections.abc import Callable
from decimal import Context, Decimal
from functools import cache

import numpy as np
import torch

from baton.kernels.interface import Kernels, Rotary
from baton.models.rope_config import DividedRope, RopeConfig

# pi / 2 in two parts. The first has 33 bits, so its product with a count of quarter turns below 2**20 is exact.
_QUARTER_TURN_HIGH = 1.5707963267341256
_QUARTER_TURN_LOW = 6.077100506506192e-11
_POSITIONS_AT_ONCE = 1024


def shared_rotaries(kernels: Kernels, positions: int) -> Callable[[RopeConfig | None, int], Rotary]:
    """Returns a function from a layer's RoPE and head size to its tables on the device. Equal layers share them."""

    @cache
    def rotary(rope: RopeConfig | None, head_dim: int) -> Rotary:
        tables = rotary_tables(rope, head_dim, positions)
        return Rotary(kernels.place(tables.cos), kernels.place(tables.sin))

    return rotary


def rotary_tables(rope: RopeConfig | None, head_dim: int, positions: int) -> Rotary:
    """Returns the cosines and sines of each position. Without RoPE every angle is zero, which changes no value."""
    if rope is None:
        return Rotary(torch.ones(positions, head_dim // 2), torch.zeros(positions, head_dim // 2))
    frequencies = np.array([_frequency(rope, i, head_dim) for i in range(0, head_dim, 2)], np.float32)
    cos, sin = np.empty((2, positions, len(frequencies)), np.float32)
    for first in range(0, positions, _POSITIONS_AT_ONCE):
        part = slice(first, min(first + _POSITIONS_AT_ONCE, positions))
        # Checkpoints were trained with angles rounded to fp32.
        angles = np.arange(part.start, part.stop, dtype=np.float32)[:, None] * frequencies
        cos[part], sin[part] = _cos_and_sin(angles.astype(np.float64))
    return Rotary(torch.from_numpy(cos), torch.from_numpy(sin))


def _frequency(rope: RopeConfig, index: int, head_dim: int) -> float:
    exact = Context(prec=40)
    frequency = float(exact.power(Decimal(rope.theta), exact.divide(-index, head_dim)))
    if isinstance(rope, DividedRope):
        return frequency / rope.divisors[index // 2]
    if rope.type != "llama3":
        return frequency / rope.factor
    turns = rope.original_max_positions * frequency / math.tau
    if turns >= rope.high_freq_factor:
        return frequency
    kept = max(0.0, turns - rope.low_freq_factor) / ((rope.high_freq_factor - rope.low_freq_factor) or 1.0)
    return frequency * kept + frequency * (1 - kept) / rope.factor


def _cos_and_sin(angles: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    quarters = np.rint(angles / (math.pi / 2))
    rest = angles - quarters * _QUARTER_TURN_HIGH - quarters * _QUARTER_TURN_LOW
    square, cos, sin = rest * rest, np.ones_like(rest), np.ones_like(rest)
    for n in range(14, 0, -2):
        cos = 1 - cos * square / (n * (n - 1))
        sin = 1 - sin * square / (n * (n + 1))
    sin *= rest
    quadrant = quarters.astype(np.int64) % 4
    return np.choose(quadrant, [cos, -sin, -cos, sin]), np.choose(quadrant, [sin, cos, -sin, -cos])
