"""Gemma 4's text model.

Its full-attention layers have wider heads than its sliding ones, and may use their keys as values. The small models
have per-layer embeddings, and last layers that read the KV of earlier ones. The mixture has experts beside each MLP.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from baton.models.config import Family, ModelConfig
from baton.models.config_file import ConfigFile
from baton.models.decoder import Decoder
from baton.models.experts_config import ExpertsConfig, read_experts
from baton.models.families import gemma3, llama
from baton.models.interface import ForwardContext, Loader, Rows, Sublayer
from baton.models.layers.attention import Attention, SharedKVAttention
from baton.models.layers.experts import Experts
from baton.models.layers.layer import Layer, Residual
from baton.models.layers.mlp import MLP
from baton.models.layers.norms import RMSNorm, Scalar
from baton.models.layers.per_layer_inputs import PerLayerGate, PerLayerInputs
from baton.models.shard import ModelShard

_DEFAULTS = {
    "vocab_size": 262144,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "hidden_activation": "gelu_pytorch_tanh",
    "tie_word_embeddings": True,
    "sliding_window": 512,
    "rope_parameters": {
        "sliding_attention": {"rope_theta": 1e4},
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
    },
}


@dataclass(frozen=True, kw_only=True)
class Gemma4Config(ModelConfig):
    heads_by_kind: tuple[tuple[int, int], ...]  # the KV heads and the head size of a full layer, and of a sliding one
    keys_are_values: bool  # in the full layers
    own_kv_layers: int  # each later layer reads the KV of the last of these that is of its kind
    doubles_shared_mlps: bool
    per_layer_size: int
    logit_cap: float
    experts: ExpertsConfig | None = None

    @cached_property
    def kv_sources(self) -> dict[int, int]:
        last = {layer in self.sliding_layers: layer for layer in range(self.own_kv_layers)}
        return {layer: last.get(layer in self.sliding_layers, -1) for layer in range(self.own_kv_layers, self.layers)}


def _full_heads(file: ConfigFile, full_layers: list[int]) -> tuple[int, int]:
    """Reads the KV heads and head size of the full layers. Newer files give them layer by layer."""
    keys = {"head_dim": file.integer("global_head_dim", 512)}
    if file.get("attention_k_eq_v") and file.get("num_global_key_value_heads"):
        keys["num_key_value_heads"] = file.integer("num_global_key_value_heads")
    if isinstance(listed := file.get("per_layer_config"), dict):
        by_layer = {str(layer).lstrip("0"): own for layer, own in listed.items() if own}
        keys = next(iter(by_layer.values()), {})
        is_alike = not by_layer or by_layer == {str(layer).lstrip("0"): keys for layer in full_layers}
        if not (is_alike and isinstance(keys, dict) and keys.keys() <= {"head_dim", "num_key_value_heads"}):
            raise file.error("per_layer_config may only give the full layers one head_dim and num_key_value_heads")
    own = replace(file, keys=file.keys | keys)
    return own.integer("num_key_value_heads"), own.integer("head_dim")


def read_config(family: Family, file: ConfigFile) -> Gemma4Config:
    count = file.layer_count("num_hidden_layers")
    sliding = llama.sliding_layers(file, count, lambda layer: (layer + 1) % 6 > 0)
    sliding = tuple(layer for layer in sliding if layer < count - 1)  # the last is full, whatever the file says
    full = _full_heads(file, [layer for layer in range(count) if layer not in sliding])
    base = llama.with_attention_bias(llama.read_common_keys(family, file, full_head_dim=full[1]), file)
    config = base.extended(
        Gemma4Config,
        head_dim=max(base.head_dim, full[1]),
        attention_scale=1.0,
        window=file.integer("sliding_window"),
        sliding_layers=sliding,
        heads_by_kind=(full, (base.kv_heads, base.head_dim)),
        keys_are_values=bool(file.get("attention_k_eq_v")),
        own_kv_layers=count - file.integer("num_kv_shared_layers", 0, least=0, most=count - 1),
        doubles_shared_mlps=bool(file.get("use_double_wide_mlp")),
        per_layer_size=file.integer("hidden_size_per_layer_input", 256, least=0),
        logit_cap=file.positive("final_logit_softcapping") if file.get("final_logit_softcapping") else 0.0,
    )
    if -1 in config.kv_sources.values():
        raise file.error("num_kv_shared_layers leaves no layer of some kind with KV of its own")
    if config.per_layer_size:
        file.only("vocab_size_per_layer_input", config.vocab_size)
    if file.get("enable_moe_block"):
        inner_key = "expert_intermediate_size" if file.get("expert_intermediate_size") else "moe_intermediate_size"
        return replace(config, experts=read_experts(file, range(count), inner_key, top_k_key="top_k_experts"))
    return config


class MLPBesideExperts(Sublayer):
    """The sum of an MLP and a mixture of experts, each between norms of its own. The router has a third norm."""

    def __init__(self, config: ModelConfig) -> None:
        norm = partial(RMSNorm, config)
        self._mlp = Residual(MLP(config), norm("pre_feedforward_layernorm"))
        self._experts = Experts(config, "experts", "router.proj", expert_scales="router.per_expert_scale")
        self._router_norm = norm("router", gain_scale=1 / math.sqrt(config.hidden_size), key="scale")
        self._before, self._after = norm("pre_feedforward_layernorm_2"), norm("post_feedforward_layernorm_2")
        self._after_mlp = norm("post_feedforward_layernorm_1")
        self.tensor_names = (*self._mlp.sublayer.tensor_names, *self._experts.tensor_names)

    def parameters(self, part: ModelShard) -> int:
        return self._mlp.sublayer.parameters(part) + self._experts.parameters(part)

    def load_weights(self, load: Loader, prefix: str) -> None:
        for module in (self._mlp, self._experts, self._router_norm, self._before, self._after, self._after_mlp):
            module.load_weights(load, prefix)

    def forward(self, ctx: ForwardContext, x: Rows) -> Any:
        dense = self._mlp.sublayer.project(ctx, self._mlp.begin(ctx, x), None)
        return dense, self._experts.forward(ctx, self._before.forward(ctx, x), self._router_norm.forward(ctx, x))

    def project(self, ctx: ForwardContext, x: Any, residual: Rows | None) -> Rows:
        assert residual is None
        dense, routed = x
        return self._after.forward(ctx, self._experts.project(ctx, routed, None), self._after_mlp.forward(ctx, dense))


def _layer(config: Gemma4Config, index: int) -> Layer:
    is_sliding, is_shared = index in config.sliding_layers, index in config.kv_sources
    kv_heads, head_dim = config.heads_by_kind[is_sliding]
    inner = config.intermediate_size * (2 if is_shared and config.doubles_shared_mlps else 1)
    own, norm = replace(config, kv_heads=kv_heads, head_dim=head_dim, intermediate_size=inner), partial(RMSNorm, config)
    values = "k_proj" if config.keys_are_values and not is_sliding else "v_proj"
    options: dict[str, Any] = {"qkv": tuple(f"self_attn.{name}" for name in ("q_proj", "k_proj", values))}
    options |= {"qk_norms": ("self_attn.q_norm", "self_attn.k_norm"), "norms_values": True}
    attention = (SharedKVAttention if is_shared else Attention)(own, index, **options)
    mlp: Residual[Sublayer] = Residual(MLP(own), norm("pre_feedforward_layernorm"), norm("post_feedforward_layernorm"))
    gate = Residual(PerLayerGate(config, index, config.per_layer_size), output_norm=norm("post_per_layer_input_norm"))
    return Layer(
        f"model.layers.{index}.",
        mixer=Residual(attention, norm("input_layernorm"), output_norm=norm("post_attention_layernorm")),
        mlp=replace(mlp, sublayer=MLPBesideExperts(own), pre_norm=None) if config.experts else mlp,
        last_block=gate if config.per_layer_size else None,
        output_scale=Scalar("layer_scalar"),
    )


def build(config: Gemma4Config) -> Decoder:
    return Decoder(
        config,
        [_layer(config, index) for index in range(config.layers)],
        RMSNorm(config, "model.norm"),
        embedding_scale=math.sqrt(config.hidden_size),
        per_layer_inputs=PerLayerInputs(config, config.per_layer_size) if config.per_layer_size else None,
        logit_cap=config.logit_cap,
    )


def _family(name: str, model_type: str, defaults: dict[str, Any]) -> Family:
    family = Family(f"{name}ForCausalLM", model_type, read_config, build, gemma3.NAMES, _DEFAULTS | defaults)
    reads = "final_logit_softcapping", "per_layer_config"
    return replace(family, text_part_of=f"{name}ForConditionalGeneration", reads=reads)


_UNIFIED = {"hidden_size_per_layer_input": 0, "sliding_window": 1024, "max_position_embeddings": 262144}
FAMILIES = [_family("Gemma4", "gemma4_text", {}), _family("Gemma4Unified", "gemma4_unified_text", _UNIFIED)]
