"""Takes one rank's share of a checkpoint's matrices to the kernels."""

import torch

from baton.kernels.interface import Kernels, Matrix
from baton.models.parts import ModelShard
from baton.models.shape import ModelConfig
from baton.models.weights.checkpoint import Weights

Outputs = tuple[int, slice]  # all of a projection's, and those that this rank has


class Loader:
    def __init__(self, config: ModelConfig, checkpoint: Weights, kernels: Kernels, part: ModelShard) -> None:
        self.config, self.read, self.kernels, self.part = config, checkpoint.read, kernels, part
        self.queries = config.heads * config.head_dim, _as_slice(part.heads, config.head_dim)
        self.keys = config.kv_heads * config.head_dim, _as_slice(part.kv_heads, config.head_dim)
        self.stream = config.hidden_size, _as_slice(part.hidden)
        self.widened = config.intermediate_size, _as_slice(part.inner)

    def matrix(self, module: str, inputs: int, has_bias: bool, gated: bool = False, **outputs: Outputs) -> Matrix:
        """The named projections of a module, one under the other."""

        def joined(kind: str, *shape: int) -> torch.Tensor:
            names = {f"{module}.{name}.{kind}".lstrip("."): each for name, each in outputs.items()}
            return torch.cat([self.read(name, rows, *shape)[own] for name, (rows, own) in names.items()])

        weight, bias = joined("weight", inputs), joined("bias") if has_bias else None
        if gated:
            return self.kernels.pack_gated(weight, bias)
        return self.kernels.pack(weight, bias, sum(rows for rows, _ in outputs.values()))

    def vector(self, name: str, width: int = 0) -> torch.Tensor:
        return self.kernels.place(self.read(name, width or self.config.hidden_size).to(torch.float32, copy=True))

    def gain(self, norm: str, width: int = 0) -> torch.Tensor:
        return self.vector(f"{norm}.weight", width) + self.config.family.gain_offset

    def embedding_and_head(self, table: str, embeds: bool) -> tuple[Matrix | None, Matrix | None]:
        """Load these first: they are the largest matrices, and each is in memory twice while it is packed."""
        config, part, pack = self.config, self.part, self.kernels.pack
        shape = config.vocab_size, config.hidden_size
        embedding = pack(self.read(table, *shape)[:, self.stream[1]]) if embeds else None
        if part.ties_embeddings(config):
            return embedding, embedding
        if config.layers - 1 not in part.layers:
            return embedding, None
        head = self.read(table if config.tied_embeddings else "lm_head.weight", *shape)
        return embedding, pack(head[_as_slice(part.vocabulary)], None, config.vocab_size)


def _as_slice(items: range, each: int = 1) -> slice:
    return slice(items.start * each, items.stop * each)
