"""The part of a model that one rank holds."""

from dataclasses import dataclass, replace

from baton.kv_cache.layout import KVLayout

_VECTOR = 16  # columns are dealt in multiples of this, where there are enough


@dataclass(frozen=True)
class ModelShard:
    layers: range
    heads: range  # of queries
    all_heads: int
    hidden: range  # columns of the hidden states
    vocabulary: range
    rank: int = 0  # among the `ranks` of its pipeline stage
    ranks: int = 1
    expert_groups: int = 1  # runs of consecutive ranks. Each holds some of the experts, and divides their columns
    own_mixers: "ModelShard | None" = None  # under attention data parallelism: the whole mixers of its layers

    @property
    def mixers(self) -> "ModelShard":
        return self.own_mixers or self

    def state_heads(self, count: int) -> range:
        return shares(range(count), self.ranks)[self.rank]

    def kv_heads(self, count: int) -> range:
        """Returns the ones, of a layer's `count`, that this rank's queries read. Other ranks may hold them too."""
        each = self.all_heads // count
        return range(self.heads.start // each, -(-self.heads.stop // each))

    def columns(self, width: int) -> range:
        """Returns this rank's outputs of a matrix that the whole stage divides."""
        return column_shares(width, self.ranks)[self.rank]

    @property
    def group_ranks(self) -> int:
        return self.ranks // self.expert_groups

    @property
    def expert_group(self) -> int:
        return self.rank // self.group_ranks

    def experts(self, count: int) -> range:
        return shares(range(count), self.expert_groups)[self.expert_group]

    def expert_columns(self, width: int) -> range:
        """Returns this rank's outputs of each expert that it holds."""
        return column_shares(width, self.group_ranks)[self.rank % self.group_ranks]

    def of_layout(self, whole: KVLayout) -> KVLayout:
        """Returns the layout of this rank's part of each KV block."""
        own = self.mixers
        heads = [(own.state_heads if spec == whole.state else own.kv_heads)(spec.kv_heads) for spec in whole.specs]
        return replace(
            whole, held_heads=tuple(held if at in self.layers else range(0) for at, held in enumerate(heads))
        )


def column_shares(width: int, count: int) -> list[range]:
    return shares(range(width), count, _VECTOR if width >= _VECTOR * count else 1)


def shares(whole: range, count: int, unit: int = 1) -> list[range]:
    """Cuts a range into `count` shares. The first get any remainder, since the last stage also has the LM head."""
    units, extra = divmod(-(-len(whole) // unit), count)
    edges = [unit * (index * units + min(index, extra)) for index in range(count + 1)]
    return [whole[edges[index] : edges[index + 1]] for index in range(count)]
