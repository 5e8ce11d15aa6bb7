"""A mixture of experts: a router picks a few small MLPs for each token, and their results are weighed and added."""

from dataclasses import dataclass, replace
from typing import Any

from baton.kernels.routing import RoutingRule
from baton.models.config import ModelConfig
from baton.models.interface import ForwardContext, Loader, Rows, Sublayer
from baton.models.layers.mlp import MLP
from baton.models.shard import ModelShard

_GATE = RoutingRule(experts=1, top_k=1, scoring="sigmoid", normalizes=False)


@dataclass
class Experts(Sublayer):
    """Order: the residual, then any shared expert, then a token's routed experts by ascending id."""

    config: ModelConfig
    module: str = "mlp.experts"
    router: str = "mlp.gate"
    has_bias: bool = False  # the router and the experts
    choice_bias: str = ""  # the tensors' names, where the family has them
    expert_scales: str = ""
    shared: str = ""
    shared_gate: str = ""

    def __post_init__(self) -> None:
        assert self.config.experts
        self._experts = experts = self.config.experts
        self._shared = None
        if experts.shared_size:
            up, down = (f"{self.shared}.gate_proj", f"{self.shared}.up_proj"), f"{self.shared}.down_proj"
            self._shared = MLP(replace(self.config, intermediate_size=experts.shared_size), up, down)
        self.tensor_names = ("router", *(self._shared.tensor_names if self._shared else ()))

    def parameters(self, part: ModelShard) -> int:
        hidden = self.config.hidden_size
        count = self._experts.parameters_a_layer(part, hidden) + self._experts.rule.experts * hidden
        return count + (self._shared.parameters(part) if self._shared else 0)

    def load_weights(self, load: Loader, prefix: str) -> None:
        experts, hidden = self._experts, self.config.hidden_size
        names = {"bias": self.has_bias and f"{self.router}.bias", "choice_bias": self.choice_bias}
        names["scales"] = self.expert_scales
        vectors = {field: prefix + name for field, name in names.items() if isinstance(name, str) and name}
        self._router = load.router(prefix + self.router, experts.rule, hidden, experts.scale, vectors)
        load.expert_loads.append(self._router.load)
        self._up, self._down = load.experts(
            prefix + self.module, experts.rule, hidden, experts.inner_size, self.has_bias
        )
        if self._shared:
            self._shared.load_weights(load, prefix)
            if self.shared_gate:
                self._shared_gate = load.router(prefix + self.shared_gate, _GATE, hidden)

    def forward(self, ctx: ForwardContext, x: Rows, routed_by: Rows | None = None) -> Any:
        """The router reads `routed_by`, if that is given."""
        kept_ids = ctx.expert_ids.get(ctx.layer_name)
        choices = ctx.named("router", ctx.ops.route(x if routed_by is None else routed_by, self._router, kept_ids))
        return x, choices, ctx.ops.expert_linear(x, choices, self._up, self.config.activation)

    def project(self, ctx: ForwardContext, x: Any, residual: Rows | None) -> Rows:
        (x, choices, inner), ops = x, ctx.ops
        if self._shared and self.shared_gate:  # which is a router with one expert
            shared = self._shared.project(ctx, self._shared.forward(ctx, x), None)
            residual = ops.add_experts(shared, ops.route(x, self._shared_gate), range(1), residual)
        elif self._shared:
            residual = self._shared.project(ctx, self._shared.forward(ctx, x), residual)
        slots = ops.expert_linear(ctx.gather_in_expert_group(inner, self._experts.inner_size), choices, self._down)
        return ctx.add_experts(slots, choices, self._experts.rule.experts, self.config.hidden_size, residual)
