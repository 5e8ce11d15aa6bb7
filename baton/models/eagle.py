"""An EAGLE-3 head (Li et al. 2025): one layer that guesses the token after next from the target's features."""

import hashlib
import logging
import re
from pathlib import Path

import torch

from baton.errors import SetupError, first_line
from baton.kernels.interface import DTYPES, Kernels, KVCache, Matrix, Ops, Rotary, Rows
from baton.models.eagle_config import EagleConfig
from baton.models.forward_context import read_rows, write_rows
from baton.models.layers.rotary import rotary_tables
from baton.models.weights.files import PICKLED_FILE, open_weights, weight_files

_log = logging.getLogger(__name__)
_NOT_NEEDED = ("t2d", "rotary_emb.inv_freq")


class HeadWeights:
    """A head is small enough to open whole."""

    def __init__(self, folder: Path, dtype: str) -> None:
        self._folder, self._dtype = folder, DTYPES[dtype]
        self._digest = hashlib.sha256()
        self.tensors = {re.sub(r"^(model\.)?(layers\.0\.|midlayer\.)?", "", k): v for k, v in _open(folder).items()}
        self._unread = {name for name in self.tensors if not name.endswith(_NOT_NEEDED)}

    @property
    def identity(self) -> str:
        return self._digest.hexdigest()[:16]

    def read(self, name: str, *shape: int, dtype: torch.dtype | None = None) -> torch.Tensor:
        if not isinstance(tensor := self.tensors.get(name), torch.Tensor):
            raise SetupError(f"the EAGLE-3 head in {self._folder} has no tensor {name}")
        if tensor.shape != shape:
            raise SetupError(
                f"{name} in {self._folder} has shape {tuple(tensor.shape)}, but config.json implies {shape}"
            )
        tensor = tensor.to(dtype or self._dtype).contiguous()
        self._digest.update(tensor.view(torch.uint8).numpy().data)
        self._unread.discard(name)
        return tensor

    def warn_of_unread(self) -> None:
        """Nothing else would show that the head is of another design, but for its low acceptance."""
        if self._unread:
            names = ", ".join(sorted(self._unread)[:5])
            _log.warning("the EAGLE-3 head in %s may draft badly: it has unknown tensors (%s)", self._folder, names)


def _open(folder: Path) -> dict[str, torch.Tensor]:
    if all(path.is_file() for path in weight_files(folder)):
        tensors: dict[str, torch.Tensor] = {}
        for path in weight_files(folder):
            with open_weights(path, "pt") as file:
                tensors |= {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        return tensors
    try:  # the authors publish this format; `weights_only` runs no code from it
        loaded = torch.load(folder / PICKLED_FILE, "cpu", weights_only=True)
        return {str(name): tensor for name, tensor in loaded.items()}
    except Exception as error:
        raise SetupError(f"cannot read {folder / PICKLED_FILE}: {first_line(error)}") from None


class EagleHead:
    def __init__(
        self, config: EagleConfig, weights: HeadWeights, kernels: Kernels, embedding: Matrix, max_positions: int
    ) -> None:
        layer, read = config.layer, weights.read
        hidden, inner = layer.hidden_size, layer.intermediate_size
        queries, keys = layer.heads * layer.head_dim, layer.kv_heads * layer.head_dim

        def stacked(module: str, inputs: int, **outputs: int) -> torch.Tensor:
            return torch.cat([read(f"{module}.{name}.weight", rows, inputs) for name, rows in outputs.items()])

        self._config, self._embedding = layer, embedding
        self._fc = kernels.pack(read("fc.weight", hidden, 3 * hidden))
        self._qkv = kernels.pack(stacked("self_attn", 2 * hidden, q_proj=queries, k_proj=keys, v_proj=keys))
        self._attention_out = kernels.pack(stacked("self_attn", queries, o_proj=hidden))
        self._gate_up = kernels.pack_gated(stacked("mlp", hidden, gate_proj=inner, up_proj=inner))
        self._down = kernels.pack(stacked("mlp", inner, down_proj=hidden))
        self._head = kernels.pack(read("lm_head.weight", config.draft_vocab_size, hidden))
        self._token_norm, self._state_norm, self._mlp_norm, self._final_norm = (
            kernels.place(read(f"{name}.weight", hidden).float())
            for name in ("input_layernorm", "hidden_norm", "post_attention_layernorm", "norm")
        )
        table = rotary_tables(layer.rope, layer.head_dim, max_positions)
        self._rotary = Rotary(kernels.place(table.cos), kernels.place(table.sin))
        ids = torch.arange(config.draft_vocab_size)
        if "d2t" in weights.tensors or len(ids) < layer.vocab_size:
            ids = ids + read("d2t", len(ids), dtype=torch.int64)
        if not 0 <= ids.min() <= ids.max() < layer.vocab_size or len(ids.unique()) < len(ids):
            raise SetupError("the EAGLE-3 head's d2t does not give each draft token a token of the vocabulary")
        self.target_ids = kernels.place(ids)  # of each of its logits

    def project(self, ops: Ops, features: torch.Tensor) -> Rows:
        """From the target's three streams to one state."""
        return ops.linear(read_rows(ops, features), self._fc)

    def forward(self, ops: Ops, cache: KVCache, states: torch.Tensor, pairs: torch.Tensor) -> Rows:
        """Reads a state for each token, and leaves in `states` the next one of each row that gets logits.

        `pairs` is scratch, twice as wide.
        """
        config, eps = self._config, self._config.norm_eps
        x, (left, right) = read_rows(ops, states), pairs.chunk(2, 1)
        write_rows(ops, ops.rms_norm(ops.embed(self._embedding), self._token_norm, eps), left)
        write_rows(ops, ops.rms_norm(x, self._state_norm, eps), right)
        queries = ops.rope_and_store(ops.linear(read_rows(ops, pairs), self._qkv), self._rotary, cache, 0)
        attended = ops.keep_logit_rows(ops.attend(queries, cache, 0, config.attention_scale))
        x = ops.linear(attended, self._attention_out, residual=ops.keep_logit_rows(x))
        activated = ops.activated_linear(ops.rms_norm(x, self._mlp_norm, eps), self._gate_up, config.activation)
        x = ops.linear(activated, self._down, residual=x)
        write_rows(ops, x, states)
        return ops.linear(ops.rms_norm(x, self._final_norm, eps), self._head)
