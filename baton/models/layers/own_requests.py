"""Attention data parallelism: each rank of a stage runs a whole mixer, for the requests whose KV it has."""

from dataclasses import dataclass, replace

from baton.models.interface import ForwardContext, Loader, Mixer, Rows, Sublayer
from baton.models.shard import ModelShard


@dataclass
class OnOwnRequests(Sublayer):
    """Every rank gets all the results, since the ranks divide the MLP or the experts that follow."""

    mixer: Mixer
    tensor_names = ()  # the layer lists the mixer's

    def parameters(self, part: ModelShard) -> int:
        return self.mixer.parameters(part.mixers)

    def load_weights(self, load: Loader, prefix: str) -> None:
        self.mixer.load_weights(load.for_part(load.part.mixers), prefix)

    def forward(self, ctx: ForwardContext, x: Rows) -> Rows:
        assert ctx.peers
        alone = replace(ctx, part=ctx.part.mixers, peers=None)
        own = self.mixer.forward(alone, ctx.ops.relay_rows(x, True, ctx.peers.take_own_rows))
        return ctx.ops.relay_rows(self.mixer.project(alone, own, None), False, ctx.peers.of_own_rows())

    def project(self, ctx: ForwardContext, x: Rows, residual: Rows | None) -> Rows:
        return x if residual is None else ctx.ops.scale_and_add(x, 1.0, residual)
