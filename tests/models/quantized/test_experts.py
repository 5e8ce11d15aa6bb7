"""The families of `support/families.py` as GGUF files, and experts in each quantized format."""

import re
from unittest import mock

import pytest
import safetensors
import torch

from baton.errors import SetupError
from baton.kernels.reference.backend import ReferenceKernels
from baton.models.gguf.header import read_headers
from baton.models.gguf.vocabulary import Vocabulary
from baton.models.locate import locate_model
from baton.text.tokenizer import Tokenizer
from tests.models.quantized.files import folder_for
from tests.models.quantized.write_checkpoints import WRITERS
from tests.models.quantized.write_gguf import BF16, BF16_SOURCES, TEXTS
from tests.models.test_saved_families import TOKENS, ours
from tests.support.families import HYBRIDS, rewrite, write_family
from tests.support.sentencepiece import write_sentencepiece
from tests.support.tiny_model import EOS, noise


@pytest.mark.parametrize("name", HYBRIDS)
def test_a_converted_hybrid_gives_the_logits_of_its_source(tmp_path, name):
    """The converter rounds each rate of decay in its own way, and reorders Qwen3.5's heads."""
    folders = locate_model(str(BF16 / f"{name}.gguf")), BF16_SOURCES[name](tmp_path)
    torch.testing.assert_close(*(ours(folder, dtype="float32") for folder in folders), atol=2e-5, rtol=0)


@pytest.mark.parametrize("name", [name for name in BF16_SOURCES if name not in HYBRIDS])
def test_a_converted_model_gives_the_bits_of_its_source(tmp_path, name):
    converted, source = locate_model(str(BF16 / f"{name}.gguf")), BF16_SOURCES[name](tmp_path)
    for tokens in TOKENS, TOKENS[:40]:  # LongRoPE has factors for each
        assert torch.equal(ours(converted, tokens=tokens), ours(source, tokens=tokens))


def test_gemma_4s_tokenizer_comes_from_its_file(tmp_path):
    converted = Tokenizer(locate_model(str(BF16 / "gemma4.gguf")))
    original, texts = Tokenizer(write_sentencepiece(tmp_path, "gemma")), [*TEXTS, "Hi aaaaa ab.  12</s>"]
    assert [converted.encode(text, True) for text in texts] == [original.encode(text, True) for text in texts]


def test_gpt_oss_does_not_stop_at_the_end_of_its_reasoning():
    keys = read_headers([BF16 / "gpt_oss.gguf"])[0] | {"tokenizer.ggml.eos_token_id": 0}
    assert EOS in Vocabulary(keys).stop_tokens
    keys["tokenizer.ggml.tokens"][:2] = "<|return|>", "<|call|>"
    assert Vocabulary(keys).stop_tokens == [0, 1]


def as_mixture(folder, is_stacked=False):
    """Makes a tool's quantized Llama a Mixtral with three copies of its MLP, which then computes the same."""

    def change(tensors):
        for name in [name for name in tensors if ".mlp." in name]:
            if is_stacked:
                tensors[name.replace(".mlp.", ".mlp.experts.")] = torch.stack([tensors.pop(name)] * 3)
            else:
                tensor = tensors.pop(name)
                tensors |= {name.replace(".mlp.", f".mlp.experts.{expert}."): tensor for expert in range(3)}
        return tensors | {"model.layers.0.mlp.gate.weight": noise(3, 128).bfloat16()}

    keys = {"architectures": ["MixtralForCausalLM"], "num_local_experts": 3, "num_experts_per_tok": 1}
    return rewrite(folder, change, **keys)


@pytest.mark.parametrize("is_stacked", [False, True])
@pytest.mark.parametrize("name", WRITERS)
def test_experts_in_each_tools_format(tmp_path, name, is_stacked):
    expected = ours(folder := folder_for(name, tmp_path))
    assert torch.equal(ours(as_mixture(folder, is_stacked)), expected)


def test_a_gate_and_an_up_projection_may_differ_in_format(tmp_path):
    def with_dense_gate(tensors):
        kept = {name: tensor for name, tensor in tensors.items() if "gate_proj" not in name}
        return kept | {"model.layers.0.mlp.gate_proj.weight": (noise(256, 128) / 8).bfloat16()}

    expected = ours(folder := rewrite(folder_for("awq", tmp_path), with_dense_gate), dtype="bfloat16")
    assert torch.equal(ours(as_mixture(folder), dtype="bfloat16"), expected)


def test_experts_of_one_layer_that_differ_in_format_are_refused(tmp_path):
    def with_one_dense(tensors):
        kept = {name: tensor for name, tensor in tensors.items() if "1.down_proj" not in name}
        return kept | {"model.layers.0.mlp.experts.1.down_proj.weight": noise(128, 256).bfloat16()}

    with pytest.raises(SetupError, match=r"the experts in model\.layers\.0\.mlp\.experts differ"):
        ours(rewrite(as_mixture(folder_for("awq", tmp_path)), with_one_dense))


@pytest.mark.parametrize(
    ("name", "keys", "named"),
    [
        ("granitemoe", {"num_local_experts": 6}, "has shape (7, 72), but config.json implies (6, 72)"),
        ("gpt_oss", {"intermediate_size": 100}, "has shape (202, 72), but config.json implies (200, 72)"),
        ("qwen3_moe", {"mlp_only_layers": [0]}, "has no tensor model.layers.0.mlp.gate_proj.weight"),
    ],
)
def test_experts_that_do_not_fit_the_config_are_named(tmp_path, name, keys, named):
    with pytest.raises(SetupError, match=re.escape(named)):
        ours(rewrite(write_family(tmp_path, name), dict, **keys), ReferenceKernels())


def test_a_files_header_is_not_parsed_for_each_tensor(tmp_path, monkeypatch):
    def opens(experts):
        folder = write_family(tmp_path / str(experts), "qwen3_moe", num_experts=experts)
        with monkeypatch.context() as patch:
            patch.setattr("safetensors.safe_open", opened := mock.Mock(wraps=safetensors.safe_open))
            ours(folder)
        return opened.call_count

    assert 0 < opens(40) == opens(4)


def test_smollm3_takes_a_word_of_its_vocabulary_whole():
    keys = read_headers([BF16 / "smollm3.gguf"])[0] | {"tokenizer.ggml.pre": "smaug-bpe"}
    keys["tokenizer.ggml.merges"].remove("a b")
    assert Vocabulary(keys).build().encode("ab").tokens == ["ab"]
