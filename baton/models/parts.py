"""Divides a model among the ranks of an instance. It imports no torch, so a launcher can plan with it.

A pipeline stage has consecutive layers. The ranks of a stage divide each matrix by its outputs, never by its inputs, so
no sum is ever split and the bits are those of the whole model.
"""

import itertools

from baton.errors import SetupError
from baton.models.config import ModelConfig
from baton.models.shard import ModelShard

_VECTOR = 16  # columns are dealt in multiples of this, where there are enough


def divide(config: ModelConfig, tensor: int = 1, pipeline: int = 1) -> list[ModelShard]:
    """Returns each rank's shard: those of the first stage, then those of the second, and so on."""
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
    """Returns each rank's query heads and KV heads. Ranks that share a KV head divide its query heads."""
    each = config.heads // config.kv_heads
    if ranks <= config.kv_heads:
        return [(range(kv.start * each, kv.stop * each), kv) for kv in _shares(range(config.kv_heads), ranks)]
    return [
        (heads, range(kv, kv + 1))
        for kv, sharers in enumerate(_shares(range(ranks), config.kv_heads))
        for heads in _shares(range(kv * each, (kv + 1) * each), len(sharers))
    ]


def _shares(whole: range, count: int, unit: int = 1) -> list[range]:
    """Cuts a range into `count` shares. The first get any remainder, since the last stage also has the LM head."""
    units, extra = divmod(-(-len(whole) // unit), count)
    edges = [unit * (index * units + min(index, extra)) for index in range(count + 1)]
    return [whole[begin:end] for begin, end in itertools.pairwise(edges)]
