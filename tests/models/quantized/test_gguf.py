"""Files that llama.cpp's converter, quantizer and splitter wrote."""

import json
import random
import shutil
import struct
from dataclasses import replace

import gguf
import numpy as np
import pytest
import torch

from baton import LLM, Encoder, SamplingParams
from baton.errors import SetupError
from baton.kernels.quantized import QuantizedWeight
from baton.models.config import read_model_config
from baton.models.gguf import choice
from baton.models.gguf.architectures import ARCHITECTURES
from baton.models.gguf.folder import _files
from baton.models.gguf.header import SUPPORTED_TYPES, read_headers
from baton.models.gguf.model_keys import ROPE_TENSORS
from baton.models.gguf.vocabulary import Vocabulary
from baton.models.locate import locate_model, locate_tokenizer
from baton.runner.model_runner import open_checkpoint
from baton.text.tokenizer import Tokenizer
from tests.end_to_end.commands import run
from tests.models.quantized.write_gguf import HERE, MIXED, SOURCES, TEXTS
from tests.support.hub import Hub
from tests.support.in_process import engine_settings, last_logits, load_executor
from tests.support.requests import HELLO
from tests.support.tiny_encoders import TEXTS as SENTENCES
from tests.support.tiny_model import EOS, some_tokens

LLAMA = HERE / "llama-Q8_0.gguf"


def test_every_type_unpacks_to_the_librarys_weights():
    folder, seen = locate_model(str(MIXED)), set()
    checkpoint = open_checkpoint(engine_settings(folder, dtype="float32"), read_model_config(folder))
    for tensor in (each for path in HERE.glob("mixed-*") for each in gguf.GGUFReader(path).tensors):
        if tensor.name not in ROPE_TENSORS:
            expected = gguf.dequantize(tensor.data, tensor.tensor_type)
            ours = checkpoint.tensors[ARCHITECTURES["llama"].name_of(tensor.name)]()
            ours = (ours.dequantized() if isinstance(ours, QuantizedWeight) else ours.float()).numpy()
            if tensor.name.endswith(("attn_q.weight", "attn_k.weight")):
                ours = ours.reshape(-1, 2, 16, 256).swapaxes(1, 2).reshape(-1, 256)
            assert np.array_equal(ours, expected), tensor.name
            seen.add(tensor.tensor_type.name)
    assert seen == set(SUPPORTED_TYPES) - {"F16"}


@pytest.mark.parametrize("name", ["llama", "qwen2", "qwen3", "gemma3"])
def test_a_converted_model_equals_its_source_quantized_on_loading(name, tmp_path):
    converted = load_executor(locate_model(str(HERE / f"{name}-Q8_0.gguf")))
    on_loading = load_executor(SOURCES[name](tmp_path / "source"), quantization="q8_0")
    assert torch.equal(last_logits(converted, some_tokens(50)), last_logits(on_loading, some_tokens(50)))


def test_an_encoder_keeps_its_tokens_pooling_and_vectors(tmp_path):
    source = SOURCES["bert"](tmp_path / "source")
    with Encoder(HERE / "bert-Q8_0.gguf") as converted, Encoder(source) as dense:
        vectors, expected = converted.embed(SENTENCES), dense.embed(SENTENCES)
        assert torch.equal(converted.embed(SENTENCES[1:2])[0], vectors[1])
    assert 0 < (vectors - expected).norm(dim=1).max() < 0.1
    ours, original = Tokenizer(locate_model(str(HERE / "bert-Q8_0.gguf"))), Tokenizer(source)
    assert [ours.encode(text, True) for text in SENTENCES] == [original.encode(text, True) for text in SENTENCES]


def test_the_tokenizer_and_the_template_come_from_the_file(tiny):
    ours, original = Tokenizer(locate_model(str(MIXED))), Tokenizer(tiny)
    assert [ours.encode(text, True) for text in TEXTS] == [original.encode(text, True) for text in TEXTS]
    assert ours.token_bytes == original.token_bytes and set(ours.stop_tokens) == {EOS}
    with LLM(LLAMA) as llm, LLM(tiny) as source:
        (one,), (other,) = (each.generate([HELLO], SamplingParams(max_tokens=1)) for each in (llm, source))
    assert one.prompt_token_ids == other.prompt_token_ids


def test_tokens_equal_those_of_sentencepiece():
    tokenizer = Tokenizer(locate_model(str(HERE / "gemma3-Q8_0.gguf")))
    expected = json.loads((HERE / "gemma3-tokens.json").read_text())
    assert [tokenizer.encode(text, False) for text in TEXTS] == expected
    assert [b"".join(map(tokenizer.spelling, each)).decode() for each in expected] == TEXTS


def test_a_model_goes_by_any_part_by_a_tag_or_by_its_folder(tmp_path):
    expected, second = locate_model(str(MIXED)), MIXED.with_name(MIXED.name.replace("1-of", "2-of"))
    assert locate_model(str(second)) == locate_model(f"{HERE}:q4_k_m") == expected
    for name, problem in [
        (f"{HERE}:Q8_0", "several GGUF models"),
        (f"{HERE}:Q2_K", "no GGUF file for 'Q2_K'; it has bert-Q8_0.gguf"),
        (str(tmp_path / "absent.gguf"), "does not exist"),
        (shutil.copy(MIXED, tmp_path), "00002-of-00002.gguf is missing"),
        (shutil.copy(MIXED, tmp_path / "renamed.gguf"), "is one of 2 parts"),
    ]:
        with pytest.raises(SetupError, match=problem):
            locate_model(str(name))
    (alone := tmp_path / "alone").mkdir()
    (alone / "config.json").write_text("{}")  # as some publishers leave it
    assert locate_model(shutil.copy(LLAMA, alone)) == locate_model(str(alone)) == locate_tokenizer(f"{alone}:Q8_0")


@pytest.mark.parametrize(
    ("tag", "chosen"),
    [("Q4_K_M", "a-q4_k_m-imat"), ("Q4_0", "a-imatrix-Q4_0"), ("Q8_0", "a.Q8_0"), ("F16", "a-F16"), ("Q4_K", None)],
)
def test_a_tag_is_found_in_the_names_that_publishers_give(tag, chosen):
    stems = "a-q4_k_m-imat a-imatrix-Q4_0 a-Q4_0_4_4 a.Q8_0 a.Q8_0-old a-F16 a-BF16 mmproj-F16 a.imatrix"
    assert choice.matching([f"{stem}.gguf" for stem in stems.split()], tag) == [f"{chosen}.gguf"] * bool(chosen)


@pytest.mark.parametrize("kind", [gguf.TokenType.NORMAL, gguf.TokenType.USER_DEFINED])
def test_the_end_of_a_turn_stops_whatever_type_the_file_gives_it(kind):
    keys = read_headers([LLAMA])[0] | {"tokenizer.ggml.eos_token_id": 0}
    keys["tokenizer.ggml.token_type"][EOS] = kind
    vocabulary = Vocabulary(keys)
    assert EOS in vocabulary.stop_tokens and vocabulary.build().get_added_tokens_decoder()[EOS].special


def test_an_f16_table_does_not_make_gemma_run_in_fp16():
    keys, tensors = read_headers([path := HERE / "gemma3-Q8_0.gguf"])
    tensors = [replace(each, type="F16") if each.name == "token_embd.weight" else each for each in tensors]
    assert _files(keys, tensors, [path], False)["config.json"]["dtype"] == "bfloat16"


def test_a_tag_on_the_hub_fetches_only_its_own_parts_and_then_needs_no_hub(tmp_path):
    def answer(name):
        done = run(
            "generate", f"{Hub.REPO}:q4_k_m", "Hi", "--max_new_tokens", 9, "--out_prefix", tmp_path / name, env=hub.env
        )
        assert done.returncode == 0, done.stderr
        return (tmp_path / f"{name}_0.txt").read_bytes()

    with Hub(tmp_path, {"main": HERE}, has_listing=True) as hub:
        first = answer("first")
    assert set(hub.asked) == {path.name for path in HERE.glob("mixed-*")} and answer("again") == first


def changed(tmp_path, change):
    change(data := bytearray(LLAMA.read_bytes()))
    (path := tmp_path / "changed.gguf").write_bytes(data)
    return str(path)


def after(name, skipped, new):
    def change(data):
        at = data.index(name) + len(name) + skipped
        data[at : at + len(new)] = new

    return change


def in_tensor(name, new):
    def change(data):
        (at,) = (each.data_offset for each in gguf.GGUFReader(LLAMA).tensors if each.name == name)
        data[at : at + len(new)] = new

    return change


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda data: data.__delitem__(slice(-900, None)), r"tensor \S+weight ends at byte .* cut short"),
        (lambda data: data.__delitem__(slice(2000, None)), "cut short or corrupt in its header"),
        (lambda data: data.__setitem__(slice(-20000, None), bytes(20000)), r"last tensor, \S+weight, is all zeros"),
        (lambda data: data.clear(), "is not a GGUF file"),
        (lambda data: data.__setitem__(slice(8), b"version "), "git lfs pull"),
        (
            after(b"blk.1.ffn_up.weight", 20, struct.pack("<I", 16)),
            "blk.1.ffn_up.weight has type IQ2_XXS, which is not",
        ),
        (after(b"blk.1.ffn_up.weight", 20, struct.pack("<I", 999)), "blk.1.ffn_up.weight has type number 999"),
        (after(b"blk.1.ffn_up.weight", 20, struct.pack("<I", 2)), "blk.1.ffn_up.weight does not end where"),
        (after(b"blk.1.ffn_up.weight", 4, struct.pack("<Q", 33)), "blk.1.ffn_up.weight is corrupt"),
        (after(b"blk.1.ffn_", 0, b"xx"), "blk.1.ffn_xx.* is not one that this architecture"),
        (in_tensor("blk.1.ffn_up.weight", b"\xff\xff"), "blk.1.ffn_up.weight in .*changed.gguf is corrupt"),
        (in_tensor("blk.1.ffn_norm.weight", b"\xff" * 4), "blk.1.ffn_norm.weight in .*changed.gguf is corrupt"),
        (after(b"tokenizer.ggml.tokens", 8, struct.pack("<Q", 2**60)), "above the limit"),
        (after(b"tokenizer.ggml.pre", 12, b"novel"), "pre-tokenizer 'novel' is not supported"),
        (after(b"general.architecture", 12, b"mamba"), "architecture 'mamba' is not supported"),
    ],
)
def test_a_cut_corrupt_or_unsupported_file_says_where(tmp_path, change, named):
    with pytest.raises(SetupError, match=named):
        load_executor(locate_model(changed(tmp_path, change)))


def test_the_tokenizer_key_stands_in_for_a_pre_tokenizer_that_is_not_known(tiny, tmp_path):
    path, params = changed(tmp_path, after(b"tokenizer.ggml.pre", 12, b"novel")), SamplingParams(max_tokens=9, seed=1)
    with LLM(path, tokenizer=str(tiny)) as llm, LLM(LLAMA) as known:
        assert llm.generate([HELLO], params)[0].outputs == known.generate([HELLO], params)[0].outputs


def test_a_header_with_any_byte_changed_is_read_or_refused(tmp_path):
    draws, refused, header = random.Random(0), 0, gguf.GGUFReader(LLAMA).data_offset
    for _ in range(300):
        at, byte = draws.choice([draws.randrange(1200), header - draws.randrange(1800)]), draws.randrange(256)
        try:
            Tokenizer(locate_model(changed(tmp_path, after(b"", at, bytes([byte])))))
        except SetupError:
            refused += 1
    assert 100 < refused < 300


def test_a_file_that_is_replaced_is_read_anew_and_never_through_its_old_index(tmp_path):
    old = locate_model(path := changed(tmp_path, lambda _: None))
    shutil.copyfile(HERE / "qwen3-Q8_0.gguf", path)
    assert read_model_config(locate_model(path)).layers == 1
    with pytest.raises(SetupError, match="has changed since the cluster started"):
        load_executor(old)
