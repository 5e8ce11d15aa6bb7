"""A layer's RoPE settings, and how `config.json` spells them."""

import reprlib
from dataclasses import dataclass, replace
from decimal import Context, Decimal
from functools import partial
from typing import Any

from baton.models.config_file import ConfigFile

LAYER_TYPES = ("full_attention", "sliding_attention")
EXACT = Context(prec=40)  # in software, so the same on every machine
_ORIGINAL = "original_max_position_embeddings"
_NUMBERS_BY_TYPE = {
    "default": [],
    "linear": ["factor"],
    "llama3": ["factor", "low_freq_factor", "high_freq_factor", _ORIGINAL],
}
_KEYS_BY_EXTENDED_TYPE = {
    "yarn": {"attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate", "finetuned"},
    "longrope": {"attention_factor", "short_factor", "long_factor"},
    "proportional": set(),
    "divisors": {"divisors"},  # a scaling that is written out, as GGUF files have it
}
_KEYS_OF_ANY_TYPE = {"rope_type", "type", "rope_theta", "partial_rotary_factor", "factor", _ORIGINAL}
_KEYS_OF_ANY_TYPE |= {"mrope_section", "mrope_interleaved"}  # text has the same position on each axis


@dataclass(frozen=True)
class RopeConfig:
    theta: float
    type: str = "default"
    factor: float = 1.0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 1.0
    original_max_positions: float = 0.0


@dataclass(frozen=True, kw_only=True)
class ExtendedRope(RopeConfig):
    """A RoPE that needs more settings. They are not in the base class, whose repr is in stored identities."""

    pairs: int  # of a head's dimensions that turn
    attention_factor: float = 1.0  # multiplies the cosines and sines
    divisors: tuple[float, ...] = ()  # of each frequency
    long_divisors: tuple[float, ...] = ()  # LongRoPE's, for a request that may pass `original_max_positions`
    beta_fast: float = 0.0  # YaRN keeps a frequency that turns this often in the original positions,
    beta_slow: float = 0.0  # divides one that turns this seldom by the factor, and blends those between
    truncates: bool = False  # the blend begins and ends at whole pairs


def short_positions(rope: RopeConfig | None) -> int:
    return int(rope.original_max_positions) if rope and rope.type == "longrope" else 0


def read_ropes(file: ConfigFile, head_dim: int, sliding_head_dim: int) -> tuple[RopeConfig, RopeConfig]:
    """Returns the RoPE of the full-attention layers and that of the sliding-window layers."""
    given = file.get("rope_scaling") or file.get("rope_parameters") or {}
    theta, local_theta = file.get("rope_theta", 10000.0), file.get("rope_local_base_freq")
    if isinstance(given, dict) and given.keys() & set(LAYER_TYPES):
        full, sliding = (given.get(kind) or {} for kind in LAYER_TYPES)
    else:  # where sliding layers have a base of their own, the scaling is for full layers alone
        full, sliding = given, {} if local_theta else given
    return _read_rope(file, full, theta, head_dim), _read_rope(file, sliding, local_theta or theta, sliding_head_dim)


def _read_rope(file: ConfigFile, keys: Any, default_theta: Any, head_dim: int) -> RopeConfig:
    if not isinstance(keys, dict):
        raise file.error(f"rope_scaling must be an object, not {reprlib.repr(keys)}")
    kind = keys.get("rope_type") or keys.get("type") or "default"
    if not isinstance(kind, str) or kind not in _NUMBERS_BY_TYPE | _KEYS_BY_EXTENDED_TYPE:
        known = ", ".join([*_NUMBERS_BY_TYPE, *_KEYS_BY_EXTENDED_TYPE][:-1])
        raise file.error(f"RoPE type {reprlib.repr(kind)} is not supported; supported: {known}")
    given = {key: value for key, value in keys.items() if value is not None}
    rope = replace(file, keys={"partial_rotary_factor": file.get("partial_rotary_factor") or 1} | given)
    theta, share = rope.positive("rope_theta", default_theta), rope.positive("partial_rotary_factor")
    if share > 1 or (share < 1 and (int(head_dim * share) < 2 or int(head_dim * share) % 2)):
        raise file.error(f"partial_rotary_factor must leave an even number of a head's {head_dim} dimensions")
    pairs = int(head_dim * share) // 2
    if kind in _NUMBERS_BY_TYPE:
        plain = RopeConfig(theta, kind, *map(rope.positive, _NUMBERS_BY_TYPE[kind]))
        return plain if share == 1 else ExtendedRope(**vars(plain), pairs=pairs)
    if unknown := given.keys() - _KEYS_OF_ANY_TYPE - _KEYS_BY_EXTENDED_TYPE[kind]:
        raise file.error(f"{reprlib.repr(min(unknown))} is not supported in a RoPE of the type {kind}")
    extended = ExtendedRope(theta, kind, pairs=pairs)
    if kind == "proportional":
        return replace(extended, factor=rope.positive("factor", 1))
    if kind == "divisors":
        return replace(extended, divisors=_divisors(rope, "divisors", pairs))
    positions = file.integer("max_position_embeddings", 2048)
    original = file.integer(_ORIGINAL, rope.integer(_ORIGINAL, positions), least=2)
    extended = replace(extended, factor=rope.positive("factor", positions / original), original_max_positions=original)
    return _yarn(rope, extended) if kind == "yarn" else _longrope(rope, extended)


def yarn_gain(factor: float, mscale: float) -> float:
    return 0.1 * mscale * ln(max(1.0, factor)) + 1


def _yarn(keys: ConfigFile, rope: ExtendedRope) -> ExtendedRope:
    gain = partial(yarn_gain, rope.factor)
    if rope.theta <= 1:
        raise keys.error("YaRN needs a rope_theta above 1")
    has_both = keys.get("mscale") and keys.get("mscale_all_dim")
    usual = gain(keys.positive("mscale")) / gain(keys.positive("mscale_all_dim")) if has_both else gain(1)
    return replace(
        rope,
        attention_factor=keys.positive("attention_factor", usual),
        beta_fast=keys.positive("beta_fast", 32),
        beta_slow=keys.positive("beta_slow", 1),
        truncates=bool(keys.get("truncate", True)),
    )


def _longrope(keys: ConfigFile, rope: ExtendedRope) -> ExtendedRope:
    usual = float(EXACT.sqrt(Decimal(1 + ln(max(1.0, rope.factor)) / ln(rope.original_max_positions))))
    short, long = (_divisors(keys, key, rope.pairs) for key in ("short_factor", "long_factor"))
    return replace(rope, attention_factor=keys.positive("attention_factor", usual), divisors=short, long_divisors=long)


def _divisors(keys: ConfigFile, key: str, pairs: int) -> tuple[float, ...]:
    if not isinstance(listed := keys.get(key), list) or len(listed) != pairs:
        raise keys.error(f"the RoPE's {key} must be a list of {pairs} numbers")
    return tuple(replace(keys, keys={key: each}).positive(key) for each in listed)


def ln(x: float) -> float:
    return float(EXACT.ln(Decimal(x)))
