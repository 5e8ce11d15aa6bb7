"""A family is one file that nothing lists, and its config is read without torch."""

import json
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from baton import LLM, SamplingParams
from baton.errors import SetupError
from baton.models import families
from baton.models.config import parse_model_config, read_model_config
from baton.models.parts import divide
from baton.models.weights.checkpoint import Checkpoint
from baton.models.weights.loader import Loader
from tests.support.encoder_shapes import TINY_BERT, TINY_SCORER, TINY_T5
from tests.support.tiny_model import CONFIG, FAMILIES, some_tokens, write_tiny_model

TOKENS = some_tokens(70)
CONFIGS = {"llama": CONFIG, **{name: CONFIG | keys for name, keys in FAMILIES.items()}}
CONFIGS |= {"bert": TINY_BERT, "scorer": TINY_SCORER, "t5": TINY_T5}


@pytest.fixture
def extra_families(monkeypatch):
    """Has the effect of copying the files of `extra_families/` into `baton/models/families/`."""
    monkeypatch.setattr(families, "__path__", [*families.__path__, str(Path(__file__).parent / "extra_families")])


def prompt_logits(folder):
    with LLM(folder, max_num_tokens=48, max_seq_len=128) as llm:
        return llm.generate(TOKENS, SamplingParams(max_tokens=1, return_context_logits=True))[0].context_logits


def write_fused(folder, **changes):
    """Writes a tiny Llama, and rewrites it as `extra_families/fused.py` expects it."""
    tensors = load_file(write_tiny_model(folder, **changes) / "model.safetensors")
    modules = {
        "attn.qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
        "attn.out": ["self_attn.o_proj"],
        "ffn.gate_up": ["mlp.gate_proj", "mlp.up_proj"],
        "ffn.down": ["mlp.down_proj"],
        "ln_1": ["input_layernorm"],
        "ln_2": ["post_attention_layernorm"],
    }
    parts = {"wte": ["model.embed_tokens"], "ln_f": ["model.norm"], "lm_head": ["lm_head"]}
    for index in range(CONFIG["num_hidden_layers"]):
        parts |= {f"h.{index}.{new}": [f"model.layers.{index}.{name}" for name in old] for new, old in modules.items()}
    fused = {
        f"transformer.{new}.{kind}": torch.cat([tensors[f"{name}.{kind}"] for name in old])
        for new, old in parts.items()
        for kind in ("weight", "bias")
        if f"{old[0]}.{kind}" in tensors
    }
    save_file(fused, folder / "fused")
    (folder / "fused").replace(folder / "model.safetensors")
    keys = CONFIG | changes | {"architectures": ["FusedForCausalLM"], "model_type": "fused"}
    keys["n_embd"], keys["n_layer"] = keys.pop("hidden_size"), keys.pop("num_hidden_layers")
    (folder / "config.json").write_text(json.dumps(keys))
    return folder


def test_a_family_in_one_new_file_gives_the_logits_of_the_equivalent_llama(tmp_path, request):
    biases = {"attention_bias": True, "mlp_bias": True}
    folder = write_fused(tmp_path / "fused", **biases)
    with pytest.raises(SetupError, match="'FusedForCausalLM' is not supported"):
        read_model_config(folder)
    request.getfixturevalue("extra_families")
    assert torch.equal(prompt_logits(folder), prompt_logits(write_tiny_model(tmp_path / "llama", **biases)))


class PackRecorder:
    """Stands in for the kernels, and keeps the matrices that a model packs."""

    def __init__(self):
        self.matrices = []

    def pack(self, weight, *_):
        self.matrices.append(weight)

    pack_gated = pack

    def place(self, tensor):
        return tensor


def packed_by_rank(folder, tensor, pipeline):
    config = read_model_config(folder)
    for part in divide(config, tensor, pipeline):
        model, kernels = config.build_model(), PackRecorder()
        checkpoint = Checkpoint(folder, config.dtype, config.family.weight_names)
        model.load_weights(Loader(checkpoint, kernels, part, rotary=lambda *_: None))
        assert model.parameters(part) == sum(matrix.numel() for matrix in kernels.matrices)
        yield [matrix.tolist() for matrix in kernels.matrices]


def test_ranks_take_the_same_rows_from_fused_and_separate_matrices(tmp_path, tiny, extra_families):
    assert list(packed_by_rank(write_fused(tmp_path), 3, 2)) == list(packed_by_rank(tiny, 3, 2))


def test_an_encoder_decoder_counts_what_each_rank_holds(t5):
    assert len(list(packed_by_rank(t5, 2, 3))) == 6


def test_layers_may_differ_in_head_size(tmp_path, extra_families):
    """The oracle is two one-layer Llamas of `transformers`, the second of which continues from the first."""
    one_layer = {"dtype": "float32", "num_hidden_layers": 1}
    halves = [write_tiny_model(tmp_path / f"{size}", size, head_dim=size, **one_layer) for size in (16, 24)]
    first, second = (AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False) for folder in halves)
    tensors = first.state_dict() | {
        name.replace("layers.0", "layers.1"): tensor
        for name, tensor in second.state_dict().items()
        if "embed" not in name
    }
    folder = write_tiny_model(tmp_path / "both", dtype="float32", architectures=["NarrowFirstForCausalLM"])
    save_file(tensors, folder / "model.safetensors")
    first.model.norm = torch.nn.Identity()
    expected = second(inputs_embeds=first.model(torch.tensor([TOKENS])).last_hidden_state).logits[0]
    assert [spec.head_dim for spec in read_model_config(folder).cache_specs] == [16, 24]
    torch.testing.assert_close(prompt_logits(folder), expected, atol=2e-4, rtol=0)


def test_identities_are_those_that_stored_files_and_fingerprints_hold(tmp_path):
    configs = {name: parse_model_config(keys, tmp_path) for name, keys in CONFIGS.items()}
    assert {name: config.identity for name, config in configs.items()}.items() >= {
        "llama": "c6bfc5030946b86b",
        "mistral": "de72d3030c0a6731",
        "qwen2": "166acecf2d24fb1a",
        "qwen3": "49e032e4f6e5f8fa",
        "gemma3": "6c8c58f787b8838e",
        "bert": "633daa681709eb16",
        "scorer": "6388d24b9ff656b8",
        "t5": "04e15c0410851584",
    }.items()
    assert pickle.loads(pickle.dumps(configs)) == configs


def test_a_config_is_read_and_sized_without_torch(tmp_path):
    script = f"""
import pathlib, sys
from baton.models.config import parse_model_config
for keys in {list(CONFIGS.values())}:
    config = parse_model_config(keys, pathlib.Path({str(tmp_path)!r}))
    assert config.parameters and config.tensor_names and config.kv_layout(16, "bfloat16")
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_older_bert_checkpoints_have_their_norms_renamed(tmp_path):
    names = parse_model_config(TINY_BERT, tmp_path).family.weight_names
    stored = {"bert.embeddings.LayerNorm.gamma": 1, "bert.embeddings.LayerNorm.beta": 2}
    assert names.apply(stored) == {"embeddings.LayerNorm.weight": 1, "embeddings.LayerNorm.bias": 2}
