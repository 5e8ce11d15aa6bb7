"""An EAGLE-3 head (Li et al. 2025): one layer that guesses the token after next from the target's features."""

import logging
from collections.abc import Callable
from pathlib import Path

import torch

from baton.errors import SetupError, first_line
from baton.kernels.interface import Kernels, KVCache, Matrix, Ops, Rows
from baton.models.forward_context import ForwardContext, read_rows, write_rows
from baton.models.heads.config import EagleConfig
from baton.models.heads.interface import DraftHead
from baton.models.layers.attention import Attention
from baton.models.layers.layer import Residual
from baton.models.layers.mlp import MLP
from baton.models.layers.norms import RMSNorm
from baton.models.layers.rotary import shared_rotaries
from baton.models.weights.checkpoint import UNUSED_SCALES, Checkpoint, Stored, digest_of
from baton.models.weights.files import PICKLED_FILE, WeightNames, weight_files
from baton.models.weights.loader import Loader

_log = logging.getLogger(__name__)
_NAMES = WeightNames({r"^(model\.)?(layers\.0\.|midlayer\.)?": ""})
_NOT_NEEDED = ("t2d", "rotary_emb.inv_freq", *UNUSED_SCALES)


class HeadWeights(Checkpoint):
    """The tensors of an EAGLE-3 head, which may also be pickled."""

    def __init__(self, folder: Path, config: EagleConfig, dtype: str, quantization: str) -> None:
        super().__init__(folder, dtype, _NAMES, config.layer.quantization, quantization)

    def read_ids(self, name: str, count: int) -> torch.Tensor:
        ids = torch.as_tensor(self._open(name, (count,))).long()
        self.digests[name] = digest_of(ids)
        return ids

    def warn_of_unread(self) -> None:
        """Warns of tensors that nothing has read. A head of another design would otherwise just draft badly."""
        if unread := sorted(name for name in self.tensors.keys() - self.digests if not name.endswith(_NOT_NEEDED)):
            names = ", ".join(unread[:5])
            _log.warning("the EAGLE-3 head in %s may draft badly: it has unknown tensors (%s)", self.folder, names)

    def _list_tensors(self) -> dict[str, Callable[[], Stored]]:
        if all(path.is_file() for path in weight_files(self.folder)):
            return super()._list_tensors()
        try:  # the authors publish this format; `weights_only` runs no code from it
            loaded = torch.load(self.folder / PICKLED_FILE, "cpu", weights_only=True)
            return {str(name): tensor.detach for name, tensor in loaded.items() if isinstance(tensor, torch.Tensor)}
        except Exception as error:
            raise SetupError(f"cannot read {self.folder / PICKLED_FILE}: {first_line(error)}") from None


class EagleHead(DraftHead):
    def __init__(
        self, config: EagleConfig, weights: HeadWeights, kernels: Kernels, embedding: Matrix, max_positions: int
    ) -> None:
        layer, hidden = config.layer, config.layer.hidden_size
        self._embedding, self._part = embedding, layer.whole_shard
        self._attention = Attention(layer, 0, input_size=2 * hidden)
        self._mlp = Residual(MLP(layer), pre_norm=RMSNorm(layer, "post_attention_layernorm"))
        self._token_norm, self._state_norm = RMSNorm(layer, "input_layernorm"), RMSNorm(layer, "hidden_norm")
        self._final_norm = RMSNorm(layer, "norm")
        load = Loader(weights, kernels, self._part, shared_rotaries(kernels, max_positions))
        self._fc = kernels.pack(weights.read_matrix("fc", hidden, 3 * hidden))
        for module in (self._attention, self._mlp, self._token_norm, self._state_norm, self._final_norm):
            module.load_weights(load, "")
        self._head = kernels.pack(weights.read_matrix("lm_head", config.draft_vocab_size, hidden, is_table=True))
        ids = torch.arange(config.draft_vocab_size)
        if "d2t" in weights.tensors or len(ids) < layer.vocab_size:
            ids = ids + weights.read_ids("d2t", len(ids))
        if not 0 <= ids.min() <= ids.max() < layer.vocab_size or len(ids.unique()) < len(ids):
            raise SetupError("the EAGLE-3 head's d2t does not give each draft token a token of the vocabulary")
        self.target_ids = kernels.place(ids)
        self.config, self.digests = config, weights.digests
        weights.warn_of_unread()

    def project(self, ops: Ops, features: torch.Tensor) -> Rows:
        return ops.linear(read_rows(ops, features), self._fc)

    def forward(self, ops: Ops, cache: KVCache, states: torch.Tensor) -> Rows:
        ctx = ForwardContext(ops, cache, self._part, incoming=states)
        x, token = ctx.read_input(), self._token_norm.forward(ctx, ctx.embed(self._embedding))
        pairs = ops.join_columns(token, self._state_norm.forward(ctx, x))
        attended = ops.keep_logit_rows(self._attention.forward(ctx, pairs))
        x = self._mlp.forward(ctx, self._attention.project(ctx, attended, ops.keep_logit_rows(x)))
        write_rows(ops, x, states)
        return ops.linear(self._final_norm.forward(ctx, x), self._head)
