"""Granite, which is Llama with four multipliers, and GraniteMoe, whose MLPs are all mixtures of experts."""

from dataclasses import dataclass, replace

from baton.models.config import Family, ModelConfig
from baton.models.config_file import ConfigFile
from baton.models.decoder import Decoder
from baton.models.experts_config import ExpertsConfig, read_experts
from baton.models.families import llama
from baton.models.interface import ForwardContext, Rows
from baton.models.layers.norms import RMSNorm
from baton.models.weights.files import WeightNames

NAMES = WeightNames(
    {
        r"\.block_sparse_moe\.": ".mlp.",
        r"\.input_linear\.(?:experts\.)?(\d+\.|)": r".experts.\1gate_up_proj.",
        r"\.output_linear\.(?:experts\.)?(\d+\.|)": r".experts.\1down_proj.",
        r"\.router(\.layer)?\.": ".gate.",
    }
)


@dataclass(frozen=True, kw_only=True)
class GraniteConfig(ModelConfig):
    embedding_multiplier: float
    residual_multiplier: float
    logits_scaling: float  # divides the logits
    experts: ExpertsConfig | None = None


def read_config(family: Family, file: ConfigFile) -> GraniteConfig:
    file.only("position_embedding_type", "rope")
    config = replace(llama.read_config(family, file), attention_scale=file.positive("attention_multiplier", 1))
    keys = "embedding_multiplier", "residual_multiplier", "logits_scaling"
    return config.extended(GraniteConfig, **{key: file.positive(key, 1) for key in keys})


def read_moe_config(family: Family, file: ConfigFile) -> GraniteConfig:
    file.only("shared_intermediate_size", 0)
    file.only("mlp_bias", False)
    config = read_config(family, file)
    experts = read_experts(file, range(config.layers), "intermediate_size")
    return replace(config, experts=replace(experts, scale=experts.scale * config.residual_multiplier))


class GraniteDecoder(Decoder):
    config: GraniteConfig

    def embed(self, ctx: ForwardContext) -> Rows:
        """Virtual tokens are multiplied too, as `inputs_embeds` are in `transformers`."""
        return ctx.ops.scale_and_add(super().embed(ctx), self.config.embedding_multiplier)


def build(config: GraniteConfig) -> Decoder:
    mlp_scale = 1.0 if config.experts else config.residual_multiplier  # the experts' weights have it already
    return with_multipliers(config, llama.build(config), mlp_scale)


def with_multipliers(config: GraniteConfig, plain: Decoder, mlp_scale: float) -> Decoder:
    scale = config.residual_multiplier
    layers = [
        replace(layer, mixer=replace(layer.mixer, scale=scale), mlp=replace(layer.mlp, scale=mlp_scale))
        for layer in plain.layers
    ]
    return GraniteDecoder(config, layers, RMSNorm(config, "model.norm", gain_scale=1 / config.logits_scaling))


FAMILIES = [
    Family("GraniteForCausalLM", "granite", read_config, build),
    Family("GraniteMoeForCausalLM", "granitemoe", read_moe_config, build, NAMES, {"num_experts_per_tok": 2}),
]
