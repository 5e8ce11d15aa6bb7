"""Turns a GGUF architecture's keys and tensor names into those of the same model's `config.json` and safetensors."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from baton.errors import SetupError, printable
from baton.models.gguf.header import TensorEntry

Tensors = dict[str, TensorEntry]
_DECODER_NAMES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "blk.attn_norm": "input_layernorm",
    **{f"blk.attn_{name}": f"self_attn.{name}_proj" for name in "qkv"},
    "blk.attn_output": "self_attn.o_proj",
    "blk.ffn_norm": "post_attention_layernorm",
    **{f"blk.ffn_{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")},
}
_HEAD_NORMS = {f"blk.attn_{name}_norm": f"self_attn.{name}_norm" for name in "qk"}
_GEMMA_NORMS = {
    "blk.post_attention_norm": "post_attention_layernorm",
    "blk.ffn_norm": "pre_feedforward_layernorm",
    "blk.post_ffw_norm": "post_feedforward_layernorm",
}
_BERT_NAMES = {
    "token_embd": "embeddings.word_embeddings",
    "token_types": "embeddings.token_type_embeddings",
    "position_embd": "embeddings.position_embeddings",
    "token_embd_norm": "embeddings.LayerNorm",
    **{f"blk.attn_{name[0]}": f"attention.self.{name}" for name in ("query", "key", "value")},
    "blk.attn_output": "attention.output.dense",
    "blk.attn_output_norm": "attention.output.LayerNorm",
    "blk.ffn_up": "intermediate.dense",
    "blk.ffn_down": "output.dense",
    "blk.layer_output_norm": "output.LayerNorm",
    "cls": "pooler.dense",
    "cls.output": "classifier",
}
ROPE_DIVISORS = "rope_freqs.weight"  # Llama 3's scaling, which goes into the config
_GEMMA_27B_LAYERS = 62  # it scales attention by hidden size over heads, and no key says so


@dataclass(frozen=True)
class ModelKeys:
    """A file's keys, without their architecture's prefix."""

    values: dict[str, Any]
    architecture: str

    def get(self, key: str, default: Any = None) -> Any:
        return self.values.get(f"{self.architecture}.{key}", default)

    def count(self, key: str, default: int | None = None) -> int:
        if type(value := self.get(key, default)) is not int or value < 1:
            raise SetupError(f"{self.architecture}.{key} must be one whole number from 1 up")
        return value


@dataclass(frozen=True)
class Architecture:
    read_config: Callable[[ModelKeys, Tensors], dict[str, Any]]
    names: dict[str, str] = field(default_factory=lambda: _DECODER_NAMES)
    layer_prefix: str = "model.layers"
    interleaves_heads: bool = False  # the rows of each query and key head, for llama.cpp's own form of RoPE
    gain_shift: float = 0.0  # the converter has added it to every norm's gain
    dtype: str = "bfloat16"  # where no matrix is dense
    overflows_fp16: bool = False  # its activations do, so an F16 matrix does not choose the dtype

    def name_of(self, stored: str) -> str:
        layer, module, kind = re.fullmatch(r"(?s)(?:blk\.(\d+)\.)?(.*?)(\.weight|\.bias|)", stored).groups()  # type: ignore[union-attr]
        if not kind or (name := self.names.get(f"blk.{module}" if layer else module)) is None:
            raise SetupError(f"tensor {printable(stored[:100])} is not one that this architecture is known to have")
        return f"{self.layer_prefix}.{layer}.{name}{kind}" if layer else name + kind


def _common(keys: ModelKeys, tensors: Tensors) -> dict[str, Any]:
    if keys.get("expert_count"):
        raise SetupError("mixtures of experts are not supported")
    if "token_embd.weight" not in tensors:
        raise SetupError("tensor token_embd.weight is missing")
    return {
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "hidden_size": keys.count("embedding_length"),
        "intermediate_size": keys.count("feed_forward_length"),
        "num_hidden_layers": keys.count("block_count"),
        "num_attention_heads": keys.count("attention.head_count"),
        "max_position_embeddings": keys.count("context_length"),
    }


def _decoder(name: str, keys: ModelKeys, tensors: Tensors) -> dict[str, Any]:
    config = _common(keys, tensors)
    head_dim = keys.count("attention.key_length", config["hidden_size"] // config["num_attention_heads"])
    if any(keys.count(key, head_dim) != head_dim for key in ("rope.dimension_count", "attention.value_length")):
        raise SetupError("heads whose keys, values and RoPE differ in size are not supported")
    if keys.get("pooling_type") or not keys.get("attention.causal", True):
        raise SetupError("a decoder that is pooled into embeddings is not supported")
    return config | {
        "architectures": [name],
        "num_key_value_heads": keys.count("attention.head_count_kv", config["num_attention_heads"]),
        "head_dim": head_dim,
        "rms_norm_eps": keys.get("attention.layer_norm_rms_epsilon"),
        "rope_theta": keys.get("rope.freq_base", 10000.0),
        "rope_scaling": _rope_scaling(keys, tensors.get(ROPE_DIVISORS), head_dim),
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": "blk.0.attn_output.bias" in tensors,
        "mlp_bias": "blk.0.ffn_down.bias" in tensors,
    }


def _rope_scaling(keys: ModelKeys, divisors: TensorEntry | None, head_dim: int) -> dict[str, Any] | None:
    if divisors:
        if (divisors.type, divisors.shape) != ("F32", (head_dim // 2,)):
            raise SetupError(f"tensor {ROPE_DIVISORS} should have an F32 for each pair of a head's dimensions")
        values = np.fromfile(divisors.path, np.float32, head_dim // 2, offset=divisors.offset)
        return {"rope_type": "divisors", "divisors": values.tolist()}
    kind, factor = (
        keys.get("rope.scaling.type", "linear"),
        keys.get("rope.scaling.factor", keys.get("rope.scale_linear")),
    )
    return {"rope_type": kind, "factor": factor} if kind != "none" and (factor or kind != "linear") else None


def _llama(keys: ModelKeys, tensors: Tensors) -> dict[str, Any]:
    if "blk.0.attn_q.bias" in tensors and "blk.0.attn_output.bias" not in tensors:
        return _decoder("Qwen2ForCausalLM", keys, tensors)  # which is Llama with only those biases
    return _decoder("LlamaForCausalLM", keys, tensors)


def _gemma3(keys: ModelKeys, tensors: Tensors) -> dict[str, Any]:
    config = _decoder("Gemma3ForCausalLM", keys, tensors)
    is_27b = config["num_hidden_layers"] == _GEMMA_27B_LAYERS
    if isinstance(pattern := keys.get("attention.sliding_window_pattern", 6), list):
        config["layer_types"] = ["sliding_attention" if each else "full_attention" for each in pattern]
    return config | {
        "sliding_window": keys.get("attention.sliding_window") or None,
        "sliding_window_pattern": pattern,
        "rope_local_base_freq": keys.get("rope.freq_base_swa", 10000.0),
        "query_pre_attn_scalar": config["hidden_size"] // config["num_attention_heads"]
        if is_27b
        else config["head_dim"],
        "final_logit_softcapping": keys.get("final_logit_softcapping"),
    }


def _bert(keys: ModelKeys, tensors: Tensors) -> dict[str, Any]:
    if (is_scorer := "cls.output.weight" in tensors) and "cls.weight" not in tensors:
        raise SetupError("tensor cls.weight is missing: the converter has dropped this cross-encoder's pooler")
    return _common(keys, tensors) | {
        "architectures": ["BertForSequenceClassification" if is_scorer else "BertModel"],
        "num_labels": len(keys.get("classifier.output_labels") or [0]),
        "layer_norm_eps": keys.get("attention.layer_norm_epsilon"),
        "type_vocab_size": keys.values.get("tokenizer.ggml.token_type_count", 2),
    }


def _named(name: str) -> Callable[[ModelKeys, Tensors], dict[str, Any]]:
    return lambda keys, tensors: _decoder(name, keys, tensors)


ARCHITECTURES = {
    "llama": Architecture(_llama, interleaves_heads=True),  # Mistral's files too
    "qwen2": Architecture(_named("Qwen2ForCausalLM")),
    "qwen3": Architecture(_named("Qwen3ForCausalLM"), _DECODER_NAMES | _HEAD_NORMS),
    "gemma3": Architecture(_gemma3, _DECODER_NAMES | _HEAD_NORMS | _GEMMA_NORMS, gain_shift=1.0, overflows_fp16=True),
    "bert": Architecture(_bert, _BERT_NAMES, "encoder.layer", dtype="float16"),
}
