"""How a model is divided among the ranks of an instance. It imports no torch, so a launcher can plan with it.

A pipeline stage has consecutive layers. The ranks of a stage divide each matrix by its outputs, never by its inputs, so
no sum is ever split and the bits are those of the whole model.
"""

import itertools
from dataclasses import dataclass, replace

from baton.errors import SetupError
from baton.kv_cache.layout import KVLayout
from baton.models.config import ModelConfig

_VECTOR = 16  # columns are dealt in these, where there are enough


@dataclass(frozen=True)
class ModelShard:
    """What one rank holds."""

    layers: range
    heads: range
    kv_heads: range  # where ranks outnumber them, several ranks hold the same one
    hidden: range  # columns of the residual stream
    inner: range
    vocabulary: range

    def of_layout(self, whole: KVLayout) -> KVLayout:
        heads = tuple(self.kv_heads if layer in self.layers else range(0) for layer in range(len(whole.specs)))
        return replace(whole, held_heads=heads)

    def parameters(self, config: ModelConfig) -> int:
        if config.kind != "decoder":  # every rank may hold much that is not divided, so this is an upper bound
            return config.parameters
        qkv = (len(self.heads) + 2 * len(self.kv_heads)) * config.head_dim
        back = config.heads * config.head_dim + config.intermediate_size
        layer = config.hidden_size * (qkv + 2 * len(self.inner)) + len(self.hidden) * back
        embedding = (0 in self.layers) * config.vocab_size * len(self.hidden)
        head = (config.layers - 1 in self.layers) * len(self.vocabulary) * config.hidden_size
        return len(self.layers) * layer + embedding + head * (not self.ties_embeddings(config))

    def ties_embeddings(self, config: ModelConfig) -> bool:
        """An embedding is divided by columns and a head by rows, so only the whole model can hold them as one."""
        return config.tied_embeddings and (len(self.layers), len(self.heads)) == (config.layers, config.heads)


def divide(config: ModelConfig, tensor: int = 1, pipeline: int = 1) -> list[ModelShard]:
    """In the order of the ranks: the first stage's, then the second's."""
    if pipeline > config.layers:
        raise SetupError(f"pipeline_parallel_size is {pipeline}, and the model has only {config.layers} layers")
    if tensor > config.heads:
        raise SetupError(f"tensor_parallel_size is {tensor}, and the model has only {config.heads} attention heads")
    widths = config.hidden_size, config.intermediate_size, config.vocab_size
    if tensor > min(widths):
        raise SetupError(f"tensor_parallel_size is {tensor}, and one of the model's matrices has {min(widths)} rows")
    columns = [_shares(range(width), tensor, _VECTOR if width >= _VECTOR * tensor else 1) for width in widths]
    return [
        ModelShard(layers, *heads, *own)
        for layers in _shares(range(config.layers), pipeline)
        for heads, *own in zip(_heads(config, tensor), *columns, strict=True)
    ]


def _heads(config: ModelConfig, ranks: int) -> list[tuple[range, range]]:
    """Query heads go with their KV head. Ranks that share one divide its query heads."""
    each = config.heads // config.kv_heads
    if ranks <= config.kv_heads:
        return [(range(kv.start * each, kv.stop * each), kv) for kv in _shares(range(config.kv_heads), ranks)]
    return [
        (heads, range(kv, kv + 1))
        for kv, sharers in enumerate(_shares(range(ranks), config.kv_heads))
        for heads in _shares(range(kv * each, (kv + 1) * each), len(sharers))
    ]


def _shares(whole: range, count: int, unit: int = 1) -> list[range]:
    """The first ones get what is left over: the last stage has the head too."""
    units, extra = divmod(-(-len(whole) // unit), count)
    edges = [unit * (index * units + min(index, extra)) for index in range(count + 1)]
    return [whole[begin:end] for begin, end in itertools.pairwise(edges)]
