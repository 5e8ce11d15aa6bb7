"""Divides a model among the ranks of an instance. It imports no torch, so a launcher can plan with it.

A pipeline stage has consecutive layers. The ranks of a stage divide each matrix by its outputs, never by its inputs, so
no sum is ever split and the bits are those of the whole model.
"""

from dataclasses import replace

from baton.errors import SetupError
from baton.models.config import ModelConfig
from baton.models.shard import ModelShard, column_shares, shares


def divide(
    config: ModelConfig, tensor: int = 1, pipeline: int = 1, expert: int = 1, attention_dp: bool = False
) -> list[ModelShard]:
    """Returns each rank's shard: those of the first stage, then those of the second, and so on.

    The `tensor` ranks of a stage form `expert` groups, each with its own experts. With `attention_dp`, each
    holds the stage's mixers whole.
    """
    sharers = 1 if attention_dp else tensor
    if sharers > config.heads:
        raise SetupError(f"tensor_parallel_size is {tensor}, and the model has only {config.heads} attention heads")
    if config.recurrent and sharers > (count := config.recurrent.value_heads):
        raise SetupError(f"tensor_parallel_size is {tensor}, and a recurrent layer has only {count} heads")
    widths = [config.hidden_size, config.intermediate_size, config.vocab_size]
    if experts := config.experts:
        widths += [experts.inner_size * expert, experts.shared_size or experts.inner_size * expert]
        if expert > experts.rule.experts:
            raise SetupError(f"moe_expert_parallel_size is {expert}, and a layer has {experts.rule.experts} experts")
    if tensor > min(widths):
        raise SetupError(f"tensor_parallel_size is {tensor}, and one of the model's matrices has {min(widths)} rows")
    kv_counts = {spec.kv_heads for spec in config.attention_specs} or {config.kv_heads}
    heads = _heads(range(config.heads), sharers, [*(config.heads // count for count in sorted(kv_counts)), 1])
    hidden, vocabulary = (column_shares(width, tensor) for width in (config.hidden_size, config.vocab_size))
    parts = [
        ModelShard(layers, heads[rank % sharers], config.heads, hidden[rank], vocabulary[rank], rank, tensor, expert)
        for layers in _stages(config, pipeline)
        for rank in range(tensor)
    ]
    return [replace(part, own_mixers=config.whole_shard) for part in parts] if attention_dp else parts


def _stages(config: ModelConfig, count: int) -> list[range]:
    """Layers that read another's KV stay in one stage with it. They are the model's last."""
    tied = min(config.kv_sources.values(), default=config.layers - 1)
    if count > tied + 1:
        what = f"{tied + 1} that can be apart, since the last ones share KV" if config.kv_sources else "layers"
        layers = f"{config.layers} layers, with only" if config.kv_sources else f"only {config.layers}"
        raise SetupError(f"pipeline_parallel_size is {count}, and the model has {layers} {what}")
    stages = shares(range(config.layers), count)
    return stages if stages[-1].start <= tied else [*shares(range(tied), count - 1), range(tied, config.layers)]


def _heads(heads: range, ranks: int, group_sizes: list[int]) -> list[range]:
    """Deals out query heads in whole groups that share a KV head or, with too few groups, divides each group.

    `group_sizes` has each size that the layers' groups come in, from the largest down.
    """
    size, *smaller = group_sizes
    if ranks * size <= len(heads):
        return shares(heads, ranks, size)
    groups = shares(heads, len(heads) // size)
    sharers = shares(range(ranks), len(groups))
    return [own for group, some in zip(groups, sharers, strict=True) for own in _heads(group, len(some), smaller)]
