"""Has llama.cpp convert, quantize and split tiny random models.

The tests read the results in `gguf/` and `gguf_16bit/`, and need none of the tools. To write them again, give this
module the folder of a built llama.cpp, where `sentencepiece` can be imported, and then any of their names.
"""

import json
import runpy
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from unittest import mock

from tests.models.quantized.write_checkpoints import write_source
from tests.support.families import YARN, as_mxfp4, write_family
from tests.support.prediction import write_predicting
from tests.support.sentencepiece import write_sentencepiece
from tests.support.tiny_encoders import write_encoder
from tests.support.tiny_model import FAMILIES, NUM_TOKENS, PROSE, SPECIALS

HERE = Path(__file__).parent / "gguf"
BF16 = HERE.with_name("gguf_16bit")
MIXED = HERE / "mixed-Q4_K_M-00001-of-00002.gguf"
_SMALL = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2, "num_key_value_heads": 1}
_GEMMA = {"num_hidden_layers": 6, "sliding_window_pattern": 6, "query_pre_attn_scalar": 32, "rope_local_base_freq": 1e4}
_GEMMA |= {"intermediate_size": 32, "vocab_size": NUM_TOKENS + 100}
_ROPE = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SOURCES = {
    "llama": partial(write_source, **_SMALL, num_hidden_layers=2, tie_word_embeddings=False),
    "qwen2": partial(write_source, **_SMALL | FAMILIES["qwen2"], vocab_size=NUM_TOKENS + 34),
    "qwen3": partial(write_source, **_SMALL | FAMILIES["qwen3"], vocab_size=NUM_TOKENS + 34),
    "gemma3": partial(write_source, **_SMALL | FAMILIES["gemma3"] | _GEMMA),
    "bert": partial(write_encoder, pooling="cls", hidden_size=96, intermediate_size=64, num_hidden_layers=1),
    "mixed": partial(
        write_source,
        hidden_size=256,
        num_attention_heads=8,
        num_hidden_layers=2,
        tie_word_embeddings=False,
        vocab_size=NUM_TOKENS + 34,
        rope_scaling=_ROPE | {"original_max_position_embeddings": 64},
    ),
}
_TINY = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
_TINY |= {"vocab_size": NUM_TOKENS + 7, "tie_word_embeddings": True, "num_hidden_layers": 1}
_GEMMA4 = _TINY | {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
_GEMMA4 |= {"intermediate_size": 8, "num_key_value_heads": 2}
_LONGROPE = {"type": "longrope", "short_factor": [1, 1.25, 1.5, 2, 3, 4], "long_factor": [1, 2, 5, 9, 20, 30]}
# These stay in 16 bits, so each must give its source's bits. llama.cpp has no key for what is set to its usual value.
_CHANGES = {
    "granite": _TINY | {"attention_multiplier": 0.125, "residual_multiplier": 0.5},
    "granitemoe": _TINY | {"attention_multiplier": 0.125, "residual_multiplier": 0.5, "num_local_experts": 4},
    "mixtral": _TINY | {"sliding_window": None},
    "qwen2_moe": _TINY | {"mlp_only_layers": [], "use_sliding_window": False, "moe_intermediate_size": 8},
    "qwen3_moe": _TINY | {"num_experts": 5, "rope_scaling": YARN},
    "gpt_oss": _TINY | {"num_hidden_layers": 2, "swiglu_limit": 7.0},
    "glm4_moe": _TINY | {"num_hidden_layers": 2, "moe_intermediate_size": 4},
    "gemma4": _GEMMA4 | {"num_kv_shared_layers": 2},
    "gemma4_moe": _GEMMA4 | {"moe_intermediate_size": 4},
    "phi3": _TINY | {"head_dim": None, "rope_scaling": _LONGROPE},
    "smollm3": _TINY | {"num_hidden_layers": 4, "intermediate_size": 8},
}
BF16_SOURCES = {name: partial(write_family, name=name, **keys) for name, keys in _CHANGES.items()}
_DELTA = _TINY | {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"], "intermediate_size": 8}
_DELTA |= {"linear_key_head_dim": 4, "linear_value_head_dim": 3}
_SHARED = {"moe_intermediate_size": 4, "shared_expert_intermediate_size": 8, "num_experts": 3}
_MAMBA = _TINY | {"num_hidden_layers": 2, "layer_types": ["mamba", "attention"], "position_embedding_type": "nope"}
_MAMBA |= {"attention_multiplier": 0.125, "residual_multiplier": 0.5, "mamba_n_heads": 4, "mamba_d_head": 16}
_MAMBA |= {"mamba_expand": 2, "mamba_n_groups": 2, "mamba_d_state": 8, "mamba_d_conv": 4, "intermediate_size": 4}
_MAMBA |= {"vocab_size": NUM_TOKENS + 8 - NUM_TOKENS % 8, "shared_intermediate_size": 8, "head_dim": None}
_LATENT = _TINY | {"num_hidden_layers": 2, "num_key_value_heads": 2, "head_dim": None, "moe_intermediate_size": 2}
_LATENT |= {"kv_lora_rank": 8, "intermediate_size": 8, "n_shared_experts": 2}
_V3 = {"scoring_func": "sigmoid", "norm_topk_prob": True, "routed_scaling_factor": 2.5}
BF16_SOURCES |= {
    "glm4_moe": partial(write_predicting, name="glm4_moe", **_CHANGES["glm4_moe"]),
    "qwen3_5": partial(write_predicting, name="qwen3_5", **_DELTA),
    "qwen3_5_moe": partial(write_predicting, name="qwen3_5_moe", **_DELTA | _SHARED),
    "qwen3_next": partial(write_predicting, name="qwen3_next", **_DELTA | _SHARED),
    "granite_hybrid": partial(write_family, name="granite_hybrid", **_MAMBA),
    "granite_hybrid_moe": partial(write_family, name="granite_hybrid_moe", num_experts_per_tok=2, **_MAMBA),
    "deepseek_v2": partial(write_family, name="deepseek_v2", **_LATENT),
    "deepseek_v3": partial(write_predicting, name="deepseek_v3", **_LATENT | _V3),
}
BF16_SOURCES["gpt_oss"] = lambda folder: as_mxfp4(write_family(folder, "gpt_oss", **_CHANGES["gpt_oss"]))
_PROJECTIONS = "attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"
_LAYER_TYPES = "q4_k q4_k q6_k q5_k iq4_xs iq4_xs q3_k", "q5_1 q4_1 bf16 q2_k mxfp4 iq4_nl q4_0"
TEXTS = ["the other thing", "  two  spaces\tand\na line ", "Größe 12 🦉", "<|start|>user\nHi<|end|>\n", ""]


def _write_sentencepiece(folder):
    """Gives a model a tokenizer that SentencePiece has trained, and records how that splits `TEXTS`."""
    import sentencepiece

    lines = PROSE.read_text().splitlines()
    keys = {"model_type": "bpe", "byte_fallback": True, "character_coverage": 0.98, "vocab_size": _GEMMA["vocab_size"]}
    keys |= {"normalization_rule_name": "identity", "add_dummy_prefix": False, "remove_extra_whitespaces": False}
    with (folder / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(lines), model_writer=file, user_defined_symbols=SPECIALS, **keys
        )
    (folder / "tokenizer.json").unlink()
    added = {3 + index: {"content": piece, "special": True} for index, piece in enumerate(SPECIALS)}
    (folder / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": added}))
    tokens = sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model")).encode(TEXTS)
    (HERE / "gemma3-tokens.json").write_text(json.dumps(tokens))


def _convert(tools, source, out, kind):
    sys.path[:0] = [str(tools), str(tools / "gguf-py")]
    argv = ["", str(source), "--outfile", str(out), "--outtype", kind, "--model-name", "tiny"]
    # The converter knows a pre-tokenizer by its hash on published vocabularies.
    with mock.patch("conversion.base.TextModel.get_vocab_base_pre", return_value="gpt-2"), mock.patch("sys.argv", argv):
        runpy.run_path(str(tools / "convert_hf_to_gguf.py"), run_name="__main__")


def _write_mixed(tools, source):
    _convert(tools, source, source / "dense.gguf", "bf16")
    flags = ["--token-embedding-type", "q5_0", "--output-tensor-type", "q8_0"]
    for layer, types in enumerate(_LAYER_TYPES):
        for name, kind in zip(_PROJECTIONS, types.split(), strict=True):
            flags += ["--tensor-type", rf"blk\.{layer}\.{name}\.={kind}"]
    programs, whole = tools / "build/bin", source / "whole.gguf"
    subprocess.run([programs / "llama-quantize", *flags, source / "dense.gguf", whole, "Q4_K_M"], check=True)
    subprocess.run(
        [programs / "llama-gguf-split", "--split-max-tensors", "12", whole, HERE / "mixed-Q4_K_M"], check=True
    )


def _write_bf16(tools, source, name):
    keys = json.loads((source / "tokenizer_config.json").read_text())
    if name.startswith("gemma4"):
        write_sentencepiece(source, "gemma")
        keys = {"bos_token": "<s>", "eos_token": "</s>"}
    if name == "phi3":  # as Phi-4 has it
        keys["tokenizer_class"] = "GPT2Tokenizer"
    if name == "glm4_moe":
        keys["extra_special_tokens"] = ["<|endoftext|>", "<|user|>", "<|observation|>", "[gMASK]"]
    (source / "tokenizer_config.json").write_text(json.dumps(keys))
    _convert(tools, source, BF16 / f"{name}.gguf", "bf16")


if __name__ == "__main__":
    tools, chosen = Path(sys.argv[1]), sys.argv[2:] or [*SOURCES, *BF16_SOURCES]
    BF16.mkdir(exist_ok=True, parents=True)
    for name in chosen:
        with tempfile.TemporaryDirectory() as scratch:
            source = (SOURCES | BF16_SOURCES)[name](Path(scratch))
            if name == "gemma3":
                _write_sentencepiece(source)
            if name == "mixed":
                _write_mixed(tools, source)
            elif name in BF16_SOURCES:
                _write_bf16(tools, source, name)
            else:
                _convert(tools, source, HERE / f"{name}-Q8_0.gguf", "q8_0")
