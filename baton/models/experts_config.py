"""The settings of a model's mixtures of experts, and how `config.json` spells them."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from baton.kernels.routing import MAX_EXPERTS, MAX_GROUPS, MAX_TOP_K, RoutingRule
from baton.models.config_file import ConfigFile
from baton.models.shard import ModelShard

# `transformers` takes any of these for the number of experts, whatever the family.
_COUNT_KEYS = "num_local_experts", "num_experts", "n_routed_experts"


@dataclass(frozen=True)
class ExpertsConfig:
    rule: RoutingRule
    layers: tuple[int, ...]  # the others have a plain MLP
    inner_size: int
    shared_size: int = 0  # the inner size of the expert that every token uses, if there is one
    scale: float = 1.0  # of the routed experts' weights

    @property
    def id_dtype(self) -> str:
        """The NumPy dtype in which the ids of routed experts are sent and returned."""
        return "u1" if self.rule.experts <= 256 else "<u2"

    def parameters_a_layer(self, part: ModelShard, hidden_size: int) -> int:
        """Returns the matrix elements that a rank holds of one layer's routed experts."""
        up, down = len(part.expert_columns(self.inner_size)), len(part.expert_columns(hidden_size))
        return len(part.experts(self.rule.experts)) * (2 * up * hidden_size + down * self.inner_size)


def read_experts(
    file: ConfigFile,
    layers: Iterable[int],
    inner_key: str,
    scoring: Literal["softmax", "sigmoid"] = "softmax",
    normalizes: bool = True,
    top_k_key: str = "num_experts_per_tok",
) -> ExpertsConfig:
    """Reads the keys that all mixtures have. The result has no shared expert."""
    count_key = next((key for key in _COUNT_KEYS if file.get(key) is not None), _COUNT_KEYS[1])
    count, top_k = file.integer(count_key, most=MAX_EXPERTS), file.integer(top_k_key, most=MAX_TOP_K)
    groups = file.integer("n_group", 1, most=MAX_GROUPS)
    top_groups = file.integer("topk_group", groups, most=groups)
    if groups > 1 and (count % groups or count < 2 * groups):
        raise file.error(f"n_group must divide the {count} experts into equal groups of two or more")
    if top_k > (offered := count // groups * top_groups):
        raise file.error(f"{top_k_key} is {top_k}, and a token has only {offered} experts to choose from")
    file.only("scoring_func", scoring)
    file.only("norm_topk_prob", normalizes)
    rule = RoutingRule(count, top_k, scoring, normalizes, groups, top_groups)
    return ExpertsConfig(rule, tuple(layers), file.integer(inner_key), scale=file.positive("routed_scaling_factor", 1))
