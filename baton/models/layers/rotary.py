"""RoPE tables with the same bits on every machine: software `decimal` and basic IEEE operations, no libm."""

import math
from collections.abc import Callable
from decimal import Decimal
from functools import cache

import numpy as np
import torch

from baton.kernels.interface import Kernels, Rotary
from baton.models.rope_config import EXACT, ExtendedRope, RopeConfig, ln, short_positions

# pi / 2 in two parts. The first has 33 bits, so its product with a count of quarter turns below 2**20 is exact.
_QUARTER_TURN_HIGH = 1.5707963267341256
_QUARTER_TURN_LOW = 6.077100506506192e-11
_POSITIONS_AT_ONCE = 1024


def shared_rotaries(kernels: Kernels, positions: int) -> Callable[[RopeConfig | None, int], Rotary]:
    """Returns a function from a layer's RoPE and head size to its tables on the device. Equal layers share them."""

    @cache
    def rotary(rope: RopeConfig | None, head_dim: int) -> Rotary:
        tables = rotary_tables(rope, head_dim, positions)
        return Rotary(kernels.place(tables.cos), kernels.place(tables.sin), tables.short_positions)

    return rotary


def rotary_tables(rope: RopeConfig | None, head_dim: int, positions: int) -> Rotary:
    """Returns the cosines and sines of each position. Without RoPE every angle is zero, which changes no value."""
    if rope is None:
        return Rotary(torch.ones(positions, head_dim // 2), torch.zeros(positions, head_dim // 2))
    rope = rope if isinstance(rope, ExtendedRope) else ExtendedRope(**vars(rope), pairs=head_dim // 2)
    short = min(positions, short_positions(rope))
    # The proportional type pairs dimensions across the whole head, and leaves its slower pairs still.
    width = head_dim if rope.type == "proportional" else 2 * rope.pairs
    plain = np.array([_frequency(rope, pair, width) if pair < rope.pairs else 0.0 for pair in range(width // 2)])
    tables = np.empty((2, short + positions, len(plain)), np.float32)
    for rows, divisors in (tables[:, :short], rope.divisors), (tables[:, short:], rope.long_divisors or rope.divisors):
        frequencies = (plain / np.array(divisors or 1.0)).astype(np.float32)
        for first in range(0, rows.shape[1], _POSITIONS_AT_ONCE):
            part = slice(first, min(first + _POSITIONS_AT_ONCE, rows.shape[1]))
            # Checkpoints were trained with angles rounded to fp32.
            angles = np.arange(part.start, part.stop, dtype=np.float32)[:, None] * frequencies
            rows[:, part] = np.array(_cos_and_sin(angles.astype(np.float64))) * rope.attention_factor
    return Rotary(torch.from_numpy(tables[0]), torch.from_numpy(tables[1]), short)


def _frequency(rope: ExtendedRope, pair: int, width: int) -> float:
    frequency = float(EXACT.power(Decimal(rope.theta), EXACT.divide(-2 * pair, width)))
    if rope.type == "longrope":
        return frequency
    if rope.type == "yarn":
        divided = _yarn_ramp(rope, pair, width)
        return frequency * (1 - divided) + frequency * divided / rope.factor
    if rope.type != "llama3":
        return frequency / rope.factor
    turns = rope.original_max_positions * frequency / math.tau
    if turns >= rope.high_freq_factor:
        return frequency
    kept = max(0.0, turns - rope.low_freq_factor) / ((rope.high_freq_factor - rope.low_freq_factor) or 1.0)
    return frequency * kept + frequency * (1 - kept) / rope.factor


def _yarn_ramp(rope: ExtendedRope, pair: int, width: int) -> float:
    """Returns how much of a pair's frequency YaRN (Peng et al. 2023) divides by its factor."""
    low, high = (
        width * ln(rope.original_max_positions / (turns * math.tau)) / (2 * ln(rope.theta))
        for turns in (rope.beta_fast, rope.beta_slow)
    )
    if rope.truncates:
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, width - 1)
    return min(1.0, max(0.0, (pair - low) / (high - low or 0.001)))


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
