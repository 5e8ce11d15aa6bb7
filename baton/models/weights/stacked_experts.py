"""Presents tensors that hold all of a layer's experts as if each expert had its own, which other files have."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from baton.errors import SetupError

Opener = Callable[[], Any]

_STACKED = re.compile(r"(.*\.experts)\.(gate_up_proj|gate_up_pairs|gate_proj|up_proj|down_proj)([._]\w+|)")
# What follows a projection's name, where that is not the key that a single matrix would have.
_KEYS = {"": "weight", ".transposed": "weight", "_blocks": "weight_packed", "_scales": "weight_scale"}
_KEYS |= {"_scale_inv": "weight_scale_inv", "_activation_scale": "input_scale"}


def unstacked(tensors: dict[str, Opener], count: int) -> dict[str, Opener]:
    """Replaces `experts.down_proj` and its like by `experts.0.down_proj.weight` and so on.

    A family renames a matrix that is stored as [inputs, outputs] to end in `.transposed`. It renames to
    `gate_up_pairs` one whose rows are a gate's and an up projection's in turn.
    """
    found = {}
    for name, opener in tensors.items():
        if not (match := _STACKED.fullmatch(name)):
            found[name] = opener
            continue
        experts, module, key = match.groups()
        for expert in range(count):
            own = f"{experts}.{expert}.{module.replace('pairs', 'proj')}.{_KEYS.get(key, key[1:])}"
            found[own] = partial(_one_of, opener, match, count, expert)
    return found


def _one_of(opener: Opener, name: re.Match[str], count: int, expert: int) -> torch.Tensor:
    stored, (_, module, key) = opener(), name.groups()
    if stored.numel() == 1:  # one scale for them all
        return stored
    if len(stored) != count or stored.dim() < {".transposed": 3, "_blocks": 4}.get(key, 1):
        raise SetupError(f"{name[0]} has shape {tuple(stored.shape)}, but config.json implies {count} experts")
    own = stored[expert]
    if key == ".transposed":
        own = own.mT
    elif key == "_blocks":  # [outputs, blocks, a block's bytes]
        own = own.flatten(1)
    return torch.cat([own[::2], own[1::2]]) if module == "gate_up_pairs" and own.dim() else own
