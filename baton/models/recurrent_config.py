"""How `config.json` spells a model's recurrent layers."""

from collections.abc import Callable, Sequence

from baton.models.config_file import ConfigFile
from baton.models.recurrent_sizes import RecurrentSizes

MAX_STATE_HEADS, MAX_STATE_DIM, MAX_CONV_TAPS = 1024, 512, 16
_IS_RECURRENT = {"linear_attention": True, "mamba": True, "full_attention": False, "attention": False}


def read_recurrent(
    file: ConfigFile, keys: Sequence[str], layers: int, is_recurrent: Callable[[int], bool]
) -> RecurrentSizes:
    """`keys` name the sizes, in the order of the fields. `is_recurrent` serves where there are no `layer_types`."""
    file.only("hidden_act", "silu")
    if (kinds := file.get("layer_types")) is None:
        own = tuple(filter(is_recurrent, range(layers)))
    elif isinstance(kinds, list) and len(kinds) == layers and all(str(kind) in _IS_RECURRENT for kind in kinds):
        own = tuple(layer for layer, kind in enumerate(kinds) if _IS_RECURRENT[kind])
    else:
        raise file.error(f"layer_types must give one of {', '.join(_IS_RECURRENT)} for each of {layers} layers")
    if len(own) == layers:
        raise file.error("a model with no attention layer is not supported")
    limits = MAX_STATE_HEADS, MAX_STATE_HEADS, MAX_STATE_DIM, MAX_STATE_DIM, MAX_CONV_TAPS
    key_heads, heads, key_dim, value_dim, taps = (file.integer(k, most=n) for k, n in zip(keys, limits, strict=True))
    if heads % key_heads:
        raise file.error(f"{keys[0]} must divide {keys[1]}")
    return RecurrentSizes(own, key_heads, heads, key_dim, value_dim, taps)
