"""The names of the activations. This file imports no torch, so that a config reader can use it."""

from typing import Literal, get_args

GatedActivation = Literal["silu", "gelu_tanh"]  # activation(gate(x)) * up(x), as in SwiGLU and GeGLU
PlainActivation = Literal[
    "gelu", "gelu_new", "relu", "tanh"
]  # activation(up(x)). `gelu_new` is `gelu_tanh` with no gate
Activation = GatedActivation | PlainActivation
GATES = get_args(GatedActivation)
