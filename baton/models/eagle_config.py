"""An EAGLE-3 head's `config.json`, checked against its target. It imports no torch."""

import reprlib
from dataclasses import dataclass, replace
from pathlib import Path

from baton.errors import SetupError
from baton.files import read_json_object
from baton.kv_cache.layout import KVLayout
from baton.models.config import ModelConfig, parse_model_config

_LAYERS_KEY = "eagle_aux_hidden_state_layer_ids"


@dataclass(frozen=True)
class EagleConfig:
    layer: ModelConfig
    draft_vocab_size: int
    tapped_layers: tuple[int, ...]  # the target's layers whose incoming hidden states the head reads

    @property
    def parameters(self) -> int:
        """An upper bound: it counts an embedding, though the head may share the target's."""
        layer, hidden = self.layer, self.layer.hidden_size
        attention = (3 * layer.heads + 4 * layer.kv_heads) * layer.head_dim
        return hidden * (
            3 * hidden + attention + 3 * layer.intermediate_size + self.draft_vocab_size + layer.vocab_size
        )

    def kv_layout(self, target: KVLayout) -> KVLayout:
        """Returns the layout of the head's pool, whose blocks have the numbers of the target's first cache group.

        A block holds the KV of the head's one layer, and then the target's projected features.
        Slot i holds the pair of token i and the features of position i - 1. So a block depends on no token after its
        own, and the target's prefix-cache key covers it. Slot 0 has no pair.
        """
        layer = self.layer
        layers = 1 + -(-layer.hidden_size // (2 * layer.kv_heads * layer.head_dim))
        spec = replace(next(iter(target.groups_by_spec)), kv_heads=layer.kv_heads, head_dim=layer.head_dim)
        return KVLayout((spec,) * layers, target.tokens_per_block, target.dtype, first_position=1)


def read_eagle_config(folder: Path, target: ModelConfig) -> EagleConfig:
    raw = read_json_object(path := folder / "config.json")
    size = raw.get("draft_vocab_size")
    if raw.get("num_hidden_layers", 1) != 1 or type(size) is not int:
        raise SetupError(f"{path} is not an EAGLE-3 head's config, which has one layer and a draft_vocab_size")
    # Heads are published under several architectures' names, and the layer is always Llama's.
    layer = parse_model_config({**raw, "architectures": ["LlamaForCausalLM"], "num_hidden_layers": 1}, folder)
    for key, its, targets in [
        ("hidden_size", layer.hidden_size, target.hidden_size),
        ("vocab_size", layer.vocab_size, target.vocab_size),
    ]:
        if its != targets:
            raise SetupError(f"the EAGLE-3 head in {folder} is for another model: its {key} is {its}, not {targets}")
    if not 0 < size <= target.vocab_size:
        raise SetupError(f"{path}: draft_vocab_size must be from 1 to {target.vocab_size}, not {size}")
    if layer.qkv_bias or layer.mlp_bias:
        raise SetupError(f"{path}: a head with biases is not supported")
    tapped = sorted({2, target.layers // 2, target.layers - 3})
    if len(tapped) < 3 or not 0 <= tapped[0] <= tapped[-1] < target.layers:
        raise SetupError(f"EAGLE-3 reads layers 2, N/2 and N-3, which are not three of this model's {target.layers}")
    extras = raw.get("eagle_config")
    named = (extras if isinstance(extras, dict) else {}).get(_LAYERS_KEY) or raw.get(_LAYERS_KEY)
    # Some trainers name the layers that the hidden states leave, and not those that they enter.
    if named and named not in (tapped, [index - 1 for index in tapped]):
        raise SetupError(f"{path}: {_LAYERS_KEY} is {reprlib.repr(named)}, and only {tapped} is supported")
    return EagleConfig(layer, size, tuple(tapped))
