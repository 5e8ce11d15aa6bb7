"""A draft head's settings, checked against its target. It imports no torch."""

import reprlib
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path

from baton.errors import SetupError
from baton.files import read_json_object
from baton.kv_cache.layout import KVLayout
from baton.kv_cache.spec import CacheSpec, attention_spec
from baton.models.config import ModelConfig, parse_model_config
from baton.models.decoder import Decoder
from baton.models.layers.prediction import PredictionLayer

_LAYERS_KEY = "eagle_aux_hidden_state_layer_ids"


@dataclass(frozen=True)
class HeadConfig(ABC):
    layer: ModelConfig
    tapped_layers: tuple[int, ...]  # the target's layers whose incoming hidden states it reads. The LM head is the last

    @property
    @abstractmethod
    def parameters(self) -> int: ...

    @abstractmethod
    def spec_beside(self, target: CacheSpec) -> CacheSpec:
        """Returns the spec of the head's one layer, given that of the target's first cache group."""

    def kv_layout(self, target: KVLayout) -> KVLayout:
        """Returns the layout of the head's pool, whose blocks have the numbers of the target's first cache group.

        A block holds the KV of the head's one layer, and then the target's projected features.
        Slot i holds the pair of token i and the features of position i - 1. So a block depends on no token after its
        own, and the target's prefix-cache key covers it. Slot 0 has no pair.
        The pool is never quantized, since the features have no scales.
        """
        spec = self.spec_beside(next(iter(target.groups_by_spec)))
        layers = 1 + -(-self.layer.hidden_size // (spec.kv_heads * spec.head_elements))
        return KVLayout((spec,) * layers, target.tokens_per_block, target.float_dtype, first_position=1)


@dataclass(frozen=True)
class EagleConfig(HeadConfig):
    draft_vocab_size: int

    @property
    def parameters(self) -> int:
        """An upper bound: it counts an embedding, though the head may share the target's."""
        layer, hidden = self.layer, self.layer.hidden_size
        attention = (3 * layer.heads + 4 * layer.kv_heads) * layer.head_dim
        return hidden * (
            3 * hidden + attention + 3 * layer.intermediate_size + self.draft_vocab_size + layer.vocab_size
        )

    def spec_beside(self, target: CacheSpec) -> CacheSpec:
        return attention_spec(self.layer.kv_heads, self.layer.head_dim, target.window)


@dataclass(frozen=True)
class MtpConfig(HeadConfig):
    prediction: PredictionLayer

    @property
    def parameters(self) -> int:
        return self.prediction.parameters

    def spec_beside(self, target: CacheSpec) -> CacheSpec:
        return self.prediction.layer.mixer.sublayer.cache_spec


def read_mtp_config(target: ModelConfig) -> MtpConfig:
    if not isinstance(model := target.build_model(), Decoder) or not model.prediction:
        raise SetupError(f"MTP drafts with a checkpoint's prediction layer, and {target.family.architecture} has none")
    if not target.predicts_tokens:
        raise SetupError(
            "MTP drafts with a prediction layer that shares the model's embedding, and this one's config names none; "
            "a conversion, as to GGUF, may have left it out"
        )
    return MtpConfig(target, (target.layers,), model.prediction)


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
    return EagleConfig(layer, tuple(tapped), size)


def read_head_config(kind: str, folder: Path, target: ModelConfig) -> HeadConfig:
    return read_mtp_config(target) if kind == "MTP" else read_eagle_config(folder, target)
