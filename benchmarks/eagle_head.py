"""An EAGLE-3 head in plain torch, with the tensor names of published ones. Tests check the engine against it."""

import json

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import nn


def features_of(target, tokens):
    """Returns a `transformers` model's hidden states entering layers 2, N/2 and N-3, and its final normed ones."""
    streams = target.model(torch.tensor([tokens]), output_hidden_states=True, use_cache=False).hidden_states
    layers = target.config.num_hidden_layers
    return torch.cat([streams[layer][0] for layer in sorted({2, layers // 2, layers - 3})], 1), streams[-1][0]


def _linears(**shapes):
    return nn.ModuleDict({name: nn.Linear(*shape, bias=False) for name, shape in shapes.items()})


class Head(nn.Module):
    def __init__(self, config, target_ids):
        """Builds a head from a one-layer Llama's config, and the draft vocabulary's token ids in ascending order."""
        super().__init__()
        self.config = {**config, "num_hidden_layers": 1, "draft_vocab_size": len(target_ids)}
        hidden, inner, eps = config["hidden_size"], config["intermediate_size"], config["rms_norm_eps"]
        queries, keys = (config[heads] * config["head_dim"] for heads in ("num_attention_heads", "num_key_value_heads"))
        norms = ("input_layernorm", "hidden_norm", "post_attention_layernorm")
        self.fc = nn.Linear(3 * hidden, hidden, bias=False)
        self.midlayer = nn.ModuleDict({name: nn.RMSNorm(hidden, eps) for name in norms})
        self.midlayer["self_attn"] = _linears(
            q_proj=(2 * hidden, queries), k_proj=(2 * hidden, keys), v_proj=(2 * hidden, keys), o_proj=(queries, hidden)
        )
        self.midlayer["mlp"] = _linears(gate_proj=(hidden, inner), up_proj=(hidden, inner), down_proj=(inner, hidden))
        self.norm = nn.RMSNorm(hidden, eps)
        self.lm_head = nn.Linear(hidden, len(target_ids), bias=False)
        self.register_buffer("d2t", target_ids - torch.arange(len(target_ids)))

    def forward(self, states, embeddings):
        """Row i pairs position i's state with token i + 1. Returns the next states, and the logits for token i + 2."""
        layer, attention, mlp = self.midlayer, self.midlayer["self_attn"], self.midlayer["mlp"]
        pairs = torch.cat([layer["input_layernorm"](embeddings), layer["hidden_norm"](states)], 1)
        q, k, v = (attention[f"{name}_proj"](pairs).unflatten(1, (-1, self.config["head_dim"])) for name in "qkv")
        heads = (each.transpose(0, 1)[None] for each in (self._rotated(q), self._rotated(k), v))
        mixed = F.scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=True)[0]
        x = states + attention["o_proj"](mixed.transpose(0, 1).flatten(1))
        normed = layer["post_attention_layernorm"](x)
        x = x + mlp["down_proj"](F.silu(mlp["gate_proj"](normed)) * mlp["up_proj"](normed))
        return x, self.lm_head(self.norm(x))

    def _rotated(self, heads):
        dim = heads.shape[2]
        angles = torch.arange(len(heads))[:, None, None] * self.config["rope_theta"] ** (-torch.arange(0, dim, 2) / dim)
        first, second = heads.chunk(2, 2)
        return torch.cat(
            [first * angles.cos() - second * angles.sin(), second * angles.cos() + first * angles.sin()], 2
        )

    def save(self, folder):
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps({**self.config, "architectures": ["LlamaForCausalLMEagle3"]}))
        save_file(self.state_dict(), folder / "model.safetensors", {"format": "pt"})
        return folder
