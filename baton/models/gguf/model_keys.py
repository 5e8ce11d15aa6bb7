"""Reads the keys that a GGUF file's architectures have in common, as those of a `config.json`."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from baton.errors import SetupError
from baton.models.config_file import MAX_LAYERS
from baton.models.gguf.header import TensorEntry

Tensors = dict[str, TensorEntry]

# These scale RoPE's frequencies, and go into the config.
ROPE_TENSORS = _DIVISORS, _SHORT, _LONG = "rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight"


@dataclass(frozen=True)
class ModelKeys:
    """A file's keys, without their architecture's prefix."""

    values: dict[str, Any]
    architecture: str

    def get(self, key: str, default: Any = None) -> Any:
        return self.values.get(f"{self.architecture}.{key}", default)

    def count(self, key: str, default: int | None = None, most: int = 1 << 40) -> int:
        if type(value := self.get(key, default)) is not int or not 1 <= value <= most:
            raise SetupError(f"{self.architecture}.{key} must be one whole number from 1 to {most:,}")
        return value

    def by_layer(self, key: str) -> list[int]:
        """Returns a count that may differ from layer to layer."""
        layers = self.count("block_count", most=MAX_LAYERS)
        if not isinstance(listed := self.get(key), list):
            return [self.count(key)] * layers
        if len(listed) != layers or any(type(each) is not int for each in listed):
            raise SetupError(f"{self.architecture}.{key} must have a whole number for each of {layers} layers")
        return listed

    def with_values(self, changes: dict[str, Any]) -> "ModelKeys":
        own = {f"{self.architecture}.{key}": value for key, value in changes.items()}
        return ModelKeys(self.values | own, self.architecture)


def common_keys(keys: ModelKeys, tensors: Tensors) -> dict[str, Any]:
    if "token_embd.weight" not in tensors:
        raise SetupError("tensor token_embd.weight is missing")
    return {
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "hidden_size": keys.count("embedding_length"),
        "intermediate_size": keys.count("feed_forward_length", keys.get("expert_feed_forward_length")),
        "num_hidden_layers": keys.count("block_count"),
        "num_attention_heads": keys.count("attention.head_count"),
        "max_position_embeddings": keys.count("context_length"),
    }


def decoder_keys(name: str, keys: ModelKeys, tensors: Tensors) -> dict[str, Any]:
    config = common_keys(keys, tensors)
    head_dim = keys.count("attention.key_length", config["hidden_size"] // config["num_attention_heads"])
    if keys.count("attention.value_length", head_dim) != head_dim:
        raise SetupError("heads whose keys and values differ in size are not supported")
    if keys.get("pooling_type") or not keys.get("attention.causal", True):
        raise SetupError("a decoder that is pooled into embeddings is not supported")
    turned = keys.count("rope.dimension_count", head_dim)
    drafting = keys.count("nextn_predict_layers") if keys.get("nextn_predict_layers") else 0
    return config | {
        "architectures": [name],
        "num_hidden_layers": keys.count("block_count", most=MAX_LAYERS) - drafting,
        "num_nextn_predict_layers": drafting,
        "num_key_value_heads": keys.count("attention.head_count_kv", config["num_attention_heads"]),
        "head_dim": head_dim,
        "rms_norm_eps": keys.get("attention.layer_norm_rms_epsilon"),
        "rope_theta": keys.get("rope.freq_base", 10000.0),
        "rope_scaling": _rope_scaling(keys, tensors, turned // 2),
        "partial_rotary_factor": 1 if turned == head_dim else (turned + 0.5) / head_dim,  # its product is rounded down
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": any(name.endswith(".attn_output.bias") for name in tensors),
        "mlp_bias": "blk.0.ffn_down.bias" in tensors,
    }


def mixture_keys(name: str, keys: ModelKeys, tensors: Tensors) -> dict[str, Any]:
    config, first = decoder_keys(name, keys, tensors), dict[str, int]()
    for tensor in tensors.values():  # older files leave the experts' sizes out of their keys
        first.setdefault(tensor.name.split(".", 2)[-1], tensor.shape[-1])
    return config | {
        "num_experts": keys.count("expert_count"),
        "num_experts_per_tok": keys.count("expert_used_count"),
        "moe_intermediate_size": first.get("ffn_down_exps.weight"),
        "shared_expert_intermediate_size": first.get("ffn_down_shexp.weight", 0),
        "n_group": keys.get("expert_group_count") or None,
        "topk_group": keys.get("expert_group_used_count") or None,
        "routed_scaling_factor": keys.get("expert_weights_scale") or 1,
    }


def _rope_scaling(keys: ModelKeys, tensors: Tensors, pairs: int) -> dict[str, Any] | None:
    def numbers(name: str) -> list[float]:
        if not (tensor := tensors.get(name)) or (tensor.type, tensor.shape) != ("F32", (pairs,)):
            raise SetupError(f"tensor {name} should have an F32 for each pair of a head's dimensions")
        return list(np.fromfile(tensor.path, np.float32, pairs, offset=tensor.offset).tolist())

    if _DIVISORS in tensors:
        return {"rope_type": "divisors", "divisors": numbers(_DIVISORS)}
    kind, factor = (
        keys.get("rope.scaling.type", "linear"),
        keys.get("rope.scaling.factor", keys.get("rope.scale_linear")),
    )
    original = {"original_max_position_embeddings": keys.get("rope.scaling.original_context_length")}
    gain = keys.get("rope.scaling.attn_factor")
    if _LONG in tensors:
        factors = {"short_factor": numbers(_SHORT), "long_factor": numbers(_LONG), "attention_factor": gain or 1}
        return {"rope_type": "longrope", **factors, **original}
    if kind == "yarn":
        if gain not in (None, 1) or keys.get("rope.scaling.yarn_ext_factor") not in (None, 1):
            raise SetupError("YaRN with a rope.scaling.attn_factor or a yarn_ext_factor is not supported")
        own = {key: keys.get(f"rope.scaling.yarn_{key}") for key in ("beta_fast", "beta_slow", "truncate")}
        gain = keys.get("rope.scaling.yarn_attn_factor")
        return {"rope_type": kind, "factor": factor, "attention_factor": gain, **own, **original}
    return {"rope_type": kind, "factor": factor} if kind != "none" and (factor or kind != "linear") else None
