"""The names of the activations. This file imports no torch, so that a config reader can use it."""

from typing import Literal, get_args

Gate = Literal["silu", "gelu_tanh"]
Curve = Literal["gelu", "gelu_new", "relu", "tanh"]  # `gelu_new` is the tanh form, with no gate
Activation = Gate | Curve
GATES = get_args(Gate)
