"""Multi-token prediction: the checkpoint's own prediction layer, between the model's embedding and its LM head."""

import torch

from baton.errors import SetupError
from baton.kernels.interface import KVCache, Matrix, Ops, Rows
from baton.models.forward_context import ForwardContext, read_rows, write_rows
from baton.models.heads.config import MtpConfig
from baton.models.heads.interface import DraftHead
from baton.models.weights.loader import Loader


class MtpHead(DraftHead):
    def __init__(self, config: MtpConfig, load: Loader, embedding: Matrix, lm_head: Matrix) -> None:
        self.config, self._layer, self._part = config, config.prediction, load.part
        self._embedding, self._head = embedding, lm_head
        if not load.has_module(self._layer.joining):
            raise SetupError(
                f"MTP needs a prediction layer, and the checkpoint has no tensor {self._layer.joining}.weight"
            )
        self._layer.load_weights(load)
        self.digests = load.digests

    def project(self, ops: Ops, features: torch.Tensor) -> Rows:
        return self._layer.state_norm.apply(ops, read_rows(ops, features))

    def forward(self, ops: Ops, cache: KVCache, states: torch.Tensor) -> Rows:
        ctx = ForwardContext(ops, cache, self._part, incoming=states)
        x = self._layer.forward(ctx, ctx.embed(self._embedding), ctx.read_input())
        write_rows(ops, self._layer.state_norm.forward(ctx, x), states)
        return ops.linear(x, self._head)
