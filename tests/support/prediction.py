"""Gives a tiny checkpoint a layer for multi-token prediction, under the published names."""

import re
import zlib

import torch

from tests.support.families import keys_of, rewrite, write_family
from tests.support.tiny_model import noise

PREDICTING = ["deepseek_v3", "glm4_moe", "qwen3_5", "qwen3_5_moe", "qwen3_next"]


def names_of(keys):
    """Returns the layer's prefix, and the names of its joining matrix and its token, state and final norms."""
    if "linear_conv_kernel_dim" in keys:
        own = "fc", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"
        return "mtp.layers.0.", [f"mtp.{name}.weight" for name in own]
    prefix = f"model.layers.{keys['num_hidden_layers']}."
    return prefix, [f"{prefix}{name}.weight" for name in ("eh_proj", "enorm", "hnorm", "shared_head.norm")]


def write_deeper(folder, name, **changes):
    """Writes the model with the prediction layer's block as one more ordinary layer."""
    keys = keys_of(name, **changes)
    more = {"num_hidden_layers": keys["num_hidden_layers"] + 1}
    more |= {"layer_types": [*keys["layer_types"], "full_attention"]} if "layer_types" in keys else {}
    return write_family(folder, name, **changes | more)


def write_predicting(folder, name, **changes):
    keys = keys_of(name, **changes)
    (prefix, (joining, *norms)), hidden = names_of(keys), keys["hidden_size"]

    def change(tensors):
        def random(name, *shape):
            return noise(*shape, seed=zlib.crc32(name.encode())) / 4

        own = {norm: random(norm, hidden) + ("mtp" not in norm) for norm in norms}
        own[joining] = random(joining, hidden, 2 * hidden)
        tensors = {key.replace(f"model.layers.{keys['num_hidden_layers']}.", prefix): t for key, t in tensors.items()}
        return tensors | {key: each.to(getattr(torch, keys["dtype"])) for key, each in own.items()}

    count = {"mtp_num_hidden_layers" if "mtp" in prefix else "num_nextn_predict_layers": 1}
    return rewrite(write_deeper(folder, name, **changes), change, **keys | count)


def guessing_well(folder, keys, others=0.01):
    """Makes the prediction layer a copy of the model's last layer, and scales the results of the others down.

    It then reads the tokens' embeddings, and needs its own KV of all the earlier ones to agree with the model.
    """
    prefix, (joining, token_norm, _, final_norm) = names_of(keys)
    last = f"model.layers.{keys['num_hidden_layers'] - 1}."

    def change(tensors):
        for key, tensor in list(tensors.items()):
            if key.startswith(last):
                tensors[key.replace(last, prefix)] = tensor
            elif re.match(r"model.layers.*(o|out|down)_proj", key) and not key.startswith(prefix):
                tensors[key] = tensor * others
        table = tensors["model.embed_tokens.weight"]
        length = float(table.float().square().mean().sqrt())
        tensors["model.embed_tokens.weight"] = length * torch.rms_norm(table, table.shape[1:])
        tensors[joining] = length * torch.eye(*tensors[joining].shape, dtype=table.dtype)
        tensors[token_norm] = torch.full_like(tensors[token_norm], "mtp" not in prefix)
        return tensors | {final_norm: tensors["model.norm.weight"]}

    return rewrite(folder, change)
