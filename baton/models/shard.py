"""The part of a model that one rank holds."""

from dataclasses import dataclass, replace

from baton.kv_cache.layout import KVLayout


@dataclass(frozen=True)
class ModelShard:
    layers: range
    heads: range
    kv_heads: range  # where ranks outnumber the KV heads, several ranks hold the same one
    hidden: range  # columns of the hidden states
    inner: range  # columns of an MLP's activations
    vocabulary: range

    def of_layout(self, whole: KVLayout) -> KVLayout:
        """Returns the layout of this rank's part of each KV block."""
        heads = tuple(self.kv_heads if layer in self.layers else range(0) for layer in range(len(whole.specs)))
        return replace(whole, held_heads=heads)
