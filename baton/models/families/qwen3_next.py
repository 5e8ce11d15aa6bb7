"""Qwen3-Next and Qwen3.5: mostly gated-delta layers, with gated attention in between."""

from dataclasses import dataclass, field, replace
from functools import partial

from baton.models.config import Family, ModelConfig
from baton.models.config_file import ConfigFile
from baton.models.decoder import Decoder
from baton.models.experts_config import ExpertsConfig
from baton.models.families import llama, qwen_moe
from baton.models.interface import Mixer
from baton.models.layers.attention import GatedAttention
from baton.models.layers.mlp import MLP
from baton.models.layers.norms import RMSNorm
from baton.models.layers.prediction import PredictionLayer
from baton.models.layers.recurrent import GatedDelta
from baton.models.recurrent_config import read_recurrent
from baton.models.recurrent_sizes import RecurrentSizes
from baton.models.vision.qwen import read_vision
from baton.models.weights.files import WeightNames

STATE_SIZES = {
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
}
_KEYS = STATE_SIZES | {
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "max_position_embeddings": 32768,
    "num_key_value_heads": 4,
}
_MOE_KEYS = _KEYS | {"num_key_value_heads": 2, "num_experts_per_tok": 8, "norm_topk_prob": True}
_NAMES = WeightNames({r"^model\.language_model\.": "model.", r"^model\.visual\.": "visual."})  # with a vision tower
_GAIN_OFFSET = 1.0  # of every norm but the gated-delta layers' own


@dataclass(frozen=True, kw_only=True)
class QwenHybridConfig(ModelConfig):
    recurrent: RecurrentSizes
    experts: ExpertsConfig | None = None
    predicts_tokens: bool = field(repr=False)


def read_config(family: Family, file: ConfigFile) -> QwenHybridConfig:
    file.only("attn_output_gate", True)
    config, every = llama.read_common_keys(family, file), file.integer("full_attention_interval", 4)
    sizes = read_recurrent(file, list(STATE_SIZES), config.layers, lambda layer: (layer + 1) % every > 0)
    has_layer = file.get("mtp_num_hidden_layers", True)  # Qwen3-Next has one, and no key for it
    return llama.with_attention_bias(config, file).extended(
        QwenHybridConfig,
        recurrent=replace(sizes, is_tiled=bool(file.get("linear_value_heads_are_tiled"))),  # as in a GGUF file
        predicts_tokens=bool(has_layer and not file.get("mtp_use_dedicated_embeddings")),
    )


def read_moe_config(family: Family, file: ConfigFile) -> QwenHybridConfig:
    file = replace(file, keys={"intermediate_size": file.integer("moe_intermediate_size")} | file.keys)
    config = read_config(family, file)
    return replace(config, experts=qwen_moe.read_experts_with_shared(file, config))


def build(config: QwenHybridConfig) -> Decoder:
    norms = "self_attn.q_norm", "self_attn.k_norm"

    def mixer(index: int) -> Mixer:
        if index in config.recurrent.layers:
            return GatedDelta(config, "linear_attn")
        return GatedAttention(config, index, qk_norms=norms, qk_gain_offset=_GAIN_OFFSET)

    mlp = qwen_moe.WITH_SHARED_EXPERT(config) if config.experts else MLP(config)
    layer = llama.layer_of(config, "mtp.layers.0.", mixer(config.layers), mlp, _GAIN_OFFSET)
    names = "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"
    prediction = PredictionLayer(config, layer, "mtp.fc", *(RMSNorm(config, f"mtp.{n}", _GAIN_OFFSET) for n in names))
    return replace(llama.stack(config, mixer, qwen_moe.WITH_SHARED_EXPERT, _GAIN_OFFSET), prediction=prediction)


_NEXT_KEYS = _MOE_KEYS | {"num_experts_per_tok": 10}
_DENSE, _MOE = "Qwen3_5ForConditionalGeneration", "Qwen3_5MoeForConditionalGeneration"
_WITH_TOWER = partial(Family, build=build, weight_names=_NAMES, read_vision=read_vision)
FAMILIES = [
    Family("Qwen3NextForCausalLM", "qwen3_next", read_moe_config, build, defaults=_NEXT_KEYS),
    _WITH_TOWER("Qwen3_5ForCausalLM", "qwen3_5_text", read_config, defaults=_KEYS, text_part_of=_DENSE),
    _WITH_TOWER("Qwen3_5MoeForCausalLM", "qwen3_5_moe_text", read_moe_config, defaults=_MOE_KEYS, text_part_of=_MOE),
]
