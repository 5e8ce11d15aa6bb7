"""A layer's RoPE settings, and how `config.json` spells them."""

from dataclasses import dataclass, replace
from typing import Any

from baton.models.config_file import ConfigFile

LAYER_TYPES = ("full_attention", "sliding_attention")
_KEYS_BY_TYPE = {
    "default": [],
    "linear": ["factor"],
    "llama3": ["factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"],
}


@dataclass(frozen=True)
class RopeConfig:
    theta: float
    type: str = "default"
    factor: float = 1.0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 1.0
    original_max_positions: float = 0.0


@dataclass(frozen=True)
class DividedRope(RopeConfig):
    """A RoPE whose scaling is written out, as GGUF files have it: a divisor for each frequency."""

    divisors: tuple[float, ...] = ()


def read_ropes(file: ConfigFile) -> tuple[RopeConfig, RopeConfig]:
    """Returns the RoPE of the full-attention layers and that of the sliding-window layers."""
    given = file.get("rope_scaling") or file.get("rope_parameters") or {}
    theta, local_theta = file.get("rope_theta", 10000.0), file.get("rope_local_base_freq")
    if isinstance(given, dict) and given.keys() & set(LAYER_TYPES):
        full, sliding = (given.get(kind) or {} for kind in LAYER_TYPES)
    else:  # where sliding layers have a base of their own, the scaling is for full layers alone
        full, sliding = given, {} if local_theta else given
    return _read_rope(file, full, theta), _read_rope(file, sliding, local_theta or theta)


def _read_rope(file: ConfigFile, keys: Any, default_theta: Any) -> RopeConfig:
    if not isinstance(keys, dict):
        raise file.error(f"rope_scaling must be an object, not {keys!r}")
    kind, rope = keys.get("rope_type") or keys.get("type") or "default", replace(file, keys=keys)
    if (
        kind == "divisors"
        and isinstance(divisors := keys.get(kind), list)
        and 2 * len(divisors) == file.get("head_dim")
    ):
        checked = tuple(replace(file, keys={kind: each}).positive(kind) for each in divisors)
        return DividedRope(rope.positive("rope_theta", default_theta), divisors=checked)
    if not isinstance(kind, str) or kind not in _KEYS_BY_TYPE:
        raise file.error(f"RoPE type {kind!r} is not supported; supported: {', '.join(_KEYS_BY_TYPE)}")
    if rope.get("partial_rotary_factor", file.get("partial_rotary_factor")) not in (None, 1):
        raise file.error("partial_rotary_factor is not supported")
    return RopeConfig(rope.positive("rope_theta", default_theta), kind, *map(rope.positive, _KEYS_BY_TYPE[kind]))
