"""A family in one file: Llama with other config keys, other tensor names and fused projections."""

from dataclasses import replace

from baton.models.config import Family
from baton.models.decoder import Decoder
from baton.models.families import llama
from baton.models.layers.attention import Attention
from baton.models.layers.layer import Layer, Residual
from baton.models.layers.mlp import MLP
from baton.models.layers.norms import RMSNorm
from baton.models.weights.files import WeightNames


def read_config(family, file):
    keys = {"hidden_size": file.integer("n_embd"), "num_hidden_layers": file.layer_count("n_layer")}
    return llama.read_config(family, replace(file, keys=file.keys | keys))


def build(config):
    layers = [
        Layer(
            f"h.{index}.",
            mixer=Residual(Attention(config, index, ("attn.qkv",), "attn.out"), pre_norm=RMSNorm(config, "ln_1")),
            mlp=Residual(MLP(config, ("ffn.gate_up",), "ffn.down"), pre_norm=RMSNorm(config, "ln_2")),
        )
        for index in range(config.layers)
    ]
    return Decoder(config, layers, RMSNorm(config, "ln_f"), embedding_name="wte")


FAMILIES = [Family("FusedForCausalLM", "fused", read_config, build, WeightNames({r"^transformer\.": ""}))]
