"""The protocols that a model and its layers implement.

A model is built from its config without weights and without torch, so that a launcher can ask about its size and its
cache. A model runner then loads one rank's shard of the weights into it.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from baton.kv_cache.spec import CacheSpec
from baton.models.shard import ModelShard

__all__ = ["ForwardContext", "Loader", "MaskType", "Mixer", "Model", "Ops", "Rows", "Sublayer", "TokenSpan"]

# The modules of these types load torch. Layers and families need them for annotations alone, and take them from here.
if TYPE_CHECKING:
    from baton.kernels.interface import MaskType, Ops, Rows, TokenSpan
    from baton.models.forward_context import ForwardContext
    from baton.models.weights.loader import Loader
else:
    ForwardContext = Loader = Ops = Rows = MaskType = TokenSpan = Any


class Model(Protocol):
    """All that a model runner knows of a model."""

    cache_specs: tuple[CacheSpec, ...] = ()  # one for each layer that keeps its own; none if no KV outlives a pass
    tensor_names: list[str]  # the activations that `debug_config` can dump
    embedding_name: str = ""  # the token embedding's name in the checkpoint
    embedding: Any = None  # this rank's columns of that matrix, if it holds any
    # A pass over each request's source tokens that comes before `forward`. It uses the cache only as scratch.
    encode: Callable[[ForwardContext], Rows] | None = None
    # Writes the spans' embeddings to the tensor that `ForwardContext.read_input` reads, if no kernel looks them up.
    embed_inputs: Callable[[Sequence[TokenSpan], Any], None] | None = None

    def parameters(self, part: ModelShard) -> int:
        """Returns how many matrix elements a rank holds. Norms and biases are too small to count."""

    def load_weights(self, load: Loader) -> None: ...

    def store_encoded(self, ctx: ForwardContext, encoded: Rows) -> Rows:
        """Fills the cross-attention KV from the result of `encode`, and returns that result."""
        return encoded

    def forward(self, ctx: ForwardContext) -> Rows:
        """Returns this rank's columns of the output or, before the last pipeline stage, the hidden states."""


class Sublayer(Protocol):
    """A mixer or an MLP. It runs in two steps, since the last layer drops the rows that need no logits in between."""

    tensor_names: tuple[str, ...]  # the names that it gives to `ForwardContext.named`

    def parameters(self, part: ModelShard) -> int: ...

    def load_weights(self, load: Loader, prefix: str) -> None:
        """Loads the tensors whose names begin with `prefix`, the name of its layer in the checkpoint."""

    def forward(self, ctx: ForwardContext, x: Rows) -> Rows:
        """Returns this rank's columns of the activations that go into the output projection."""

    def project(self, ctx: ForwardContext, x: Rows, residual: Rows | None) -> Rows:
        """Returns the output projection of `forward`'s result, plus the residual."""


class Mixer(Sublayer, Protocol):
    """A sublayer that mixes tokens, and so keeps something of earlier tokens in the cache."""

    cache_spec: CacheSpec
