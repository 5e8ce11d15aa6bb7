"""The activations that every back end has. A config names one before torch is loaded."""

from typing import Literal, get_args

Gate = Literal["silu", "gelu_tanh"]
Curve = Literal["gelu", "gelu_new", "relu", "tanh"]  # `gelu_new` is the tanh form, with no gate
Activation = Gate | Curve
GATES = get_args(Gate)
