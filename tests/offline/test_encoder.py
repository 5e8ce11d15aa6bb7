"""Encoders from Python: right by `transformers`, and the same bits however they are run."""

import itertools
import json
import shutil
from unittest import mock

import pytest
import torch
import transformers
from sentence_transformers.sentence_transformer.modules import Pooling
from tokenizers import Tokenizer

from baton import LLM, Encoder, RequestError, SetupError
from baton.engine.engine import Engine
from baton.text.tokenizer import Tokenizer as OurTokenizer
from tests.support.tiny_encoders import LONGEST_INPUT, TEXTS, tokens_of, write_encoder

INPUTS = [tokens_of(count, count) for count in (1, 2, 15, 16, 17, 31, 32, 33, 64, 65, 127, 129, LONGEST_INPUT)]


@torch.no_grad()
def theirs(folder, tokens, kind=transformers.AutoModel, **more):
    return kind.from_pretrained(folder, dtype=torch.float32)(torch.tensor([tokens]), **more)[0][0]


@pytest.mark.parametrize(
    ("architecture", "changes", "settings", "tolerance"),
    [
        ("BertModel", {}, {}, 1e-5),
        ("BertModel", {}, {"kernels": "reference"}, 1e-5),
        ("BertModel", {}, {"dtype": "bfloat16"}, 0.03),
        ("BertForMaskedLM", {"hidden_act": "relu"}, {}, 1e-5),
        ("RobertaModel", {"hidden_act": "gelu_new"}, {}, 1e-5),
        ("XLMRobertaForMaskedLM", {}, {"dtype": "float16"}, 0.005),
    ],
)
def test_hidden_states_match_transformers(tmp_path, architecture, changes, settings, tolerance):
    folder, inputs = write_encoder(tmp_path, architecture, **changes), [INPUTS[-1], INPUTS[0], [0, 9, 1, 1, 8, 2]]
    with Encoder(folder, **settings) as encoder:
        for tokens, rows in zip(inputs, encoder.hidden_states(inputs), strict=True):
            expected = theirs(folder, tokens)
            assert (rows - expected).norm() < tolerance * expected.norm()


@pytest.mark.parametrize("mode", ["cls", "max", "mean_sqrt_len_tokens", "weightedmean", "lasttoken", ["cls", "mean"]])
def test_pooling_matches_sentence_transformers(tmp_path, mode):
    folder, tokens = write_encoder(tmp_path, pooling=mode, normalizes=False), INPUTS[4]
    features = {"token_embeddings": theirs(folder, tokens)[None], "attention_mask": torch.ones(1, len(tokens))}
    with Encoder(folder) as encoder:
        expected = Pooling(72, mode)(features)["sentence_embedding"]
        torch.testing.assert_close(encoder.embed(tokens), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("architecture", ["BertForSequenceClassification", "RobertaForSequenceClassification"])
def test_scores_match_transformers(tmp_path, architecture):
    folder = write_encoder(tmp_path, architecture)
    tokenizer, kind = Tokenizer.from_file(str(folder / "tokenizer.json")), getattr(transformers, architecture)
    tokenizer.enable_truncation(LONGEST_INPUT)
    pairs = [tokenizer.encode("which cat?", text) for text in [*TEXTS, "long " * 200]]
    expected = [theirs(folder, p.ids, kind, token_type_ids=torch.tensor([p.type_ids])).sigmoid().item() for p in pairs]
    with Encoder(folder) as encoder:
        assert encoder.score("which cat?", [*TEXTS, "long " * 200], truncate=True) == pytest.approx(expected, abs=1e-5)
        with pytest.raises(RequestError, match="gives scores, not embeddings"):
            encoder.embed("a")
        with pytest.raises(RequestError, match="must be text"):
            encoder.score("which cat?", {"text": "a mapping's keys are no documents"})


@pytest.mark.filterwarnings("ignore:max_num_tokens")
@pytest.mark.parametrize(
    "settings",
    [
        {"num_threads": 2, "max_num_tokens": 4096},
        {"max_num_tokens": LONGEST_INPUT, "kv_cache_config": {"tokens_per_block": 16}},
        pytest.param({"tensor_parallel_size": 2, "pipeline_parallel_size": 2}, marks=pytest.mark.slow),
    ],
)
def test_an_input_has_the_same_bits_alone_and_in_any_batch(bert, alone, settings):
    with Encoder(bert, **settings) as encoder:
        for inputs in (INPUTS, INPUTS[::-1] * 3):
            assert torch.equal(encoder.embed(inputs), alone.embed(inputs))
        assert all(map(torch.equal, encoder.hidden_states(INPUTS), alone.hidden_states(INPUTS)))


def test_steps_are_packed_under_both_limits(bert):
    steps, apply = [], Engine.apply

    def watched(engine, chunks, results):
        steps.append([chunk.end - chunk.start for chunk in chunks])
        apply(engine, chunks, results)

    with Encoder(bert, max_num_tokens=160, max_batch_size=4) as encoder, mock.patch.object(Engine, "apply", watched):
        encoder.embed([tokens_of(count) for count in (3, 4, 5, 6, 7, 100, 53, 2, 150, 10)])
    assert steps == [[3, 4, 5, 6], [7, 100, 53], [2, 150], [10]]


def test_truncation_keeps_the_beginning_and_the_special_tokens(alone):
    with pytest.raises(RequestError, match=rf"input\[1\] has 202 tokens, and the limit is {LONGEST_INPUT}"):
        alone.embed(["a", "b " * 200])
    assert torch.equal(alone.embed("b " * 148 + "c " * 52, truncate=True), alone.embed("b " * 148))
    assert torch.equal(alone.embed("a b c d", truncate_prompt_tokens=4), alone.embed("a b"))
    assert torch.equal(alone.embed([5, 6, 7, 8], truncate_prompt_tokens=3), alone.embed([[5, 6, 7]]))


@pytest.mark.parametrize("keep", [9, 10])
@pytest.mark.parametrize("adds_special_tokens", [True, False])
def test_pairs_are_cut_as_the_library_cuts_them(bert, keep, adds_special_tokens):
    library = Tokenizer.from_file(str(bert / "tokenizer.json"))
    library.enable_truncation(keep)
    pairs = [("a " * first, "[SEP] " + "b " * second) for first, second in itertools.product(range(1, 13), range(12))]
    expected = [library.encode(*pair, add_special_tokens=adds_special_tokens) for pair in pairs]
    encode = OurTokenizer(bert).encode_inputs
    ours = [next(encode([second], adds_special_tokens, keep, first)) for first, second in pairs]
    assert ours == [(each.ids, each.type_ids.index(1)) for each in expected]


def test_fewer_dimensions_are_normalised_again(alone):
    expected = torch.nn.functional.normalize(alone.embed(TEXTS)[:, :10])
    torch.testing.assert_close(alone.embed(TEXTS, dimensions=10), expected)
    assert alone.embed([]).shape == (0, 72)


def test_a_default_prompt_and_a_shorter_limit_are_read(bert, alone, tmp_path):
    folder = shutil.copytree(bert, tmp_path / "model")
    prompts = {"prompts": {"query": "the "}, "default_prompt_name": "query"}
    (folder / "config_sentence_transformers.json").write_text("\ufeff" + json.dumps(prompts))
    (folder / "sentence_bert_config.json").write_text(json.dumps({"max_seq_length": 5}))
    with Encoder(folder) as encoder:
        assert torch.equal(encoder.embed("a b c d", truncate=True), alone.embed("the a b"))


@pytest.mark.parametrize(
    ("inputs", "options", "problem"),
    [
        ([[]], {}, "has no tokens"),
        ([[160]], {}, "from 0 to 159"),
        ([None], {}, "must be text"),
        (b"bytes", {}, "must be text"),
        ("\ud800", {}, "not UTF-8"),
        ("a", {"dimensions": 73}, "have 72"),
        ("a", {"truncate_prompt_tokens": 2}, "from 3 to 150"),
        ("a", {"truncat": True}, "truncat"),
    ],
)
def test_bad_inputs_are_named(alone, inputs, options, problem):
    with pytest.raises(RequestError, match=problem):
        alone.embed(inputs, **options)


def test_a_model_is_refused_where_it_does_not_fit(bert, t5, tiny, tmp_path):
    dense = shutil.copytree(bert, tmp_path / "dense")
    (dense / "modules.json").write_text((bert / "modules.json").read_text().replace("models.Normalize", "models.Dense"))
    drafts = {"decoding_type": "DraftTarget", "max_draft_len": 2, "speculative_model": str(t5)}
    for kind, model, settings, problem in [
        (LLM, bert, {}, "use baton.Encoder"),
        (Encoder, t5, {}, "use baton.LLM"),
        (Encoder, dense, {}, "Transformer, Pooling, Dense are not supported"),
        (Encoder, bert, {"speculative_config": drafts}, "this one is an encoder"),
        (LLM, t5, {"speculative_config": drafts}, "NGram drafts only"),
        (LLM, tiny, {"speculative_config": drafts}, "must be a decoder"),
    ]:
        with pytest.raises(SetupError, match=problem):
            kind(model, **settings)
