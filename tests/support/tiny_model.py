"""Tiny checkpoints with awkward sizes and a padded vocabulary, the same bits on every machine."""

import json
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROSE = Path(__file__).with_name("prose.txt")  # a fixed copy of a page, so that editing the docs moves no figure

MERGES = [("t", "h"), ("th", "e"), ("Ġ", "the"), ("i", "n"), ("e", "r"), ('"', ":"), ("{", '"'), ('"', "}"), ("a", "b")]
SPECIALS = ["<|start|>", "<|end|>"]
NUM_TOKENS = 256 + len(MERGES) + len(SPECIALS)
EOS = NUM_TOKENS - 1
TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}{{ eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": NUM_TOKENS + 34,
    "hidden_size": 72,
    "intermediate_size": 101,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 24,
    "max_position_embeddings": 16384,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
    "eos_token_id": EOS,
    "dtype": "bfloat16",
}


# What turns CONFIG into each other family. The windows end inside a block, and layers do not fill their groups evenly.
FAMILIES = {
    "mistral": {"architectures": ["MistralForCausalLM"], "model_type": "mistral", "sliding_window": 37},
    "qwen2": {"architectures": ["Qwen2ForCausalLM"], "model_type": "qwen2", "sliding_window": 5},
    "qwen3": {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3", "tie_word_embeddings": True},
    "gemma3": {
        "architectures": ["Gemma3ForCausalLM"],
        "model_type": "gemma3_text",
        "num_hidden_layers": 4,
        "sliding_window": 21,
        "sliding_window_pattern": 3,
        "query_pre_attn_scalar": 30,
        "rope_local_base_freq": 300.0,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        "tie_word_embeddings": True,
    },
}


def noise(*shape, seed=0):
    """Returns uniform noise in (-1, 1), made from integers: a library's normal variates differ between machines."""
    raw = np.random.PCG64(seed).random_raw(int(np.prod(shape))) >> 40
    return torch.from_numpy((raw.astype(np.float32) / 2**23 - 1).reshape(shape))


def some_tokens(count, seed=0):
    return (np.random.PCG64(seed).random_raw(count) % 256).tolist()


def write_tiny_model(folder, seed=0, shards=1, **changes):
    folder.mkdir(parents=True, exist_ok=True)
    config = {**CONFIG, **changes}
    (folder / "config.json").write_text(json.dumps(config))
    tensors = _tensors(config, seed)
    if shards == 1:
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    else:
        places = {name: f"model-{index % shards}.safetensors" for index, name in enumerate(tensors)}
        for file in set(places.values()):
            save_file({name: tensors[name] for name in places if places[name] == file}, folder / file, {"format": "pt"})
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
    write_tokenizer(folder)
    return folder


def write_adapter(folder, table, peft_type="PROMPT_TUNING"):
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": peft_type}))
    save_file({"prompt_embeddings": table}, folder / "adapter_model.safetensors")
    return folder


def write_tokenizer(folder):
    pieces = sorted(pre_tokenizers.ByteLevel.alphabet()) + [left + right for left, right in MERGES]
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, MERGES))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIALS)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": SPECIALS[1], "chat_template": TEMPLATE}))


def _tensors(config, seed):
    kind = config["model_type"]
    hidden, inner, vocab = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    queries, keys = (config[heads] * config["head_dim"] for heads in ("num_attention_heads", "num_key_value_heads"))
    shapes = {"model.embed_tokens.weight": (vocab, hidden), "model.norm.weight": (hidden,)}
    if not config["tie_word_embeddings"]:
        shapes["lm_head.weight"] = (vocab, hidden)
    projections = {
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, queries),
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
    }
    for layer in range(config["num_hidden_layers"]):
        prefix = f"model.layers.{layer}"
        shapes[f"{prefix}.input_layernorm.weight"] = shapes[f"{prefix}.post_attention_layernorm.weight"] = (hidden,)
        if kind in ("qwen3", "gemma3_text"):
            shapes |= {f"{prefix}.self_attn.{name}_norm.weight": (config["head_dim"],) for name in "qk"}
        if kind == "gemma3_text":
            shapes |= {f"{prefix}.{name}_feedforward_layernorm.weight": (hidden,) for name in ("pre", "post")}
        for name, shape in projections.items():
            shapes[f"{prefix}.{name}.weight"] = shape
            is_qkv = name[-6:-5] in "qkv"
            if config.get("mlp_bias" if name.startswith("mlp") else "attention_bias") or (is_qkv and kind == "qwen2"):
                shapes[f"{prefix}.{name}.bias"] = shape[:1]
    dtype = getattr(torch, config["dtype"])
    return {
        name: (noise(*shape, seed=1000 * seed + index) / 4 + ("norm" in name)).to(dtype)
        for index, (name, shape) in enumerate(shapes.items())
    }
